"""Waiting for other ranks: for a slow one, for each in turn, or for the collectives themselves."""

import re
from collections.abc import Iterator
from statistics import median

from lightning_prof._phases import RANK_WAIT, WAITING_FOR_RANKS
from lightning_prof._units import duration
from lightning_prof.analysis.findings.culprits import (
    Culprit,
    culprit_of,
    culprits,
    lines_in,
    lines_of_rank,
    name_of,
    steady_lines,
    what_it_does,
)
from lightning_prof.analysis.findings.floors import cost, matters
from lightning_prof.analysis.findings.stalled import stalls_over_ranks
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Place
from lightning_prof.report.ranks import Rank
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import own_seconds, seconds_in, work_seconds

BACKWARD = "gradient/backward"
_THROTTLED_CLOCK = 0.9  # of the other ranks' clock
# The first pattern that matches what a line calls gives the advice.
_FEWER_COLLECTIVES = {
    r".*LightningModule\.log": (
        "Each key with sync_dist=True is reduced by itself on every step. Log it with on_step=False, on_epoch=True, "
        "or drop sync_dist, which then logs rank 0's own value."
    ),
    r"torchmetrics\.": "Call compute() once an epoch, and leave dist_sync_on_step off.",
    r".*DistributedDataParallel": (
        "DDP broadcasts the buffers before each forward. With broadcast_buffers=False each rank keeps its own, such as "
        "BatchNorm's statistics."
    ),
    r".*barrier": "Remove the barrier, or make it less often. The next collective keeps the ranks together anyway.",
    r"torch\.(all_|reduce|broadcast|gather|scatter)": (
        "Put small tensors into one and send that, or keep a local total and send it every few steps."
    ),
    r"": "Do more work for each exchange, with a larger batch, or share the model among fewer ranks.",
}


def waiting_seconds(report: Report) -> dict[int, float]:
    """By rank: `rank_wait`, and as much of its backward as passes the quickest rank's, or is spent taking turns."""
    quickest = min((seconds_in(rank.phases, BACKWARD) for rank in report.ranks), default=0.0)
    least_wait = min((seconds_in(rank.phases, RANK_WAIT) for rank in report.ranks), default=0.0)
    in_turns = min(max((report.imbalance_s or 0.0) * report.steps.timed - least_wait, 0.0), quickest)
    return {
        rank.rank: seconds_in(rank.phases, RANK_WAIT) + seconds_in(rank.phases, BACKWARD) - quickest + in_turns
        for rank in report.ranks
    }


def imbalance(report: Report) -> Iterator[Finding]:
    steps = report.steps.timed
    if report.imbalance_s and matters(report, report.imbalance_s * steps, steps):
        place = _uneven_line(report, report.imbalance_s * steps)
        yield Finding(
            "imbalance",
            None,
            None,
            report.imbalance_s * steps,
            f"The slowest rank changes from step to step, and all wait for it: {duration(report.imbalance_s)} a step, "
            f"{cost(report, report.imbalance_s * steps)}. It shows as backward and rank_wait.",
            "Give the ranks batches of like cost in each step (sort or bucket by length, or pack sequences), or "
            "accumulate gradients, so that they meet less often.",
            place,
        )


def _uneven_line(report: Report, seconds: float) -> Place | None:
    """A line that costs this rank about what waiting for its turn at the others does."""
    for culprit in culprits(line for line in steady_lines(report) if line.kind == "python")[:1]:
        if seconds / 2 < culprit.seconds < 2 * seconds:
            return culprit.place
    return None


