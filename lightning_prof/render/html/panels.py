"""What only the page shows: its headline figures, and the bars that divide a whole into its parts."""

from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from lightning_prof._phases import leaf_of, parent_of
from lightning_prof._units import amount, counted, duration, size
from lightning_prof.analysis.rollouts import RolloutFigures
from lightning_prof.render import summary
from lightning_prof.render.figures import COLOURS, GREY, colour_of
from lightning_prof.render.wording.memory import memory_parts
from lightning_prof.report.schema import Report

_LEAST_PART = 0.02  # of its bar. A smaller part could not be seen
_MEMORY_COLOURS = ("#2f6fdb", "#1596a8", "#1d9a6c", "#8b5cd6", "#d9730d", "#c9458b")
_HELD_BEFORE_TRAINING = ("libraries and data", "other tensors")


class Headline(NamedTuple):
    figure: str
    caption: str


@dataclass
class Part:
    """One stretch of a bar. `share` is of the whole bar."""

    name: str
    text: str
    share: float
    colour: str


def headlines(report: Report) -> list[Headline]:
    steps, memory = report.steps, report.memory
    found = []
    rate = summary.throughput(report)
    if rate is not None:
        found.append(Headline(amount(rate[0]), rate[1]))
    if steps.mean_s is not None:
        found.append(Headline(duration(steps.mean_s), f"per step, in {counted(steps.count, 'step')}"))
    env_steps_per_s = RolloutFigures.of(report).env_steps_per_s
    if env_steps_per_s is not None:
        found.append(Headline(amount(env_steps_per_s), "env steps/s, over the run"))
    if steps.mfu is not None:
        found.append(Headline(f"{steps.mfu:.1%}", "MFU"))
    if memory is not None and memory.peak_bytes is not None:
        found.append(Headline(size(memory.peak_bytes), f"peak memory, of {size(memory.capacity_bytes)}"))
    return found


def iteration_parts(report: Report) -> list[Part]:
    """The mean iteration of a run that collects its own data: its rollout, its updates and the rest."""
    if "rollout" not in report.phases:
        return []
    seconds = {path: phase.iteration_s or 0.0 for path, phase in report.phases.items()}
    total_s = sum(phase_s for path, phase_s in seconds.items() if not parent_of(path))
    if total_s <= 0:
        return []
    parts = []
    for path, name in (("rollout", "rollout"), ("gradient", "updates"), ("validation", "validation")):
        if seconds.get(path):
            text = duration(seconds[path]) + _largest_children(seconds, path)
            parts.append(Part(name, text, seconds[path] / total_s, colour_of(path)))
    rest = 1 - sum(part.share for part in parts)
    if rest >= _LEAST_PART:
        parts.append(Part("the rest", duration(rest * total_s), rest, GREY))
    return parts


def _largest_children(seconds: dict[str, float], parent: str) -> str:
    children = [path for path in seconds if parent_of(path) == parent and seconds[path] >= 0.1 * seconds[parent]]
    children.sort(key=lambda path: -seconds[path])
    if not children:
        return ""
    return f" ({', '.join(f'{leaf_of(path)} {duration(seconds[path])}' for path in children)})"


def padding_parts(report: Report) -> list[Part]:
    steps = report.steps
    if not steps.padding_share:
        return []
    real = "" if steps.real_tokens_per_s is None else f"{amount(steps.real_tokens_per_s)} tokens/s"
    return [
        Part("real tokens", real, 1 - steps.padding_share, COLOURS["gradient"]),
        Part("padding", "", steps.padding_share, GREY),
    ]


def peak_parts(report: Report) -> list[Part]:
    held = memory_parts(report.memory) if report.memory else {}
    total = sum(held.values())
    colours = cycle(_MEMORY_COLOURS)
    parts = []
    for name, part_bytes in held.items():
        colour = GREY if name in _HELD_BEFORE_TRAINING else next(colours)
        parts.append(Part(name, size(part_bytes), part_bytes / total, colour))
    return parts
