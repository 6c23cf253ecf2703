"""Phases that take a large share of the run, and are not the model's own arithmetic."""

from collections.abc import Iterator

from lightning_prof._origins import library_of
from lightning_prof._phases import OWN_WORK, STAGE_PHASE, TRANSFER_HOOKS, is_within, leaf_of, parent_of
from lightning_prof._units import counted, duration
from lightning_prof.analysis.findings.culprits import (
    Advice,
    Culprit,
    blame,
    culprit_of,
    library_behind,
    line_advice,
    lines_in,
    specific_advice,
)
from lightning_prof.analysis.findings.floors import cost, matters
from lightning_prof.analysis.findings.loaders import Loader, loader_advice
from lightning_prof.analysis.findings.stalled import stalls_by_phase
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.lines import Line, Samples
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in
from lightning_prof.report.times import Phase

_METRICS_ADVICE = "Log the costly metric less often, or in a binned form (torchmetrics' thresholds=)."


def _recurring(report: Report, path: str, collecting_s: float = 0.0) -> float:
    """A phase's time without its imports, and without its longest garbage collection or `collecting_s`, if more."""
    samples = report.samples or Samples()
    importing_s, longest_s = (
        sum(seconds for where, seconds in by_phase.items() if is_within(where, path))
        for by_phase in (samples.imports, samples.longest_collection)
    )
    return seconds_in(report.phases, path) - importing_s - max(longest_s, collecting_s)


def _regular(report: Report, path: str) -> float:
    """A phase's time without the stalls and the garbage collection in it that are findings of their own."""
    stalled = [entry.seconds for where, entry in stalls_by_phase(report).items() if is_within(where, path)]
    collecting = _garbage_apart(report, path) if matters(report, report.gc_s or 0.0) else []
    recurring_s = _recurring(report, path, sum(line.seconds for line in collecting))
    return recurring_s - sum(seconds for seconds in stalled if matters(report, seconds))


def _garbage_apart(report: Report, path: str) -> list[Line]:
    """The collections that the phase's slowest line sets off are part of its cost."""
    culprit = phase_culprit(report, path)
    own = culprit.lines if culprit else []
    return [line for line in lines_in(report.lines, path) if line.kind == "garbage" and line not in own]


def phase_culprit(report: Report, path: str) -> Culprit | None:
    return culprit_of(lines_in(report.lines, path), seconds_in(report.phases, path))


def phase_finding(report: Report, kind: str, path: str, seconds: float, evidence: str, advice: Advice) -> Finding:
    """Adds the line to which the time of the phase `path` goes."""
    culprit = phase_culprit(report, path)
    evidence += blame(culprit, seconds_in(report.phases, path)) or library_behind(report, path)
    return Finding(kind, path, None, seconds, evidence, advice.text, culprit and culprit.place, list(advice.changes))


def _calls(report: Report, path: str) -> int:
    return max(report.phases.get(path, Phase()).calls, 1)


def each_call(report: Report, path: str, noun: str) -> str:
    """Over the whole run, as in the table: calls are not counted apart for warm-up and captures."""
    calls = _calls(report, path)
    return f"{counted(calls, noun)} of {duration(report.phases[path].seconds / calls)}"


def one_epoch(report: Report) -> str:
    """A window on the run's second epoch, if it has one."""
    blocks = report.iterations.blocks
    first = blocks[0].last - blocks[0].count + 1 if blocks else 0
    return f"epoch={first + (report.iterations.count > 1)}"


def input_bound(report: Report) -> Iterator[Finding]:
    path = f"{STAGE_PHASE[report.stage]}/data"
    seconds, steps = _regular(report, path), max(report.steps.timed, 1)
    if matters(report, seconds, steps):
        evidence = f"Waiting for batches took {cost(report, seconds)}, {duration(seconds / steps)} a step."
        advice = loader_advice(report, Loader.of(report, path), seconds, phase_culprit(report, path))
        yield phase_finding(report, "input_bound", path, seconds, evidence, advice)


def slow_hook(report: Report) -> Iterator[Finding]:
    transfer_hooks = [f"{STAGE_PHASE[report.stage]}/transfer/{hook}" for hook in TRANSFER_HOOKS]
    for path in report.phases:
        if (parent_of(path) != "hooks" or path == OWN_WORK) and path not in transfer_hooks:
            continue
        seconds = _regular(report, path)
        if matters(report, seconds, _calls(report, path)):
            evidence = f"{leaf_of(path)} took {cost(report, seconds)}: {each_call(report, path, 'call')}."
            yield phase_finding(report, "slow_hook", path, seconds, evidence, Advice(_hook_advice(report, path)))


