"""Whether a run became slower, for the same work."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import mean, median
from typing import Any, Literal

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._phases import outside_steps, top_of
from lightning_prof.analysis.line_matching import LineKey, earlier_key, lines_by_key, seconds_by_line
from lightning_prof.analysis.loading import find_report
from lightning_prof.analysis.noise import Estimate, over_runs, paired_ratio, rate
from lightning_prof.report.clues import effective_samples
from lightning_prof.report.lines import Line, Place
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in, steady_total
from lightning_prof.report.times import Block

Source = Report | str | os.PathLike[str]

_LEAST_PAIRS = 5
_NO_TIME_S = 1e-15
_SHOWN_SHARE = 0.01
_LEAST_RISE_OF_A_LINE = 0.02  # of the whole time
_LINES_LISTED = 5
_MOST_CHARTED_PHASES = 128
_SAME_SYSTEM = (
    "gpu_name",
    "device",
    "cpu_count",
    "torch_threads",
    "platform",
    "world_size",
    "python",
    "torch",
    "lightning",
    "cuda",
    "precision",
)


@dataclass
class Change:
    """Seconds for each unit of work, and the change in percent with its 90% interval (None from nothing)."""

    base_s: float
    new_s: float
    percent: float | None
    low_percent: float | None
    high_percent: float | None


@dataclass
class ChangedLine:
    """`place` is where the line stands in the code in which it is slower."""

    place: Place
    source: str | None
    change: Change


@dataclass
class Comparison:
    verdict: Literal["not_slower", "slower", "too_noisy"]
    exit_status: int
    fail_above: float
    unit: str  # "sample", "step" or a counter's name
    total: Change
    phases: dict[str, Change]
    base_peak_bytes: int | None = None
    new_peak_bytes: int | None = None
    memory_percent: float | None = None
    fail_memory_above: float | None = None
    memory_exceeded: bool = False
    warnings: list[str] = field(default_factory=list)
    doubt: str | None = None  # why it cannot pass, whatever the times say
    lines: list[ChangedLine] = field(default_factory=list)  # those that got slower
    faster_lines: list[ChangedLine] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def compare(
    base: Source | Sequence[Source],
    new: Source | Sequence[Source],
    *,
    fail_above: float = 5.0,
    fail_memory_above: float | None = None,
    per: str | None = None,
) -> Comparison:
    """Compare end-to-end time for the same work, with rollouts and without warm-up.

    Args:
        base: A Report, a path to one, or several of either. With several, the interval includes the noise
            between runs. If both sides have the same number, and it is five or more, they are compared in pairs.
        new: The same, for the code under test.
        fail_above: The slowdown, in percent, that counts. The verdict is `slower` when the whole 90% interval is above
            it, `not_slower` when it is below, and `too_noisy` otherwise.
        fail_memory_above: The rise of peak memory, in percent, that makes `exit_status` 1.
        per: The counter whose units are the work, such as `"env_steps"`. By default, samples or else steps.

    Example::

        comparison = compare("runs/main", "runs/branch", fail_above=5)
        print(comparison.verdict, comparison.total.percent)
    """
    for name, limit in (("fail_above", fail_above), ("fail_memory_above", fail_memory_above or 0)):
        if not isinstance(limit, int | float) or not 0 <= limit < math.inf:
            raise InputError(f"{name} is {limit!r}. Give a percentage of 0 or more, such as 5.")
    before, after = _load(base, "base"), _load(new, "new")
    reports = before + after
    by_sample = all(report.steps.samples_per_step for report in reports)
    base_runs = [_Run(report, _work_per_step(report, per, by_sample)) for report in before]
    new_runs = [_Run(report, _work_per_step(report, per, by_sample)) for report in after]

    total = _change_over_runs([run.total() for run in base_runs], [run.total() for run in new_runs])
    phases = _phase_changes(base_runs, new_runs, total)
    if total.low_percent is None or total.high_percent is None:
        raise InputError("the base report.json holds no time for its steps, so it is damaged. Copy it again.")
    unit = "sample" if by_sample else "step"
    comparison = Comparison("too_noisy", 3, fail_above, per or unit, total, phases)
    if total.low_percent > fail_above + 1e-6:
        comparison.verdict, comparison.exit_status = "slower", 1
    elif total.high_percent <= fail_above + 1e-6:
        comparison.verdict, comparison.exit_status = "not_slower", 0
    if all(report.samples and report.samples.count for report in reports):
        for line, old, now in _slower_lines(base_runs, new_runs, total):
            comparison.lines.append(ChangedLine(line.place, line.source, _change(old, now)))
        for line, now, old in _slower_lines(new_runs, base_runs, total):
            comparison.faster_lines.append(ChangedLine(line.place, line.source, _change(old, now)))
    comparison.warnings = _differences(before, after)
    _compare_memory(comparison, before, after, fail_memory_above)
    if any(report.status in ("failed", "killed", "running") for report in after):
        comparison.doubt = "A new run failed, or never ended."
    elif len({report.stage for report in reports}) > 1:
        comparison.doubt = "The reports are of different stages."
    if comparison.doubt and comparison.exit_status == 0:
        comparison.exit_status = 3
    return comparison


def _phase_changes(base_runs: list["_Run"], new_runs: list["_Run"], total: Change) -> dict[str, Change]:
    """The change of each phase that is long enough to show, on either side."""
    paths: list[str] = []
    for run in new_runs + base_runs:
        paths += run.report.phases
    least_s = _SHOWN_SHARE * min(total.base_s, total.new_s)
    changes = {}
    for path in dict.fromkeys(paths):
        if path == "warmup":
            continue
        change = _change_over_runs([run.phase(path) for run in base_runs], [run.phase(path) for run in new_runs])
        if max(change.base_s, change.new_s) > least_s:
            changes[path] = change
    return changes


def _slower_lines(others: list["_Run"], runs: list["_Run"], total: Change) -> list[tuple[Line, Estimate, Estimate]]:
    """The lines that are notably slower in `runs`, each with its time in `others` and in `runs`. The worst is first."""
    slower = []
    drift = ((total.high_percent or 0) - (total.percent or 0)) / 100  # what the machine's own speed could explain
    others_lines = lines_by_key(run.report for run in others)
    lines = lines_by_key(run.report for run in runs)
    for key, line in lines.items():
        quick = over_runs([run.line(earlier_key(key, others_lines, lines)) for run in others])
        slow = over_runs([run.line(key) for run in runs])
        rise = slow.plus(quick.times(-1))
        # Dozens of lines are tried, so one would often pass the usual margin by chance.
        if rise.value > max(2 * rise.margin() + drift * quick.value, _LEAST_RISE_OF_A_LINE * total.base_s):
            slower.append((line, quick, slow))
    return sorted(slower, key=lambda found: found[1].value - found[2].value)[:_LINES_LISTED]


def _load(sources: Source | Sequence[Source], side: str) -> list[Report]:
    if isinstance(sources, Report | str | os.PathLike):
        sources = [sources]
    reports = []
    for source in sources:
        report = source if isinstance(source, Report) else find_report(source).report
        if report.steps.timed <= 0 or not report.steps.mean_s or report.steps.mean_s < 1e-9:
            name = f"the {side} report" if isinstance(source, Report) else os.fspath(source)
            raise InputError(f"{name} has no step outside warm-up, so there is nothing to compare. Run more steps.")
        reports.append(report)
    if not reports:
        raise InputError(f"there is no {side} report. Give at least one.")
    return reports


def _work_per_step(report: Report, per: str | None, by_sample: bool) -> float:
    if per is None:
        if not by_sample:
            return 1
        return max((report.steps.samples_per_step or 1) * report.system.world_size, 1e-9)
    if per not in report.counts or report.counts[per].total <= 0:
        hint = did_you_mean(per, set(report.counts) - {per}) or f" Call count({per!r}) in each run."
        raise InputError(f"a report has counted no {per!r}, so its time cannot be divided by that.{hint}")
    return report.counts[per].total / max(report.steps.count, 1)


class _Run:
    """One report's costs for each unit of work. Time in steps varies by step, and time between them by iteration."""

    def __init__(self, report: Report, work_per_step: float) -> None:
        self.report = report
        self._work_per_step = work_per_step
        self._iterations = [block for block in report.iterations.blocks if block.steps and not block.untimed_steps]
        self._between_steps = outside_steps(report.stage)
        self._line_seconds = seconds_by_line(report)
        self._charted_in_steps = _paths_in(report.blocks)
        self._charted_anywhere = self._charted_in_steps | _paths_in(self._iterations)

    def total(self) -> Estimate:
        report, steps = self.report, self.report.steps
        step_s = (steps.mean_s or 0.0) * steps.timed
        inside = self._rate(report.blocks, lambda block: block.step_s, step_s, steps.timed)
        between = self._rate(
            self._iterations,
            lambda block: sum(seconds for path, seconds in block.phases.items() if "/" not in path) - block.step_s,
            max(steady_total(report.phases) - step_s, 0.0),
            steps.timed + steps.warmup,
        )
        return inside.plus(between) if between.value > 0 else inside

    def phase(self, path: str) -> Estimate:
        report, steps = self.report, self.report.steps
        calls = report.phases[path].calls if path in report.phases else 0
        is_rare = top_of(path) in self._between_steps or (top_of(path) == "hooks" and calls < steps.timed / 2)
        if is_rare:
            blocks = self._iterations if path in self._charted_anywhere else []
            covered = steps.timed + steps.warmup
        else:
            blocks = report.blocks if path in self._charted_in_steps else []
            covered = steps.timed
        seconds = self._rate(
            blocks, lambda block: block.phases.get(path, 0.0), seconds_in(report.phases, path), covered
        )
        margin_s = report.phases[path].margin_s if path in report.phases else None
        if not margin_s:
            return seconds
        return seconds.plus(Estimate.of_margin(margin_s / (covered * self._work_per_step)))

    def line(self, key: LineKey) -> Estimate:
        """A line's time. Its error is that of counting the line's samples."""
        report = self.report
        seconds = self._line_seconds.get(key, 0.0)
        sample_s = report.wall_s / effective_samples(report) if report.samples else 0.0
        variance = abs((seconds + sample_s) * sample_s)  # a damaged report may have negative times
        return Estimate(seconds, variance).times(1 / (report.steps.timed * self._work_per_step))

    def _rate(self, blocks: list[Block], seconds: Callable[[Block], float], total_s: float, steps: int) -> Estimate:
        """Seconds per unit of work, from `blocks` or, where there are none, from the run's total."""
        pairs = [(seconds(block), float(block.steps)) for block in blocks if block.steps > 0]
        return rate(pairs or [(total_s, steps)]).times(1 / self._work_per_step)


