"""Phases that take a large share of the run, and are not the model's own arithmetic."""

import re
from collections import defaultdict
from collections.abc import Iterator

from lightning_prof._phases import OWN_WORK, STAGE_PHASE, TRANSFER_HOOKS, leaf_of, parent_of, top_of
from lightning_prof._units import counted, duration
from lightning_prof.analysis.findings.floors import cost, matters
from lightning_prof.analysis.findings.stalled import stalls_by_phase
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Finding, Phase
from lightning_prof.report.shares import own_seconds, seconds_in

# The first pattern that a rollout phase's path matches says which part it is.
_ROLLOUT_PARTS = {
    "oracle": (r"oracle|expert|teacher", "Cache the oracle's answers, or run it in worker processes."),
    "reset": (r"reset|make", "Reuse environments in place of making them, and reset them in worker processes."),
    "policy": (
        r"(forward|policy|act|actor|action|infer\w*|model|to_tensor)$",
        "Serve more environments with each policy call, by stepping them in lockstep, or call the policy less often.",
    ),
    "env": (r"env|step|sim", "Run the environments in worker processes, as gymnasium's AsyncVectorEnv does."),
}
_METRICS_ADVICE = "Log the costly metric less often, or in a binned form (torchmetrics' thresholds=)."


def _regular(report: Report, path: str) -> float:
    """A phase's time without the stalls in it that are findings of their own."""
    stalled = stalls_by_phase(report).items()
    inside = (entry.seconds for where, entry in stalled if f"{where}/".startswith(f"{path}/"))
    return seconds_in(report.phases, path) - sum(seconds for seconds in inside if matters(report, seconds))


def _calls(report: Report, path: str) -> int:
    return max(report.phases.get(path, Phase()).calls, 1)


def _each(report: Report, path: str, noun: str) -> str:
    """Over the whole run, as in the table: calls are not counted apart for warm-up and captures."""
    calls = _calls(report, path)
    return f"{counted(calls, noun)} of {duration(report.phases[path].seconds / calls)}"


def _one_epoch(report: Report) -> str:
    """A window on the run's second epoch, if it has one."""
    blocks = report.iterations.blocks
    first = blocks[0].last - blocks[0].count + 1 if blocks else 0
    return f"epoch={first + (report.iterations.count > 1)}"


def input_bound(report: Report) -> Iterator[Finding]:
    path = f"{STAGE_PHASE[report.stage]}/data"
    seconds, steps = _regular(report, path), max(report.steps.timed, 1)
    if matters(report, seconds, steps):
        evidence = f"Waiting for batches took {cost(report, seconds)}, {duration(seconds / steps)} a step."
        advice = _loader_advice(report, path, report.settings.num_workers, report.settings.persistent_workers)
        yield Finding("input_bound", path, None, seconds, evidence, advice)


