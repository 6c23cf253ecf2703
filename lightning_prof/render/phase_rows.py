"""The phase tree in reading order."""

import math
from typing import NamedTuple

from lightning_prof._phases import TOP_LEVEL, leaf_of, parent_of, top_of
from lightning_prof.report.sections import Phase

_STEP_ORDER = ("data", "transfer", "forward", "backward", "clip", "optimizer", "zero_grad", "scheduler")
_ALWAYS_SHOWN = {f"gradient/{name}" for name in ("data", "forward", "backward", "optimizer")}


class PhaseRow(NamedTuple):
    path: str
    depth: int
    phase: Phase

    @property
    def name(self) -> str:
        return leaf_of(self.path)


def _interest(path: str, phase: Phase) -> float:
    """Never more than the parent's. The inside of validation matters less than that of rollouts and steps."""
    depth = path.count("/")
    if not depth or path in _ALWAYS_SHOWN:
        return math.inf
    return phase.seconds * (0.1 if top_of(path) == "validation" else 0.8) ** depth


def phase_rows(phases: dict[str, Phase], limit: int | None = None) -> list[PhaseRow]:
    """Depth first: a step's parts in the order they run, other children longest first. `limit` drops the shortest."""
    ranked = sorted(phases, key=lambda path: (-_interest(path, phases[path]), len(path)))
    children: dict[str, list[str]] = {}
    for path in ranked[:limit]:
        children.setdefault(parent_of(path), []).append(path)
    rows: list[PhaseRow] = []
    pending = [""]
    while pending:
        path = pending.pop()
        if path:
            rows.append(PhaseRow(path, path.count("/"), phases[path]))
        order = TOP_LEVEL if not path else _STEP_ORDER if path in TOP_LEVEL[1:5] else ()
        below = [child for child in children.get(path, ()) if child]
        below.sort(key=lambda child: order.index(leaf_of(child)) if leaf_of(child) in order else len(order))
        pending += reversed(below)
    return rows
