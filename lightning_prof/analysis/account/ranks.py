"""Divides the time in which ranks wait: for the collectives themselves, for one slow rank, or for each in turn."""

from statistics import median

from lightning_prof._phases import RANK_WAIT, WAITING_FOR_RANKS
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account, Costs
from lightning_prof.analysis.account.hotspots import Hotspot, hotspot_of, place_of
from lightning_prof.report.ranks import Rank
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import lines_in, lines_of_rank, own_seconds, seconds_in, work_seconds

_BACKWARD = "gradient/backward"


def waiting_seconds(report: Report) -> dict[int, float]:
    """By rank: `rank_wait`, and as much of its backward as passes the quickest rank's, or is spent taking turns."""
    quickest_s = min((seconds_in(rank.phases, _BACKWARD) for rank in report.ranks), default=0.0)
    least_wait_s = min((seconds_in(rank.phases, RANK_WAIT) for rank in report.ranks), default=0.0)
    in_turns_s = min(max((report.imbalance_s or 0.0) * report.steps.timed - least_wait_s, 0.0), quickest_s)
    waiting = {}
    for rank in report.ranks:
        in_backward_s = seconds_in(rank.phases, _BACKWARD) - quickest_s + in_turns_s
        waiting[rank.rank] = seconds_in(rank.phases, RANK_WAIT) + in_backward_s
    return waiting


def waits_first(account: Account) -> list[Costs]:
    """Where a wait for another rank is taken from. Under FSDP it can be in any phase."""
    work = account.unexplained().where(lambda cost: cost.pattern == "steady")
    return [work.within(RANK_WAIT), work.within(_BACKWARD), work]


def _timed_ranks(report: Report) -> list[Rank]:
    return [rank for rank in report.ranks if rank.steps.timed > 0]


def mark_collectives(account: Account) -> None:
    """What even the rank that waits least spends in collectives is their own cost, unless ranks take turns."""
    report, ranks = account.report, _timed_ranks(account.report)
    if len(ranks) < 2:
        return

    def wait_per_step(rank: Rank) -> float:
        return seconds_in(rank.phases, RANK_WAIT) / rank.steps.timed

    least = min(ranks, key=wait_per_step)
    lines = lines_in(lines_of_rank(report, least.rank) or report.lines, RANK_WAIT)
    seen_s = sum(line.seconds for line in lines)
    seconds = min((wait_per_step(least) - (report.imbalance_s or 0.0)) * account.steps, seen_s)
    if seconds <= 0:
        return
    waits = account.unexplained().within(RANK_WAIT)
    for line in lines:
        account.reassign(seconds * line.seconds / seen_s, [waits.at(line.place), waits], cause="collective", line=line)


def mark_imbalance(account: Account) -> None:
    account.reassign((account.report.imbalance_s or 0.0) * account.steps, waits_first(account), cause="imbalance")


def mark_straggler(account: Account) -> None:
    """The rows are filed under what the slow rank was doing, whether this rank did that or waited for it."""
    report, ranks = account.report, _timed_ranks(account.report)
    if len(ranks) < 2:
        return

    # A rank that was saved earlier, or spent steps in a capture, is put on the same number of steps.
    def work_per_step(rank: Rank) -> float:
        return work_seconds(rank.phases) / rank.steps.timed

    slow = max(ranks, key=work_per_step)
    others = [rank for rank in ranks if rank is not slow]
    its_stalls = account.costs.where(lambda cost: cost.rank == slow.rank)
    seconds = (work_per_step(slow) - median(map(work_per_step, others))) * account.steps
    if not account.matters(seconds, account.steps):
        return
    excess = _excess_by_phase(slow, others, its_stalls)
    path = max(excess, key=excess.__getitem__, default="other")
    hotspot = _slower_line(report, slow, path, excess.get(path, 0.0))
    line = None if hotspot is None else hotspot.line
    sources = waits_first(account)
    if slow.rank == report.rank:
        work = sources[-1]
        sources = [work.within(path).at(place_of(hotspot)), work.within(path), work]
    account.reassign(seconds - its_stalls.seconds, sources, cause="straggler", rank=slow.rank, phase=path, line=line)


def _excess_by_phase(slow: Rank, others: list[Rank], its_stalls: Costs) -> dict[str, float]:
    """How much longer each phase takes on the slow rank than on the median one, apart from its stalls."""
    theirs = [(own_seconds(rank.phases), rank.steps.timed) for rank in others]
    excess = {}
    for path, seconds in own_seconds(slow.phases).items():
        if not path.startswith(WAITING_FOR_RANKS):
            usual_s = median(own.get(path, 0.0) / steps for own, steps in theirs) * slow.steps.timed
            excess[path] = seconds - usual_s - its_stalls.in_phase(path).seconds
    return excess


def _slower_line(report: Report, slow: Rank, path: str, excess_s: float) -> Hotspot | None:
    """The line that takes the slow rank most beyond what it takes another."""
    usual_s = {}
    for rank in report.ranks:
        lines = lines_of_rank(report, rank.rank)
        if rank is not slow and lines:
            usual_s = {line.place: line.seconds for line in lines_in(lines, path)}
            break
    least_s = thresholds.LEAST_SHARE_OF_THE_EXTRA * excess_s
    theirs = lines_in(lines_of_rank(report, slow.rank), path)
    slower = [line for line in theirs if line.seconds - usual_s.get(line.place, 0.0) > least_s]
    return hotspot_of(Costs.of_lines(slower), excess_s)
