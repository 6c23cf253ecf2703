"""Steps that stop for a moment: stalls, garbage collection and recompilation."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from lightning_prof._phases import WAITING_FOR_RANKS, top_of
from lightning_prof._units import counted, duration, step_name
from lightning_prof.analysis.findings.floors import MOST_STALLED_STEPS, cost, matters
from lightning_prof.analysis.report import Report
from lightning_prof.analysis.sections import Finding, SlowStep

_STEPS_NAMED = 5


class Stalled(NamedTuple):
    steps: list[SlowStep]
    number: int  # the report lists only the slowest of them
    seconds: float


def stalls_by_phase(report: Report) -> dict[str, Stalled]:
    """The stalls that no other rule explains better."""
    stalls, usual = report.stalls, report.steps.p50_s or 0.0
    listed = sum(step.time_s - usual for step in stalls.steps)
    by_phase: dict[str, list[SlowStep]] = defaultdict(list)
    for step in stalls.steps if listed > 0 else ():
        if step.gc_s < (step.time_s - usual) / 2:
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


def period_of(numbers: list[int]) -> int | None:
    """The longest period that at least four fifths of the steps keep to."""
    gaps = [later - earlier for earlier, later in pairwise(sorted(set(numbers)))]
    if len(gaps) < 2:
        return None
    common = [gap for gap, times in Counter(gaps).most_common(3) if times > 1]
    for period in sorted({*common, math.gcd(*common)}, reverse=True):
        if period > 1 and Counter(number % period for number in numbers).most_common(1)[0][1] >= 0.8 * len(numbers):
            return period
    return None


def stalls_over_ranks(report: Report) -> dict[str, tuple[int | None, Stalled]]:
    """By phase, the worst rank's stalls, and that rank unless others stall there too. Waiting for it is no stall."""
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
        worst = max(there, key=lambda rank: there[rank].seconds)
        steps, number, seconds = there[worst]
        if path.startswith(WAITING_FOR_RANKS):
            own = [step for step in steps if step.step not in waited_at]
            found[path] = (None, Stalled(own, round(number * len(own) / len(steps)), seconds * len(own) / len(steps)))
        else:
            alone = len(by_rank) > 1 and sum(entry.seconds > seconds / 2 for entry in there.values()) == 1
            found[path] = (worst if alone else None, there[worst])
    return found


def stall(report: Report) -> Iterator[Finding]:
    for path, (rank, (steps, number, seconds)) in stalls_over_ranks(report).items():
        if not matters(report, seconds):
            continue
        period = period_of([step.step for step in steps])
        named = ", ".join(step_name(step.step, step.logger_step) for step in steps[:_STEPS_NAMED])
        evidence = (
            f"{counted(number, 'step')} stalled in {path} for {duration(seconds / max(number, 1))} each, where a usual "
            f"step takes {duration(report.steps.p50_s)}: {cost(report, seconds)}. "
            f"{'Steps' if number > 1 else 'Step'} {named}{' and more' if number > _STEPS_NAMED else ''}"
            f"{f', every {period} steps' if period else ''}."
        )
        places = Counter((step.place.file, step.place.line, step.place.function) for step in steps if step.place)
        if places:
            evidence += " The time went at {}:{} in {}.".format(*places.most_common(1)[0][0])
        yield Finding("stall", path, rank, seconds, evidence, _stall_advice(report, path, steps, period, bool(places)))


def _stall_advice(report: Report, path: str, steps: list[SlowStep], period: int | None, located: bool) -> str:
    settings, epochs = report.settings, max(report.iterations.count, 1)
    each_epoch = path == "gradient/data/start" or (path == "gradient/data" and abs(len(steps) - epochs) <= 1 < epochs)
    if each_epoch and settings.num_workers and not settings.persistent_workers:
        return f"The loader starts its {settings.num_workers} workers anew each epoch. Set persistent_workers=True."
    if each_epoch and not settings.num_workers:
        return (
            'The dataset does this once an epoch. Cache it; or, if it collects episodes, mark it with phase("rollout").'
        )
    if path == "gradient/data" and settings.num_workers and not located:
        return (
            "A loader worker was late. Look for slow samples or reads in the dataset (with num_workers=0, this finding "
            "names the line), or hide them with a higher prefetch_factor."
        )
    if located:
        return "Make that line cheaper, run it less often, or move it off the training thread."
    clue = f"Look for work that is done every {period} steps, or trace one" if period else "Trace one"
    return f"{clue} with TraceCapture(start_step={steps[0].step}, num_steps=1, with_stack=True)."


def gc_pause(report: Report) -> Iterator[Finding]:
    if report.gc_s and matters(report, report.gc_s):
        yield Finding(
            "gc_pause",
            None,
            None,
            report.gc_s,
            f"Python's garbage collector ran for {cost(report, report.gc_s)} inside steps.",
            "Call gc.freeze() once the data and model are built, keep large datasets in arrays and not in Python "
            "objects, and remove any gc.collect() from the loop.",
        )


def recompile(report: Report) -> Iterator[Finding]:
    seconds = sum(entry.seconds for entry in report.recompiles)
    if matters(report, seconds):
        worst = max(report.recompiles, key=lambda entry: entry.seconds)
        times = counted(sum(entry.count for entry in report.recompiles), "time")
        yield Finding(
            "recompile",
            "gradient/forward" if report.stage == "fit" else None,
            None,
            seconds,
            f"torch.compile recompiled {times} after warm-up, for {cost(report, seconds)}; most of it in "
            f"{worst.function}" + (f", because: {worst.reason}" if worst.reason else "."),
            "Keep shapes and Python values fixed (pad to a few sizes, drop_last=True, pass changing numbers as "
            "tensors), or compile with dynamic=True. TORCH_LOGS=recompiles shows each cause.",
        )
