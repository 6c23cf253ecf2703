"""Steps that stop for a moment: stalls, garbage collection and recompilation."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from lightning_prof._units import counted, duration, line_name, step_name
from lightning_prof.analysis.findings.contention import cpu_contention
from lightning_prof.analysis.findings.culprits import (
    Advice,
    Culprit,
    culprit_of,
    culprits,
    line_advice,
    lines_in,
    lines_of_rank,
    name_of,
    specific_advice,
    steady_lines,
    what_it_does,
)
from lightning_prof.analysis.findings.floors import cost, matters
from lightning_prof.analysis.findings.loaders import Loader, keeping_workers
from lightning_prof.analysis.findings.stalled import stalls_over_ranks
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Place
from lightning_prof.report.schema import Report
from lightning_prof.report.times import SlowStep

_STEPS_NAMED = 5
_ONE_COLLECTION_S = 1.0
_ARITHMETIC = ("gradient/forward", "gradient/backward", "gradient/optimizer")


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


def stall(report: Report) -> Iterator[Finding]:
    is_contended = any(cpu_contention(report))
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
        places = Counter(step.place for step in steps if step.place)
        place = max(places, key=places.__getitem__, default=None)
        lines = (line for line in lines_in(lines_of_rank(report, rank), path) if line.place == place)
        culprit = next(iter(culprits(lines)), None)
        if is_contended and (culprit is None or culprit.line.kind == "arithmetic") and path.startswith(_ARITHMETIC):
            continue  # the lack of a CPU is the cause
        if place is not None:
            evidence += f" The time went at {line_name(place.file, place.line)}."
            evidence += what_it_does(culprit) if culprit else ""
        advice = _stall_advice(report, path, steps, period, place, culprit)
        yield Finding("stall", path, rank, seconds, evidence, advice.text, place, list(advice.changes))


def _stall_advice(
    report: Report, path: str, steps: list[SlowStep], period: int | None, place: Place | None, culprit: Culprit | None
) -> Advice:
    loader, epochs = Loader.of(report, "gradient/data"), max(report.iterations.count, 1)
    each_epoch = path == "gradient/data/start" or (path == "gradient/data" and abs(len(steps) - epochs) <= 1 < epochs)
    if each_epoch and loader.workers and not loader.persistent:
        return keeping_workers(loader)
    if each_epoch and not loader.workers:
        return Advice(
            'The dataset does this once an epoch. Cache it; or, if it collects episodes, mark it with phase("rollout").'
        )
    if path == "gradient/data" and loader.workers:
        looking = "Make that line cheaper" if place else "Look for slow samples or reads in the dataset"
        return Advice(f"A loader worker was late. {looking}, or hide the delays with a higher prefetch_factor.")
    if advice := specific_advice(culprit):
        return Advice(advice)
    if report.system.loop == "plain" and path in ("gradient/forward", "other") and period:
        return Advice(
            "If these steps collect episodes, evaluate or save, file that work apart: mark it with phase(), or give "
            "`lightning-prof run` an option such as --mark package.Class.method=rollout. If not, run it less often."
        )
    if place is not None:
        return Advice("Make that line cheaper, run it less often, or move it off the training thread.")
    clue = f"Look for work that is done every {period} steps, or trace one" if period else "Trace one"
    return Advice(f"{clue} with TraceCapture(start_step={steps[0].step}, num_steps=1, with_stack=True).")


def gc_pause(report: Report) -> Iterator[Finding]:
    # Most processes make one full collection soon after their imports, and it does not come back.
    once_s = min(max((step.gc_s for step in report.steps.slowest), default=0.0), _ONE_COLLECTION_S)
    if not report.gc_s or not matters(report, report.gc_s - once_s):
        return
    evidence = f"Python's garbage collector ran for {cost(report, report.gc_s)} inside steps."
    advice = (
        "Call gc.freeze() once the data and model are built, and keep large datasets in arrays and not in Python "
        "objects."
    )
    culprit = culprit_of((line for line in steady_lines(report) if line.kind == "garbage"), report.gc_s)
    if culprit is None:
        yield Finding("gc_pause", None, None, report.gc_s, evidence, f"{advice} Remove any gc.collect() from the loop.")
        return
    is_asked_for = culprit.line.call == "gc.collect"
    evidence += f" {name_of(culprit)} {'calls gc.collect()' if is_asked_for else 'makes the objects that set it off'}."
    advice = line_advice(culprit) if is_asked_for else advice
    yield Finding("gc_pause", culprit.line.phase, None, report.gc_s, evidence, advice, culprit.place)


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
            _definition_of(worst.function),
        )


def _definition_of(function: str) -> Place | None:
    """From a recompilation's `name (file:line)`."""
    found = re.fullmatch(r"(.*?) \((.*):(\d+)\)", function)
    return Place(found[2], int(found[3]), found[1]) if found else None
