"""Hooks on Hugging Face's ways to save, and how often its Trainer saves and evaluates."""

import sys
from collections.abc import Iterable
from typing import Any

from lightning_prof.hooks.events import phase_hook

_SAVING_FUNCTIONS = (
    "transformers.trainer:Trainer._save_checkpoint",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "accelerate.accelerator:Accelerator.save_state",
    "safetensors.torch:serialize_file",  # `save_file` calls it, under whatever name that was imported
)
SAVING_HOOKS = tuple(phase_hook(target, "checkpoint") for target in _SAVING_FUNCTIONS)


def trainer_classes() -> list[type]:
    """Empty unless the script has imported it."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    return [] if trainer is None else [trainer]


def saving_and_validation_intervals(objects: Iterable[Any]) -> tuple[str | None, str | None]:
    """The arguments that say how often the running Trainer among `objects`, if any, saves and evaluates."""
    for trainer in objects:
        if issubclass(type(trainer), tuple(trainer_classes())) and getattr(trainer, "is_in_train", False):
            return _interval(trainer.args, "save"), _interval(trainer.args, "eval")
    return None, None


def _interval(arguments: Any, action: str) -> str | None:
    strategy = getattr(getattr(arguments, f"{action}_strategy", None), "value", "no")
    if strategy == "no":
        return None
    if strategy == "steps":
        return f"{action}_steps={getattr(arguments, f'{action}_steps')}"
    return f"{action}_strategy={strategy!r}"
