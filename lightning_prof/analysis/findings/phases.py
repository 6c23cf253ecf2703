"""Phases that take a large share of the run, and are not the model's own arithmetic."""

from collections import defaultdict
from collections.abc import Iterator

from lightning_prof._origins import library_of
from lightning_prof._phases import STAGE_PHASE, TRANSFER_HOOKS, is_within, leaf_of, parent_of, top_of
from lightning_prof._units import counted, duration
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account, Costs
from lightning_prof.analysis.account.hotspots import Hotspot, hotspot_of, place_of
from lightning_prof.analysis.findings.loaders import Loader, loader_advice
from lightning_prof.analysis.findings.wording import (
    Advice,
    blame,
    calls_of,
    each_call,
    library_behind,
    line_advice,
    one_epoch,
    sentences,
    specific_advice,
)
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in

_METRICS_ADVICE = "Log the costly metric less often, or in a binned form (torchmetrics' thresholds=)."
_SPARSE_ADVICE = (
    "If a batch uses few rows, give the embeddings sparse=True, and update them with SparseAdam, Adagrad or SGD, "
    "with no weight decay. A row then changes only in the steps that use it."
)


def phase_finding(account: Account, costs: Costs, kind: str, path: str, evidence: str, advice: Advice) -> Finding:
    """Claim the rows, and add the line to which those within the phase `path` go."""
    in_phase = costs.within(path)
    hotspot = hotspot_of(in_phase)
    evidence = sentences(evidence, blame(hotspot, in_phase.seconds) or library_behind(account.report, path))
    finding = Finding(kind, path, evidence=evidence, advice=advice.text, place=place_of(hotspot))
    finding.changes = list(advice.changes)
    return account.claim(costs, finding)


def input_bound(account: Account) -> Iterator[Finding]:
    report = account.report
    path = f"{STAGE_PHASE[report.stage]}/data"
    costs = account.unclaimed_in(path)
    if not account.matters(costs.seconds, account.steps):
        return
    each = duration(costs.seconds / account.steps)
    evidence = f"Waiting for batches took {account.in_words(costs.seconds)}, {each} a step."
    advice = loader_advice(report, Loader.of(report, path), costs.seconds, hotspot_of(costs))
    yield phase_finding(account, costs, "input_bound", path, evidence, advice)


def slow_hook(account: Account) -> Iterator[Finding]:
    report = account.report
    by_hook: dict[str | None, Costs] = defaultdict(Costs)
    for cost in account.unclaimed():
        by_hook[_hook_around(report, cost.phase)].append(cost)
    for path, costs in by_hook.items():
        if path is None or path not in report.phases or not account.matters(costs.seconds, calls_of(report, path)):
            continue
        evidence = f"{leaf_of(path)} took {account.in_words(costs.seconds)}: {each_call(report, path, 'call')}."
        advice = Advice(_hook_advice(report, path, hotspot_of(costs)))
        yield phase_finding(account, costs, "slow_hook", path, evidence, advice)


def _hook_around(report: Report, path: str) -> str | None:
    """The phase of the hook that `path` is, or lies in."""
    if top_of(path) == "hooks" and parent_of(path):
        return "/".join(path.split("/")[:2])
    for hook in TRANSFER_HOOKS:
        hook_path = f"{STAGE_PHASE[report.stage]}/transfer/{hook}"
        if is_within(path, hook_path):
            return hook_path
    return None


def _hook_advice(report: Report, path: str, hotspot: Hotspot | None) -> str:
    advice = specific_advice(hotspot)
    if advice:
        return advice
    looking = ""
    if hotspot is None:
        runs_in_each_step = "batch" in path or "before" in path or "after" in path
        looking = f", or look inside it with CallGraph({'' if runs_in_each_step else one_epoch(report)})"
    if leaf_of(path) in TRANSFER_HOOKS:
        return f"Move the work to the dataset or its collate_fn, where loader workers can do it ahead of time{looking}."
    advice = line_advice(hotspot) if hotspot else f"Run it less often{looking}."
    if "_epoch_" in path:
        advice += ' If it collects episodes, mark it with phase("rollout").'
    return advice


def logging_bound(account: Account) -> Iterator[Finding]:
    report, costs = account.report, account.unclaimed_in("logging")
    children = [path for path in report.phases if parent_of(path) == "logging"]
    path = max(children, key=lambda child: seconds_in(report.phases, child), default="logging")
    if not account.matters(costs.seconds, calls_of(report, path)):
        return
    part, every = leaf_of(path), report.settings.log_every_n_steps
    if part == "progress_bar":
        part = "the progress bar"
        text = "Give the bar a higher refresh_rate, or set enable_progress_bar=False."
        advice = Advice(text, (Change("enable_progress_bar", False),))
    elif part == "metrics":
        part = "computing the metrics of each epoch"
        advice = Advice(_METRICS_ADVICE)
    elif every and report.system.loop == "trainer":
        text = f"log_every_n_steps is {every}. Raise it, or log fewer keys."
        advice = Advice(text, (Change("log_every_n_steps", max(50, 4 * every)),))
    else:
        advice = Advice("Log less often, or log fewer keys.")
    evidence = f"Logging took {account.in_words(costs.seconds)}, most of it in {part}."
    yield phase_finding(account, costs, "logging_bound", "logging", evidence, advice)


