"""Finds the phase in which steps grow slower as the run goes on, and marks that time in the account as growing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

from lightning_prof._phases import GENERATE, WAITING_FOR_RANKS, outside_steps, parent_of, top_of
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account, Cost, Costs
from lightning_prof.analysis.account.hotspots import Hotspot, hotspot_of
from lightning_prof.analysis.trends import Trend
from lightning_prof.report.lines import Line
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import lines_in
from lightning_prof.report.times import Block

StepTimes = dict[str, float]  # each phase's own seconds in a mean step
_EXPERIENCE = ("rollout/env_step", GENERATE)  # these take longer only when there is more of it
_PASSES = ("gradient/forward", "gradient/backward")


@dataclass
class Slowdown:
    phase: str
    early_step_s: float
    late_step_s: float
    seconds: float  # what the run has taken beyond its early pace
    hotspot: Hotspot | None  # the line that grew


def mark_growth(account: Account) -> None:
    slowdown = find_slowdown(account.report)
    if slowdown is None or not account.matters(slowdown.seconds):
        return
    in_phase = account.unclaimed().within(slowdown.phase)
    seconds, at_the_line = slowdown.seconds, Costs()
    if slowdown.hotspot is not None:
        places = {line.place for line in slowdown.hotspot.lines}
        at_the_line = in_phase.where(lambda cost: cost.place in places)
        if slowdown.hotspot.line.kind != "arithmetic":
            # The line has one remedy, so all of it is either a growing cost or a steady one.
            if not _has_doubled(at_the_line.seconds, seconds):
                return
            seconds = max(seconds, at_the_line.seconds)
    account.reassign(seconds, [at_the_line, in_phase.at(None), in_phase], pattern="growing")


def _has_doubled(whole_s: float, added_s: float) -> bool:
    """A cost that grows evenly has added half as much again by the time that it has doubled."""
    return added_s >= (whole_s - added_s) / 2


def find_slowdown(report: Report) -> Slowdown | None:
    stretches = _stretches(report)
    if not stretches or report.steps.timed < thresholds.LEAST_STEPS_PER_STRETCH * len(stretches):
        return None
    early, late = stretches[0], stretches[-1]
    path = max(late, key=lambda path: late[path] - early.get(path, 0.0), default="other")
    if path in WAITING_FOR_RANKS and len(report.ranks) > 1:
        return None  # it is another rank that grows slower
    times = [stretch.get(path, 0.0) for stretch in stretches]
    early_step_s, drift = sum(early.values()), _drift(report, path, early, late)
    episodes = _growth_of_episodes(report)
    drift = max(drift, episodes)
    growth_s = times[-1] - drift * times[0]
    if growth_s < thresholds.LEAST_SLOWDOWN * drift * early_step_s or not Trend(list(enumerate(times))).rises():
        return None
    growths = Costs(Cost(line.phase, line.growth_s or 0.0, line) for line in lines_in(report.lines, path))
    hotspot = hotspot_of(growths, growth_s, with_collections=True)
    # A pass over a longer episode is more to compute, and need not grow in proportion.
    is_more_work = _batches_grew(early, late) or (path in _PASSES and episodes > 1 + thresholds.MUCH_MORE_WORK)
    if is_more_work and not (hotspot and hotspot.waits and hotspot.line.kind != "arithmetic"):
        # A line that handles the batch grows with it, but no faster.
        work = late.get("gradient/backward", 0.0) / max(early.get("gradient/backward", 0.0), 1e-9)
        if hotspot is None or hotspot.line.kind == "arithmetic" or times[-1] <= work * times[0]:
            return None
    if _is_only_more_pauses(report, growth_s):
        return None
    return Slowdown(path, early_step_s, sum(late.values()), (mean(times) - times[0]) * report.steps.timed, hotspot)


def _growth_of_episodes(report: Report) -> float:
    """The factor by which the rollouts for one step have grown, and with them what there is to learn from."""

    def for_each_step(blocks: Sequence[Block]) -> float:
        seconds = sum(block.phases.get(path, 0.0) for block in blocks for path in _EXPERIENCE)
        return seconds / sum(block.steps for block in blocks)

    stretches = _blocks_of_stretches(report)
    early, late = for_each_step(stretches[0]), for_each_step(stretches[-1])
    return late / early if early > 0 else 1.0


def _is_only_more_pauses(report: Report, growth_s: float) -> bool:
    """Whether the usual step is as it was and the stalls are no longer, so that they have only come more often."""
    stalled = report.stalls.steps
    if len(stalled) < 2:
        return False
    stretches = _blocks_of_stretches(report)
    usual = [median(block.step_s / block.steps for block in blocks) for blocks in (stretches[0], stretches[-1])]
    half = len(stalled) // 2
    early_s, late_s = (median(step.time_s for step in steps) for steps in (stalled[:half], stalled[half:]))
    return usual[1] - usual[0] < growth_s / 2 and late_s < (1 + thresholds.LEAST_SLOWDOWN) * early_s


def _stretches(report: Report) -> list[StepTimes]:
    """The mean step of each stretch of the run, in order."""
    return [_mean_step(blocks, report.stage) for blocks in _blocks_of_stretches(report)]


def _blocks_of_stretches(report: Report) -> list[list[Block]]:
    """A run that is too short has none."""
    blocks = [block for block in report.blocks if block.steps > 0]
    count = thresholds.TREND_STRETCHES
    if len(blocks) < count:
        return []
    stretches = []
    for index in range(count):
        start, end = len(blocks) * index // count, len(blocks) * (index + 1) // count
        stretches.append(blocks[start:end])
    return stretches


def _mean_step(blocks: Sequence[Block], stage: str) -> StepTimes:
    own: StepTimes = defaultdict(float)
    steps, outside = sum(block.steps for block in blocks), outside_steps(stage)
    for block in blocks:
        for path, seconds in block.phases.items():
            if top_of(path) in outside:
                continue
            own[path] += seconds / steps
            if parent_of(path):
                own[parent_of(path)] -= seconds / steps
    return dict(own)


def _drift(report: Report, path: str, early: StepTimes, late: StepTimes) -> float:
    """The factor by which the machine alone may have slowed `path`."""
    # A machine that slows down slows every phase, so the one that grew least is the yardstick.
    least_s = thresholds.LEAST_SHARE_OF_A_YARDSTICK * sum(early.values())
    yardsticks = [other for other in early if other != path and early[other] > least_s > 0]
    drift = min((late.get(other, 0.0) / early[other] for other in yardsticks), default=1.0)
    lines = lines_in(report.lines, path)
    if any(line.where == "worker" for line in lines):
        return max(drift, thresholds.DRIFT_OF_WORKERS)
    return 1 + max(drift - 1, 0.0) * (1 - _share_asleep(lines))


def _share_asleep(lines: Sequence[Line]) -> float:
    """A wait for a timer or a server is no longer on a slower machine, but one for workers or arithmetic is."""
    asleep_s = sum(line.waiting_s or 0.0 for line in lines if line.kind not in ("worker", "arithmetic"))
    seconds = sum(line.seconds for line in lines)
    return asleep_s / seconds if seconds else 0.0


def _batches_grew(early: StepTimes, late: StepTimes) -> bool:
    """Forward and backward grow together when there is more to compute, as with sequences sorted by length."""
    added = [late.get(path, 0.0) - early.get(path, 0.0) for path in _PASSES]
    return min(added) > max(added) / thresholds.MOST_RATIO_OF_PASSES


def work_grew(report: Report) -> bool:
    """Whether later steps compute much more than early ones, and so need more memory too."""
    stretches = _stretches(report)
    if not stretches:
        return False
    early = stretches[0]
    much_s = thresholds.MUCH_MORE_WORK * sum(early.values())

    def has_added(late: StepTimes, least_s: float) -> bool:
        added_s = sum(late.get(path, 0.0) - early.get(path, 0.0) for path in _PASSES)
        return _batches_grew(early, late) and added_s > least_s

    # A machine that is busy for a moment slows the last stretch alone.
    return has_added(stretches[-1], much_s) and has_added(stretches[-2], much_s / 2)
