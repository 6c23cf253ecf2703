"""Steps that grow slower as the run goes on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from lightning_prof._phases import WAITING_FOR_RANKS, outside_steps, parent_of, top_of
from lightning_prof._units import duration
from lightning_prof.analysis.findings.culprits import Culprit, culprit_of, lines_in, name_of, what_it_does
from lightning_prof.analysis.findings.floors import LEAST_GROWTH, cost, matters
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Line
from lightning_prof.report.schema import Report
from lightning_prof.report.times import Block

_PARTS = 6
_LEAST_STEPS = 5 * _PARTS
_MUCH_MORE = 0.5  # of an early step's time
_PASSES = ("gradient/forward", "gradient/backward")
_SHARE_OF_A_YARDSTICK = 0.05
_DRIFT_OF_WORKERS = 2.0


def _parts(blocks: Sequence[Block]) -> list[list[Block]]:
    timed = [block for block in blocks if block.steps > 0]
    return [timed[len(timed) * index // _PARTS : len(timed) * (index + 1) // _PARTS] for index in range(_PARTS)]


def _own_seconds_a_step(part: Sequence[Block], stage: str) -> dict[str, float]:
    own: dict[str, float] = {}
    steps = sum(block.steps for block in part)
    for block in part:
        for path, seconds in block.phases.items():
            own[path] = own.get(path, 0.0) + seconds / steps
            if parent := parent_of(path):
                own[parent] = own.get(parent, 0.0) - seconds / steps
    return {path: seconds for path, seconds in own.items() if top_of(path) not in outside_steps(stage)}


def _rises_throughout(times: Sequence[float]) -> bool:
    """A single jump, as when layers are unfrozen, is no slowdown."""
    first, middle, last = (sum(times[start : start + 2]) for start in (0, 2, 4))
    falls = sum(later <= earlier for earlier, later in pairwise(times))
    rises = sorted(later - earlier for earlier, later in pairwise(times))
    return falls <= 1 and min(middle - first, last - middle) > (last - first) / 8 and rises[-3] > rises[-1] / 16


def slowdown(report: Report) -> Iterator[Finding]:
    parts = _parts(report.blocks)
    if report.steps.timed < _LEAST_STEPS or not all(parts):
        return
    times = [_own_seconds_a_step(part, report.stage) for part in parts]
    early, late = times[0], times[-1]
    early_s, late_s = sum(early.values()), sum(late.values())
    path = max(late, key=lambda path: late[path] - early.get(path, 0.0), default="other")
    series = [part.get(path, 0.0) for part in times]
    drift = _drift(report, path, early, late)
    growth_s = series[-1] - drift * series[0]
    seconds = (sum(series) / _PARTS - series[0]) * report.steps.timed
    if growth_s < LEAST_GROWTH * drift * early_s or not _rises_throughout(series) or not matters(report, seconds):
        return
    culprit = _grown_line(report, path, growth_s)
    is_arithmetic = culprit is None or culprit.line.kind == "arithmetic"
    if (is_arithmetic and _batches_grew(early, late)) or (path in WAITING_FOR_RANKS and len(report.ranks) > 1):
        return
    evidence = (
        f"Steps grow slower, from {duration(early_s)} to {duration(late_s)}, above all in {path}. That has cost "
        f"{cost(report, seconds)} so far."
    )
    if culprit is not None:
        evidence += f" The line that grew is {name_of(culprit)}.{what_it_does(culprit)}"
    yield Finding("slowdown", path, None, seconds, evidence, _advice(path, culprit), culprit and culprit.place)


def _drift(report: Report, path: str, early: dict[str, float], late: dict[str, float]) -> float:
    """The factor by which the machine alone may have slowed `path`."""
    # A machine that slows down slows every phase, so the one that grew least is the yardstick.
    early_s = sum(early.values())
    large = (one for one in early if early[one] > _SHARE_OF_A_YARDSTICK * early_s > 0 and one != path)
    drift = min((late.get(one, 0.0) / early[one] for one in large), default=1.0)
    lines = lines_in(report.lines, path)
    if any(line.where == "worker" for line in lines):
        # Other processes can take CPUs from busy workers and spare a training thread that mostly waits.
        return max(drift, _DRIFT_OF_WORKERS)
    return 1 + max(drift - 1, 0.0) * (1 - _share_asleep(lines))


def _share_asleep(lines: Sequence[Line]) -> float:
    """A wait for a timer or a server is no longer on a slower machine, but one for workers or arithmetic is."""
    asleep_s = sum(line.waiting_s or 0.0 for line in lines if line.kind not in ("worker", "arithmetic"))
    return asleep_s and asleep_s / sum(line.seconds for line in lines)


def _grown_line(report: Report, path: str, growth_s: float) -> Culprit | None:
    lines = lines_in(report.lines, path)
    grown = culprit_of((replace(line, seconds=line.growth_s or 0.0) for line in lines), growth_s)
    return grown and culprit_of((line for line in lines if line.place == grown.place), 1e-9)


def work_grew(report: Report) -> bool:
    """Whether later steps compute much more than early ones, and so need more memory too."""
    parts = _parts(report.blocks)
    if not all(parts):
        return False
    early, *_, before_last, last = (_own_seconds_a_step(part, report.stage) for part in parts)

    def has_added(late: dict[str, float], share: float) -> bool:
        added_s = sum(late.get(path, 0.0) - early.get(path, 0.0) for path in _PASSES)
        return _batches_grew(early, late) and added_s > share * sum(early.values())

    # A machine that is busy for a moment slows the last part alone.
    return has_added(last, _MUCH_MORE) and has_added(before_last, _MUCH_MORE / 2)


def _batches_grew(early: dict[str, float], late: dict[str, float]) -> bool:
    """Forward and backward grow together when there is more to compute, as with sequences sorted by length."""
    forward, backward = (late.get(path, 0.0) - early.get(path, 0.0) for path in _PASSES)
    return min(forward, backward) > max(forward, backward) / 5


def _advice(path: str, culprit: Culprit | None) -> str:
    if path == "gradient/backward":
        return (
            "Backward may reach into earlier steps. Call .detach() on whatever one step hands to the next, such as a "
            "hidden state or a running loss. Gradients then stop there."
        )
    if culprit is not None and culprit.line.kind == "garbage":
        return "The garbage collector has ever more objects to go through. Keep fewer from each step."
    subject = "That line" if culprit else "Something in it"
    return f"{subject} probably goes through a list or file that grows. Keep a running total, or only the latest items."
