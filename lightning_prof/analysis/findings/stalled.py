"""Sorts stalled steps by phase and rank, so that each lost second is in one finding."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from lightning_prof._phases import WAITING_FOR_RANKS, top_of
from lightning_prof.analysis.findings.floors import MOST_STALLED_STEPS
from lightning_prof.report.schema import Report
from lightning_prof.report.times import SlowStep

_MOST_STEPS = 200  # the profiler lists no more, and each could name a phase of its own


class Stalled(NamedTuple):
    steps: list[SlowStep]
    number: int  # the report lists only the slowest of them
    seconds: float


def stalls_by_phase(report: Report) -> dict[str, Stalled]:
    """The stalls that no other rule explains better."""
    stalls, usual = report.stalls, report.steps.p50_s or 0.0
    listed = sum(step.time_s - usual for step in stalls.steps)
    by_phase: dict[str, list[SlowStep]] = defaultdict(list)
    for step in stalls.steps[:_MOST_STEPS] if listed > 0 else ():
        if step.gc_s < (step.time_s - usual) / 2 and not step.more_work:
            by_phase[step.phase].append(step)
    compiling = sum(entry.seconds for entry in report.recompiles)
    found = {}
    for path, steps in by_phase.items():
        seconds = sum(step.time_s - usual for step in steps) * stalls.seconds_lost / listed
        if path.startswith("gradient/forward"):
            seconds -= compiling
        stalled = Stalled(steps, round(len(steps) * stalls.count / len(stalls.steps)), seconds)
        if seconds > 0 and not _is_routine(report, path, stalled.number / max(report.steps.timed, 1)):
            found[path] = stalled
    return found


def _is_routine(report: Report, path: str, share_of_steps: float) -> bool:
    settings = report.settings
    if top_of(path) in ("logging", "rank_wait") or (share_of_steps > MOST_STALLED_STEPS and report.steps.timed > 8):
        return True
    if path == "gradient/data" and settings.num_workers:  # slow workers deliver in bursts, one batch each
        return share_of_steps >= 0.5 / settings.num_workers
    if (every := settings.accumulate_grad_batches or 1) > 1 and path in ("gradient/optimizer", "gradient/backward"):
        return share_of_steps >= 0.5 / every  # the update, and DDP's reduction
    return False


def _joined(of_ranks: list[Stalled], without: set[int]) -> Stalled:
    """A step that stalls on several ranks is lost once."""
    longest: dict[int, tuple[SlowStep, float, float]] = {}
    for steps, number, seconds in sorted(of_ranks, key=lambda entry: entry.seconds):
        longest |= {
            one.step: (one, number / len(steps), seconds / len(steps)) for one in steps if one.step not in without
        }
    kept = [longest[step] for step in sorted(longest)]
    return Stalled([one for one, _, _ in kept], round(sum(each[1] for each in kept)), sum(each[2] for each in kept))


def stalls_over_ranks(report: Report) -> dict[str, tuple[int | None, Stalled]]:
    """By phase, the stalls of all ranks, and the rank if one has most of them. Waiting for it is no stall."""
    by_rank = {report.rank: stalls_by_phase(report)}
    for rank in report.ranks:
        if rank.stalls is not None:
            theirs = stalls_by_phase(replace(report, steps=rank.steps, stalls=rank.stalls)).items()
            by_rank[rank.rank] = {path: entry for path, entry in theirs if not path.startswith(WAITING_FOR_RANKS)}
    elsewhere = (entry for rank, phases in by_rank.items() if rank != report.rank for entry in phases.values())
    waited_at = {step.step + later for entry in elsewhere for step in entry.steps for later in (0, 1)}
    found: dict[str, tuple[int | None, Stalled]] = {}
    for path in dict.fromkeys(path for phases in by_rank.values() for path in phases):
        there = {rank: phases[path] for rank, phases in by_rank.items() if path in phases}
        joined = _joined(list(there.values()), waited_at if path.startswith(WAITING_FOR_RANKS) else set())
        culprits = [rank for rank, entry in there.items() if entry.seconds > joined.seconds / 4]
        alone = len(by_rank) > 1 and len(culprits) == 1 and not path.startswith(WAITING_FOR_RANKS)
        found[path] = (culprits[0] if alone else None, joined)
    return found