def straggler(report: Report) -> Iterator[Finding]:
    # A rank that was saved earlier, or spent steps in a capture, is put on the same number of steps.
    ranks = [rank for rank in report.ranks if rank.steps.timed > 0]
    if len(ranks) < 2:
        return
    slow = max(ranks, key=lambda rank: work_seconds(rank.phases) / rank.steps.timed)
    others = [rank for rank in ranks if rank is not slow]
    steps = max(report.steps.timed, 1)
    usual_s = median(work_seconds(rank.phases) / rank.steps.timed for rank in others)
    extra = work_seconds(slow.phases) / slow.steps.timed - usual_s
    stalls = {  # findings of their own
        path: entry.seconds / slow.steps.timed
        for path, (rank, entry) in stalls_over_ranks(report).items()
        if rank == slow.rank and matters(report, entry.seconds)
    }
    extra -= sum(stalls.values())
    if not matters(report, extra * steps, steps):
        return
    theirs = [(own_seconds(rank.phases), rank.steps.timed) for rank in others]
    excess = {
        path: seconds / slow.steps.timed
        - stalls.get(path, 0.0)
        - median(own.get(path, 0.0) / timed for own, timed in theirs)
        for path, seconds in own_seconds(slow.phases).items()
        if not path.startswith(WAITING_FOR_RANKS)
    }
    path = max(excess, key=excess.__getitem__, default="other")
    culprit = _slower_line(report, slow, path, excess.get(path, 0.0) * slow.steps.timed)
    evidence = (
        f"Rank {slow.rank} works {duration(extra)} a step longer than the others, above all in {path}. They wait "
        f"{cost(report, extra * steps)} for it, which shows as their backward and rank_wait."
    )
    if "/data" in path:
        advice = f"Check rank {slow.rank}'s disk, CPUs and share of the data."
    elif throttling := _throttling(slow, others):
        evidence, culprit = evidence + throttling, None
        advice = f"Check the cooling and the power limit of rank {slow.rank}'s GPU, or leave that GPU out."
    else:
        advice = (
            f"Look for work that only rank {slow.rank} does, for longer samples in its shard, or for a slower device."
        )
    evidence += f" The time goes to {name_of(culprit)}.{what_it_does(culprit)}" if culprit else ""
    yield Finding("straggler", path, slow.rank, extra * steps, evidence, advice, culprit and culprit.place)


def _throttling(slow: Rank, others: list[Rank]) -> str:
    """A sentence with a leading space, or nothing. Most busy GPUs meet their power limit, so the clock must be low."""
    clocks = [rank.sensors.clock_mhz for rank in others if rank.sensors and rank.sensors.clock_mhz]
    if not (clocks and (own := slow.sensors) and own.throttled and own.clock_mhz):
        return ""
    if own.clock_mhz > _THROTTLED_CLOCK * median(clocks):
        return ""
    return (
        f" Its GPU is throttled by {max(own.throttled, key=own.throttled.__getitem__)}, and runs at "
        f"{own.clock_mhz:,.0f} MHz where the others run at {median(clocks):,.0f}."
    )


def _slower_line(report: Report, slow: Rank, path: str, seconds: float) -> Culprit | None:
    """The line that takes the slow rank most beyond what it takes another."""
    others = (lines_of_rank(report, rank.rank) for rank in report.ranks if rank is not slow)
    usual = {line.place: line.seconds for line in lines_in(next(filter(None, others), []), path)}
    theirs = lines_in(lines_of_rank(report, slow.rank), path)
    return culprit_of((line for line in theirs if line.seconds - usual.get(line.place, 0.0) > seconds / 4), seconds)


def collective_bound(report: Report) -> Iterator[Finding]:
    """What even the rank that waits least spends in collectives is their own cost, unless ranks take turns."""
    ranks, steps = [rank for rank in report.ranks if rank.steps.timed > 0], max(report.steps.timed, 1)
    if len(ranks) < 2:
        return
    least = min(ranks, key=lambda rank: seconds_in(rank.phases, RANK_WAIT) / rank.steps.timed)
    own_cost_s = (seconds_in(least.phases, RANK_WAIT) / least.steps.timed - (report.imbalance_s or 0.0)) * steps
    lines = lines_in(lines_of_rank(report, least.rank) or report.lines, RANK_WAIT)
    seconds = min(own_cost_s, sum(line.seconds for line in lines))
    if not matters(report, seconds, steps) or (culprit := culprit_of(lines, seconds)) is None:
        return
    call = culprit.line.call or ""
    evidence = (
        f"Collectives took {cost(report, seconds)}, {duration(seconds / steps)} a step, apart from any wait for a "
        f"slower rank. The costliest line is {name_of(culprit)}{f', which calls {call}' if call else ''}."
    )
    advice = next(advice for pattern, advice in _FEWER_COLLECTIVES.items() if re.match(pattern, call))
    yield Finding("collective_bound", RANK_WAIT, None, seconds, evidence, advice, culprit.place)