def _hook_advice(report: Report, path: str) -> str:
    culprit = phase_culprit(report, path)
    if advice := specific_advice(culprit):
        return advice
    window = "" if "batch" in path or "before" in path or "after" in path else one_epoch(report)
    looking = "" if culprit else f", or look inside it with CallGraph({window})"
    if leaf_of(path) in TRANSFER_HOOKS:
        return f"Move the work to the dataset or its collate_fn, where loader workers can do it ahead of time{looking}."
    advice = line_advice(culprit) if culprit else f"Run it less often{looking}."
    return advice + (' If it collects episodes, mark it with phase("rollout").' if "_epoch_" in path else "")


def logging_bound(report: Report) -> Iterator[Finding]:
    children = [path for path in report.phases if parent_of(path) == "logging"]
    path = max(children, key=lambda child: seconds_in(report.phases, child), default="logging")
    seconds = _recurring(report, "logging")
    if not matters(report, seconds, _calls(report, path)):
        return
    every = report.settings.log_every_n_steps
    if leaf_of(path) == "progress_bar":
        text = "Give the bar a higher refresh_rate, or set enable_progress_bar=False."
        part, advice = "the progress bar", Advice(text, (Change("enable_progress_bar", False),))
    elif leaf_of(path) == "metrics":
        part, advice = "computing the metrics of each epoch", Advice(_METRICS_ADVICE)
    elif every and report.system.loop == "trainer":
        text = f"log_every_n_steps is {every}. Raise it, or log fewer keys."
        part, advice = leaf_of(path), Advice(text, (Change("log_every_n_steps", max(50, 4 * every)),))
    else:
        part, advice = leaf_of(path), Advice("Log less often, or log fewer keys.")
    evidence = f"Logging took {cost(report, seconds)}, most of it in {part}."
    yield phase_finding(report, "logging_bound", "logging", seconds, evidence, advice)


def checkpoint_bound(report: Report) -> Iterator[Finding]:
    seconds, saves = _recurring(report, "checkpoint"), _calls(report, "checkpoint")
    if not matters(report, seconds, saves):
        return
    evidence = (
        f"Checkpoints took {cost(report, seconds)}: {each_call(report, 'checkpoint', 'save')}, "
        f"in {counted(report.steps.count, 'step')}."
    )
    if intervals := report.settings.checkpoint_intervals:
        evidence += f" The interval is {' and '.join(intervals)}."
    if report.system.loop == "plain" and intervals:
        advice = "Save less often (save_strategy, save_steps)."
    elif report.system.loop == "plain":
        advice = "Save less often, or in the background with torch.distributed.checkpoint.async_save."
    else:
        otherwise = (
            "save less" if report.settings.async_checkpoints else "in the background with plugins=[AsyncCheckpointIO()]"
        )
        advice = f"Save less often (ModelCheckpoint's train_time_interval), or {otherwise}."
    yield phase_finding(report, "checkpoint_bound", "checkpoint", seconds, evidence, Advice(advice))


def validation_bound(report: Report) -> Iterator[Finding]:
    seconds = _recurring(report, "validation")
    if report.stage != "fit" or not matters(report, seconds, _calls(report, "validation/forward")):
        return
    evidence = f"Validation took {cost(report, seconds)}: {each_call(report, 'validation', 'run')}."
    if interval := report.settings.validation_interval:
        evidence += f" The interval is {interval}."
    culprit = phase_culprit(report, "validation")
    first = Advice(specific_advice(culprit) or "")
    if (loading_s := seconds_in(report.phases, "validation/data")) > seconds / 2:
        evidence += f" {loading_s / seconds:.0%} of it is waiting for batches."
        first = loader_advice(report, Loader.of(report, "validation/data"), loading_s, culprit)
    elif (share := seconds_in(report.phases, "validation/metrics") / seconds) > 0.5:
        evidence += f" {share:.0%} of it is computing metrics."
        first = Advice(_METRICS_ADVICE)
    advice = Advice(f"{first.text} {_validating_less(report)}".lstrip(), first.changes)
    if culprit and culprit.line.kind == "arithmetic" and library_of(culprit.place.file):
        # A layer of a library's model is not a line to change.
        yield Finding("validation_bound", "validation", None, seconds, evidence, advice.text, None, [*advice.changes])
    else:
        yield phase_finding(report, "validation_bound", "validation", seconds, evidence, advice)


def _validating_less(report: Report) -> str:
    interval = report.settings.validation_interval
    if interval == "val_check_interval=1":
        return "An int counts batches, so that validates after every one. For once an epoch, write 1.0."
    if report.system.loop != "plain":
        return "Validate less often (val_check_interval, check_val_every_n_epoch) or on less (limit_val_batches)."
    if interval:
        return "Evaluate less often (eval_strategy, eval_steps), or on a smaller eval_dataset."
    return "Validate less often, or on fewer batches. Every loop with no backward pass counts as validation."