def _paths_in(blocks: list[Block]) -> set[str]:
    """The phases that the blocks chart. The profiler charts only the longest, and each costs a pass over all blocks."""
    paths = dict.fromkeys(chain.from_iterable(block.phases for block in blocks))
    return set(islice(paths, _MOST_CHARTED_PHASES))


def _change_over_runs(base: list[Estimate], new: list[Estimate]) -> Change:
    """Compares runs in pairs if there are enough pairs, and else the means of the two sides."""
    if len(base) == len(new) >= _LEAST_PAIRS and all(run.value > _NO_TIME_S for run in base + new):
        return _paired_change([run.value for run in base], [run.value for run in new])
    return _change(over_runs(base), over_runs(new))


def _change(base: Estimate, new: Estimate) -> Change:
    if base.value <= _NO_TIME_S:
        return Change(0.0, new.value, None, None, None)
    ratio = new.value / base.value
    margin = new.plus(base.times(ratio)).margin() / base.value
    percent, low, high = (100 * max(ratio - 1 + offset, -1) for offset in (0, -margin, margin))
    return Change(base.value, new.value, percent, low, high)


def _paired_change(base: list[float], new: list[float]) -> Change:
    ratio = paired_ratio(base, new)
    margin = ratio.margin()
    percent, low, high = (100 * math.expm1(min(ratio.value + offset, 100)) for offset in (0, -margin, margin))
    return Change(median(base), median(base) * math.exp(ratio.value), percent, low, high)