def _loader_advice(report: Report, path: str, workers: int | None, persistent: bool | None) -> str:
    system, seconds = report.system, _regular(report, path)
    cpus = max((system.cpu_count or 2) // max(system.world_size, 1), 1)
    cheaper = "Make each sample cheaper: decode and tokenize ahead of time, cache, or fetch whole batches at once."
    if workers is None:
        return cheaper
    if workers and not persistent and seconds_in(report.phases, f"{path}/start") > seconds / 3:
        return f"Starting num_workers={workers} anew each epoch is much of it. Set persistent_workers=True."
    if workers >= cpus:
        waiting = f"If they wait for a disk or the network, try num_workers={2 * workers} all the same."
        return f"The loader has num_workers={workers}, for {counted(cpus, 'CPU')}. {cheaper} {waiting}"
    more = min(cpus, max(4, 2 * workers))
    keeping = "" if persistent else ", with persistent_workers=True"
    pinning = " and pin_memory=True" if system.gpu_name and report.settings.pin_memory is False else ""
    return f"The loader has num_workers={workers}. Try num_workers={more}{pinning}{keeping}."


def rollout_bound(report: Report) -> Iterator[Finding]:
    seconds = seconds_in(report.phases, "rollout")
    if not matters(report, seconds):
        return
    parts: dict[str, dict[str, float]] = defaultdict(dict)
    for path, own in own_seconds(report.phases).items():
        if top_of(path) == "rollout":
            matching = (part for part, (pattern, _) in _ROLLOUT_PARTS.items() if re.search(pattern, path.lower()))
            parts[next(matching, path)][path] = own
    part = max(parts, key=lambda part: sum(parts[part].values()))
    path, share = max(parts[part], key=parts[part].__getitem__), sum(parts[part].values()) / seconds
    evidence = f"Rollouts took {cost(report, seconds)}."
    if path != "rollout":
        evidence += (
            f" {share:.0%} of that is {f'the {part}, above all ' if part in _ROLLOUT_PARTS else ''}{path}: "
            f"{_each(report, path, 'call')}."
        )
    marking = 'Mark its parts, as phase("policy"), phase("env_step"), phase("reset") and phase("oracle"), to see which.'
    unknown = marking if path == "rollout" else f"Look inside it with CallGraph({_one_epoch(report)})."
    yield Finding("rollout_bound", path, None, seconds, evidence, _ROLLOUT_PARTS.get(part, ("", unknown))[1])


def slow_hook(report: Report) -> Iterator[Finding]:
    transfer_hooks = [f"{STAGE_PHASE[report.stage]}/transfer/{hook}" for hook in TRANSFER_HOOKS]
    for path in report.phases:
        if (parent_of(path) != "hooks" or path == OWN_WORK) and path not in transfer_hooks:
            continue
        seconds = _regular(report, path)
        if matters(report, seconds, _calls(report, path)):
            evidence = f"{leaf_of(path)} took {cost(report, seconds)}: {_each(report, path, 'call')}."
            window = "" if "batch" in path or "before" in path or "after" in path else _one_epoch(report)
            advice = (
                "Move the work to the dataset or its collate_fn, where loader workers do it ahead of time, or look "
                "inside it with CallGraph()."
                if path in transfer_hooks
                else f"Run it less often, or look inside it with CallGraph({window})."
                + (' If it collects episodes, mark it with phase("rollout").' if ".on_train" in path else "")
            )
            yield Finding("slow_hook", path, None, seconds, evidence, advice)


def logging_bound(report: Report) -> Iterator[Finding]:
    children = [path for path in report.phases if parent_of(path) == "logging"]
    path = max(children, key=lambda child: seconds_in(report.phases, child), default="logging")
    seconds = seconds_in(report.phases, "logging")
    if not matters(report, seconds, _calls(report, path)):
        return
    every = report.settings.log_every_n_steps
    if leaf_of(path) == "progress_bar":
        culprit, advice = "the progress bar", "Give the bar a higher refresh_rate, or set enable_progress_bar=False."
    elif leaf_of(path) == "metrics":
        culprit, advice = "computing the metrics of each epoch", _METRICS_ADVICE
    else:
        culprit = leaf_of(path)
        advice = f"log_every_n_steps is {every}. Raise it, or log fewer keys." if every else "Log less often."
    evidence = f"Logging took {cost(report, seconds)}, most of it in {culprit}."
    yield Finding("logging_bound", "logging", None, seconds, evidence, advice)


def checkpoint_bound(report: Report) -> Iterator[Finding]:
    seconds, saves = seconds_in(report.phases, "checkpoint"), _calls(report, "checkpoint")
    if matters(report, seconds, saves):
        yield Finding(
            "checkpoint_bound",
            "checkpoint",
            None,
            seconds,
            f"Checkpoints took {cost(report, seconds)}: {_each(report, 'checkpoint', 'save')}, "
            f"in {counted(report.steps.count, 'step')}.",
            "Save less often, or in the background with torch.distributed.checkpoint.async_save."
            if report.system.loop == "plain"
            else "Save less often (ModelCheckpoint's train_time_interval), or in the background with "
            "plugins=[AsyncCheckpointIO()].",
        )


def validation_bound(report: Report) -> Iterator[Finding]:
    seconds, settings = seconds_in(report.phases, "validation"), report.settings
    if report.stage != "fit" or not matters(report, seconds, _calls(report, "validation/forward")):
        return
    evidence = f"Validation took {cost(report, seconds)}: {_each(report, 'validation', 'run')}."
    advice = "Validate less often (val_check_interval, check_val_every_n_epoch) or on less (limit_val_batches)."
    if report.system.loop == "plain":
        advice = "Validate less often, or on fewer batches. Every loop with no backward pass counts as validation."
    if (share := seconds_in(report.phases, "validation/data") / seconds) > 0.5:
        evidence += f" {share:.0%} of that is waiting for batches."
        loading = _loader_advice(report, "validation/data", settings.val_num_workers, settings.val_persistent_workers)
        advice = f"{loading} {advice}"
    elif (share := seconds_in(report.phases, "validation/metrics") / seconds) > 0.5:
        evidence += f" {share:.0%} of that is computing metrics."
        advice = f"{_METRICS_ADVICE} {advice}"
    yield Finding("validation_bound", "validation", None, seconds, evidence, advice)
