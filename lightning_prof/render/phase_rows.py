"""The phase tree in reading order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_prof._phases import OWN_WORK, STAGE_PHASE, TOP_LEVEL, leaf_of, parent_of, top_of
from lightning_prof.report.shares import timeline_seconds
from lightning_prof.report.times import Phase

_STEP_ORDER = ("data", "transfer", "forward", "backward", "clip", "optimizer", "zero_grad", "scheduler")
_ALWAYS_SHOWN = {f"gradient/{name}" for name in ("data", "forward", "backward", "optimizer")}
_COMPARED = ("rollout", "gradient")  # that one of them is brief is itself worth seeing
_NOTABLE_SHARE = 0.02  # of the run


class PhaseRow(NamedTuple):
    path: str
    depth: int
    phase: Phase

    @property
    def name(self) -> str:
        return leaf_of(self.path)


def _interest(path: str, phase: Phase) -> float:
    """How much a phase deserves a row, which is never more than its parent does."""
    if "/" not in path or path in _ALWAYS_SHOWN:
        return math.inf
    return _weighted_seconds(path, phase)


def _weighted_seconds(path: str, phase: Phase) -> float:
    # The inside of validation matters less than that of rollouts and steps.
    discount = 0.1 if top_of(path) == "validation" else 0.8
    return phase.seconds * discount ** path.count("/")


def _turn(path: str) -> int:
    """A phase's fixed place among its siblings. Those without one come last."""
    parent, name = parent_of(path), leaf_of(path)
    order: Sequence[str] = ()
    if not parent:
        order = TOP_LEVEL
    elif parent in STAGE_PHASE.values():
        order = _STEP_ORDER
    return order.index(name) if name in order else len(order)


def main_phases(phases: dict[str, Phase], limit: int) -> dict[str, Phase]:
    """The longest `limit` of those that take a notable share of the run."""
    least_s = _NOTABLE_SHARE * timeline_seconds(phases)

    def interest(path: str) -> float:
        if path in _COMPARED:
            return math.inf
        return _weighted_seconds(path, phases[path])

    notable = [path for path, phase in phases.items() if path in _COMPARED or phase.seconds >= least_s]
    ranked = sorted(notable, key=lambda path: (-interest(path), len(path)))
    shown = {path: phases[path] for path in ranked[:limit]}
    if _passes_for_the_users_hooks(shown, phases):
        del shown["hooks"]
    return shown


def _passes_for_the_users_hooks(shown: dict[str, Phase], phases: dict[str, Phase]) -> bool:
    """Whether the row `hooks` is mostly the profiler's own work, with no row under it to say so."""
    if "hooks" not in shown or OWN_WORK not in phases or any(parent_of(path) == "hooks" for path in shown):
        return False
    return phases[OWN_WORK].seconds > phases["hooks"].seconds / 2


def phase_rows(phases: dict[str, Phase], limit: int | None = None) -> list[PhaseRow]:
    """Depth first: a step's parts in the order they run, other children longest first. `limit` drops the shortest."""
    ranked = sorted(phases, key=lambda path: (-_interest(path, phases[path]), len(path)))[:limit]
    # A phase's position extends its parent's, so sorting by position puts it under its parent.
    positions: dict[str, tuple[int, ...]] = {"": ()}
    for path in sorted(ranked, key=lambda path: (path.count("/"), _turn(path))):
        if path and parent_of(path) in positions:
            positions[path] = (*positions[parent_of(path)], len(positions))
    del positions[""]
    in_order = sorted(positions, key=lambda path: positions[path])
    return [PhaseRow(path, path.count("/"), phases[path]) for path in in_order]