def checkpoint_bound(account: Account) -> Iterator[Finding]:
    report, costs = account.report, account.unclaimed_in("checkpoint")
    if not account.matters(costs.seconds, calls_of(report, "checkpoint")):
        return
    evidence = (
        f"Checkpoints took {account.in_words(costs.seconds)}: {each_call(report, 'checkpoint', 'save')}, "
        f"in {counted(report.steps.count, 'step')}."
    )
    intervals = report.settings.checkpoint_intervals
    if intervals:
        evidence += f" The interval is {' and '.join(intervals)}."
    if report.system.loop == "plain" and intervals:
        advice = "Save less often (save_strategy, save_steps)."
    elif report.system.loop == "plain":
        advice = "Save less often, or in the background with torch.distributed.checkpoint.async_save."
    elif report.settings.async_checkpoints:
        advice = "Save less often (ModelCheckpoint's train_time_interval), or save less."
    else:
        advice = (
            "Save less often (ModelCheckpoint's train_time_interval), or in the background with "
            "plugins=[AsyncCheckpointIO()]."
        )
    yield phase_finding(account, costs, "checkpoint_bound", "checkpoint", evidence, Advice(advice))


def validation_bound(account: Account) -> Iterator[Finding]:
    report, costs = account.report, account.unclaimed_in("validation")
    if report.stage != "fit" or not account.matters(costs.seconds, calls_of(report, "validation/forward")):
        return
    evidence = f"Validation took {account.in_words(costs.seconds)}: {each_call(report, 'validation', 'run')}."
    if report.settings.validation_interval:
        evidence += f" The interval is {report.settings.validation_interval}."
    hotspot = hotspot_of(costs)
    loading_s, metrics_s = costs.within("validation/data").seconds, costs.within("validation/metrics").seconds
    if loading_s > costs.seconds / 2:
        evidence += f" {loading_s / costs.seconds:.0%} of it is waiting for batches."
        first = loader_advice(report, Loader.of(report, "validation/data"), loading_s, hotspot)
    elif metrics_s > costs.seconds / 2:
        evidence += f" {metrics_s / costs.seconds:.0%} of it is computing metrics."
        first = Advice(_METRICS_ADVICE)
    else:
        first = Advice(specific_advice(hotspot))
    advice = Advice(sentences(first.text, _validating_less(report)), first.changes)
    finding = phase_finding(account, costs, "validation_bound", "validation", evidence, advice)
    if hotspot is not None and hotspot.line.kind == "arithmetic" and library_of(hotspot.place.file):
        finding.evidence, finding.place = evidence, None  # a layer of a library's model is not a line to change
    yield finding


def _validating_less(report: Report) -> str:
    interval = report.settings.validation_interval
    if interval == "val_check_interval=1":
        return "An int counts batches, so that validates after every one. For once an epoch, write 1.0."
    if report.system.loop != "plain":
        return "Validate less often (val_check_interval, check_val_every_n_epoch) or on less (limit_val_batches)."
    if interval:
        return "Evaluate less often (eval_strategy, eval_steps), or on a smaller eval_dataset."
    return "Validate less often, or on fewer batches. Every loop with no backward pass counts as validation."


def optimizer_bound(account: Account) -> Iterator[Finding]:
    """A slow update of the weights is a finding only where a setting can make it faster."""
    report, settings = account.report, account.report.settings
    if not (settings.unfused_optimizer or settings.dense_embedding):
        return
    costs = account.unclaimed().in_phase("gradient/optimizer")
    passes_s = seconds_in(report.phases, "gradient/forward") + seconds_in(report.phases, "gradient/backward")
    if costs.seconds < thresholds.LEAST_UPDATE_SHARE * passes_s or not account.matters(costs.seconds, account.steps):
        return
    finding = Finding("optimizer_bound", "gradient/optimizer", place=place_of(hotspot_of(costs)))
    finding.evidence = (
        f"Updating the weights took {account.in_words(costs.seconds)}: {duration(costs.seconds / account.steps)} a "
        f"step, against {duration(passes_s / account.steps)} for forward and backward."
    )
    if settings.unfused_optimizer:
        finding.evidence += f" {settings.unfused_optimizer} is not fused, so it goes through each weight several times."
        finding.advice = f"Give {settings.unfused_optimizer} fused=True. The results then differ only by rounding."
        finding.changes = [Change("fused_optimizer", True)]
        if report.system.loop == "trainer" and (report.system.precision or "").endswith("-mixed"):
            finding.advice += " In mixed precision, Lightning does not allow that together with gradient_clip_val."
    if settings.dense_embedding:
        finding.evidence += (
            f" Most weights are in embeddings, above all the layer {settings.dense_embedding!r}. Every row is updated, "
            "even if no sample of the batch uses it."
        )
        finding.advice = sentences(finding.advice, _SPARSE_ADVICE)
    yield account.claim(costs, finding)
