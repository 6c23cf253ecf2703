"""Sorts the stalled steps by phase and by rank, and marks their time in the account as periodic."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_prof._phases import WAITING_FOR_RANKS, top_of
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account
from lightning_prof.analysis.account.ranks import waits_first
from lightning_prof.report.lines import Line, Place
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import lines_in, lines_of_rank
from lightning_prof.report.times import SlowStep

_MOST_STEPS = 200  # the profiler lists no more, and each could name a phase of its own


@dataclass
class Stall:
    """The steps that stalled in one phase."""

    steps: list[SlowStep]  # the report lists only the slowest
    count: float
    seconds: float
    rank: int | None = None  # set where one rank of several has most of them

    @property
    def place(self) -> Place | None:
        """The line at which most of them stalled."""
        places = Counter(step.place for step in self.steps if step.place is not None)
        return places.most_common(1)[0][0] if places else None


def mark_stalls(account: Account) -> None:
    report = account.report
    own_stalls = _stalls_of_one_rank(report)
    for path, stall in stalls_by_phase(report).items():
        own_s = min(own_stalls[path].seconds, stall.seconds) if path in own_stalls else 0.0
        # An import or a compilation stalls its step too, and has its row already.
        explained_s = account.costs.in_phase(path).caused_by("import", "compile").seconds
        work = account.unexplained().in_phase(path)
        sources = [work.at(stall.place), work.at(None), work]
        account.reassign(own_s - explained_s, sources, pattern="periodic", rank=stall.rank)
        # This rank spent the other ranks' stalls waiting. The rows say what it waited for.
        account.reassign(
            stall.seconds - own_s - (0.0 if own_s else explained_s),
            waits_first(account),
            pattern="periodic",
            rank=stall.rank,
            phase=path,
            line=_stalled_line(report, path, stall),
        )


def _stalled_line(report: Report, path: str, stall: Stall) -> Line | None:
    for line in lines_in(lines_of_rank(report, stall.rank), path):
        if line.place == stall.place:
            return line
    return None


def stalls_by_phase(report: Report) -> dict[str, Stall]:
    """The stalls of all ranks. To wait for another rank's stall is no stall."""
    by_rank = {report.rank: _stalls_of_one_rank(report)}
    waited_in: set[int] = set()  # the steps in which this rank may have waited for another's stall
    for rank in report.ranks:
        if rank.stalls is None:
            continue
        theirs = _stalls_of_one_rank(replace(report, steps=rank.steps, stalls=rank.stalls))
        by_rank[rank.rank] = {path: theirs[path] for path in theirs if not path.startswith(WAITING_FOR_RANKS)}
        if rank.rank != report.rank:
            for stall in by_rank[rank.rank].values():
                waited_in.update(step.step + later for step in stall.steps for later in (0, 1))

    by_phase: dict[str, dict[int, Stall]] = defaultdict(dict)
    for number, stalls in by_rank.items():
        for path, stall in stalls.items():
            by_phase[path][number] = stall

    found = {}
    for path, of_ranks in by_phase.items():
        if path.startswith(WAITING_FOR_RANKS):
            found[path] = _joined(list(of_ranks.values()), without=waited_in)
            continue
        found[path] = joined = _joined(list(of_ranks.values()), without=set())
        least_s = thresholds.LEAST_SHARE_OF_A_STALL * joined.seconds
        stalling = [number for number, stall in of_ranks.items() if stall.seconds > least_s]
        if len(by_rank) > 1 and len(stalling) == 1:
            joined.rank = stalling[0]
    return found


def _stalls_of_one_rank(report: Report) -> dict[str, Stall]:
    """Those that neither garbage collection nor a larger batch explains."""
    stalls, usual_s = report.stalls, report.steps.p50_s or 0.0
    listed_s = sum(step.time_s - usual_s for step in stalls.steps)
    if listed_s <= 0:
        return {}
    by_phase: dict[str, list[SlowStep]] = defaultdict(list)
    for step in stalls.steps[:_MOST_STEPS]:
        if step.gc_s < (step.time_s - usual_s) / 2 and not step.more_work:
            by_phase[step.phase].append(step)
    found = {}
    for path, steps in by_phase.items():
        # The listed steps stand for all that stalled.
        seconds = sum(step.time_s - usual_s for step in steps) * stalls.seconds_lost / listed_s
        count = round(len(steps) * stalls.count / len(stalls.steps))
        if seconds > 0 and not _is_routine(report, path, count / max(report.steps.timed, 1)):
            found[path] = Stall(steps, count, seconds)
    return found


def _is_routine(report: Report, path: str, share_of_steps: float) -> bool:
    if top_of(path) in ("logging", "rank_wait"):
        return True
    if share_of_steps > thresholds.MOST_STALLED_SHARE and report.steps.timed >= thresholds.LEAST_STEPS_FOR_A_SHARE:
        return True
    workers = report.settings.num_workers
    if path == "gradient/data" and workers:  # slow workers deliver in bursts, one batch each
        return share_of_steps >= 0.5 / workers
    accumulated = report.settings.accumulate_grad_batches or 1
    if path in ("gradient/optimizer", "gradient/backward") and accumulated > 1:  # the update, and DDP's reduction
        return share_of_steps >= 0.5 / accumulated
    return False


def _joined(of_ranks: Sequence[Stall], without: set[int]) -> Stall:
    """A step that stalls on several ranks is lost once, for as long as on the rank that stalls most."""
    joined, seen = Stall([], 0.0, 0.0), set(without)
    for stall in sorted(of_ranks, key=lambda stall: -stall.seconds):
        for step in stall.steps:
            if step.step not in seen:
                seen.add(step.step)
                joined.steps.append(step)
                joined.count += stall.count / len(stall.steps)
                joined.seconds += stall.seconds / len(stall.steps)
    joined.steps.sort(key=lambda step: step.step)
    return joined
