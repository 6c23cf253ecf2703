"""The phases of a rollout, and where they may be filed."""

from lightning_prof._phases import EVALUATION
from lightning_prof.hooks.events import BLOCKS
from lightning_prof.recording.marks import automatic_phase
from lightning_prof.recording.tree import Frame

_UNDIVIDED = {"rollout", *EVALUATION, *(f"{name}/rollout" for name in EVALUATION)}


class Marks:
    """The phases of the episodes that are filed under one path."""

    def __init__(self, path: str) -> None:
        self.between = automatic_phase(path)
        self.policy = automatic_phase(f"{path}/policy")
        # Only the outermost wrapper's call counts. A step may reset an environment, but a reset takes no steps.
        self.calls = {
            "step": automatic_phase(f"{path}/env_step", ignores=("step", BLOCKS)),
            "reset": automatic_phase(f"{path}/env_reset", ignores=("step", "reset", BLOCKS)),
        }


COLLECTING, EVALUATING = Marks("rollout"), Marks("validation/rollout")


def may_file_in(frame: Frame) -> bool:
    """The user's marks win, unless they say no more than `rollout` or `validation`."""
    return not frame.is_marked or frame.node.path in _UNDIVIDED