def _conditions(report: Report) -> dict[str, object]:
    """What must be the same in all runs for a comparison to be fair."""
    conditions: dict[str, object] = {
        "stage": report.stage,
        "timeline": report.timeline,
        "sync_device": report.settings.sync_device,
        "batch size": report.settings.batch_size or round(report.steps.samples_per_step or 0) or None,
    }
    for name in _SAME_SYSTEM:
        conditions[name] = getattr(report.system, name)
    return conditions


def _distinct(values: list[object]) -> str:
    texts = [str(value).replace("None", "none") for value in values]
    return ", ".join(dict.fromkeys(texts))


def _differences(before: list[Report], after: list[Report]) -> list[str]:
    """Warnings of what, besides the code, could explain a change."""
    base_conditions = [_conditions(report) for report in before]
    new_conditions = [_conditions(report) for report in after]
    warnings = []
    for name in base_conditions[0]:
        old = [conditions[name] for conditions in base_conditions]
        now = [conditions[name] for conditions in new_conditions]
        if len(set(old + now)) > 1:
            warnings.append(f"The {name} differs: {_distinct(old)} in base, {_distinct(now)} in new.")
    for side, reports in (("base", before), ("new", after)):
        unfinished = [report.status for report in reports if report.status != "finished"]
        if unfinished:
            warnings.append(f"A {side} run did not finish: its status is {unfinished[0]}.")
        findings = chain.from_iterable(report.findings for report in reports)
        if any(finding.kind == "cpu_contention" for finding in findings):
            warnings.append(f"A {side} run had to wait for the CPU. Unless your change caused that, run it again.")
    return warnings


def _compare_memory(comparison: Comparison, before: list[Report], after: list[Report], limit: float | None) -> None:
    comparison.fail_memory_above = limit
    base_peaks = [_peak(report) for report in before]
    new_peaks = [_peak(report) for report in after]
    measures = {report.memory.measure if report.memory else None for report in before + after}
    if len(measures) > 1 or min(base_peaks + new_peaks) <= 0:
        if limit is not None:
            comparison.doubt = "Peak memory was not measured the same way in all runs, so it cannot be judged."
            comparison.warnings.append(comparison.doubt)
        return
    comparison.base_peak_bytes = round(mean(base_peaks))
    comparison.new_peak_bytes = round(mean(new_peaks))
    comparison.memory_percent = 100 * (comparison.new_peak_bytes / comparison.base_peak_bytes - 1)
    if limit is not None and comparison.memory_percent > limit:
        comparison.memory_exceeded = True
        comparison.exit_status = 1


def _peak(report: Report) -> int:
    memories = [report.memory, *(rank.memory for rank in report.ranks)]
    return max((memory.peak_bytes or 0 for memory in memories if memory), default=0)
