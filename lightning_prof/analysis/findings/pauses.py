"""Steps that stop for a moment: stalls, garbage collection and recompilation."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from lightning_prof._units import counted, duration, step_name
from lightning_prof.analysis.findings.floors import cost, matters
from lightning_prof.analysis.findings.stalled import stalls_over_ranks
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Finding, SlowStep

_STEPS_NAMED = 5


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
    if report.system.loop == "plain" and path in ("gradient/forward", "other") and period:
        return (
            "If these steps collect episodes, evaluate or save, file that work apart: mark it with phase(), or give "
            "`lightning-prof run` an option such as --mark package.Class.method=rollout. If not, run it less often."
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
