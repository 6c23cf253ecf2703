"""Lines that take a large share of the step, lines that grow slower, and slow lines before training."""

import re
from collections.abc import Iterator

from lightning_prof._phases import STAGE_PHASE, STARTUP, TRANSFER_HOOKS, is_in_a_pass, is_within, leaf_of
from lightning_prof._units import duration
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account, Costs
from lightning_prof.analysis.account.doubt import doubt_of_a_line
from lightning_prof.analysis.account.hotspots import Hotspot, hotspot_of, hotspots, place_of
from lightning_prof.analysis.account.slowdown import find_slowdown
from lightning_prof.analysis.findings.remedies import is_a_loop_over_elements, is_a_slow_call, line_advice
from lightning_prof.analysis.findings.wording import blame, name_of, sentences, what_it_does
from lightning_prof.report.clues import Clues
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.lines import Samples
from lightning_prof.report.schema import Report

_WRITES_A_FILE = re.compile(r"\.(write\w*|dumps?|save\w*|to_(csv|json|parquet|pickle))$")
_KEEP_THE_RESULT = "Save its result to a file, and skip the work when that file exists."
# Each has its name in a sentence, and its advice.
_PARTS_OF_STARTUP = {
    "prepare_data": ("prepare_data", _KEEP_THE_RESULT),
    "setup": ("setup", "Do the work once in prepare_data and save it, or do it for each sample as that is read."),
    "loaders": ("Making the loaders", _KEEP_THE_RESULT),
    "hparams": ("Saving hparams", "Keep large objects out of save_hyperparameters, with ignore=[...]."),
    "sanity_check": ("The sanity check", "Set num_sanity_val_steps=0, once validation is known to work."),
}
_REST_OF_STARTUP = ("Start-up", "If that line prepares data, save the result and load it in later runs.")


def in_the_step(account: Account) -> Costs:
    """The step's own rows. Loading, hooks, rollouts and the other phases have findings of their own."""
    if account.is_trace:
        return account.unclaimed()
    step = STAGE_PHASE[account.report.stage]
    apart = [f"{step}/data", *(f"{step}/transfer/{hook}" for hook in TRANSFER_HOOKS)]
    costs = Costs([*account.unclaimed().within(step), *account.unclaimed().within("other")])
    return costs.where(lambda cost: not any(is_within(cost.phase, path) for path in apart))


def hot_line(account: Account) -> Iterator[Finding]:
    """The step's costliest lines that are not the model's own arithmetic."""
    if account.is_trace:
        return  # a trace knows functions and not lines, so `gpu_idle` speaks of phases there
    on_the_host = in_the_step(account).where(lambda cost: cost.cause != "device")
    in_python = hotspots(on_the_host.where(lambda cost: cost.kind == "python"))[: thresholds.MOST_HOT_LINES]
    on_tensors = hotspots(on_the_host.where(lambda cost: cost.kind == "arithmetic"))[: thresholds.MOST_HOT_LINES]
    slow_calls = [hotspot for hotspot in on_tensors if is_a_slow_call(account.report, hotspot)]
    for hotspot in (*in_python, *slow_calls):
        if _line_matters(account, hotspot):
            yield account.claim(hotspot.costs, _hot_line_finding(account, hotspot))


def _line_matters(account: Account, hotspot: Hotspot) -> bool:
    """What the line costs in other phases counts too, where the step has at least half of it."""
    everywhere = account.unclaimed().at(hotspot.place).caused_by("work").where(lambda cost: cost.kind == "python")
    seconds = max(hotspot.seconds, min(everywhere.seconds, 2 * hotspot.seconds))
    doubt = doubt_of_a_line(account.report, hotspot.line.phase, seconds)
    if account.matters(seconds, account.steps, doubt):
        return True
    if seconds < max(thresholds.LEAST_SECONDS, thresholds.BRIEF_LINE_SECONDS * account.steps):
        return False
    if is_a_loop_over_elements(account.report, hotspot):  # it is the user's own, and no overhead of a library
        return account.matters(seconds, doubt=doubt)
    return seconds >= thresholds.BRIEF_LINE_SHARE * account.total_s


def _hot_line_finding(account: Account, hotspot: Hotspot) -> Finding:
    cost, name = account.in_words(hotspot.seconds), name_of(hotspot)
    each = f"{duration(hotspot.seconds / account.steps)} per step"
    finding = Finding("hot_line", hotspot.line.phase, advice=line_advice(account.report, hotspot), place=hotspot.place)
    if account.has_idle_time:
        finding.kind = "gpu_idle"
        finding.evidence = f"The GPU has nothing to do for an estimated {cost}, while the host is at {name}: {each}."
    else:
        finding.evidence = f"{cost} went to {name}: {each}."
    finding.evidence = sentences(finding.evidence, what_it_does(hotspot))
    if not account.has_idle_time and account.report.system.device not in ("cpu", None):
        finding.evidence += " The device may have had work queued meanwhile, which would make the gain smaller."
    return finding


def slowdown(account: Account) -> Iterator[Finding]:
    costs = account.unclaimed().where(lambda cost: cost.pattern == "growing")
    if not account.matters(costs.seconds):
        return
    found = find_slowdown(account.report)
    assert found is not None
    evidence = (
        f"Steps grow slower, from {duration(found.early_step_s)} to {duration(found.late_step_s)}, above all in "
        f"{found.phase}. That has cost {account.in_words(costs.seconds)} so far."
    )
    if found.hotspot is not None:
        evidence = sentences(evidence, f"The line that grew is {name_of(found.hotspot)}.", what_it_does(found.hotspot))
    advice = _slowdown_advice(found.phase, found.hotspot)
    clues = Clues.of(account.report)
    if clues.most_hooks >= thresholds.MANY_HOOKS and is_in_a_pass(found.phase, account.report.stage):
        evidence += f" The layer {clues.hooked_layer!r} has {clues.most_hooks:,} hooks, and calls them all."
        advice = "Register the hook once, before training, or call remove() on its handle after each use."
    finding = Finding("slowdown", found.phase, evidence=evidence, advice=advice, place=place_of(found.hotspot))
    yield account.claim(costs, finding)


def _slowdown_advice(path: str, hotspot: Hotspot | None) -> str:
    if path == "gradient/backward":
        return (
            "Backward may reach into earlier steps. Call .detach() on whatever one step hands to the next, such as a "
            "hidden state or a running loss. Gradients then stop there."
        )
    if hotspot is not None and hotspot.line.kind == "garbage":
        return "The garbage collector has ever more objects to go through. Keep fewer from each step."
    if hotspot is not None and (hotspot.line.call or "").startswith("torchmetrics."):
        return "The metric goes through all that it has been given. Call compute() once an epoch, and then reset()."
    if hotspot is not None and _WRITES_A_FILE.search(hotspot.line.call or ""):
        return "That line writes all the earlier entries again each time. Append only the new one to the file."
    subject = "That line" if hotspot else "Something in it"
    return f"{subject} probably goes through a list or file that grows. Keep a running total, or only the latest items."


def slow_startup(account: Account) -> Iterator[Finding]:
    """Start-up lies before the account's time, so these findings have no rows."""
    report = account.report
    if report.samples is None or not report.steps.count:
        return
    for path, seconds in report.samples.startup.items():
        lines = [line for line in report.lines if line.phase == path and line.kind != "import"]
        hotspot = hotspot_of(Costs.of_lines(lines), seconds)
        lost_s = _lost_in_startup(report, report.samples, path, hotspot)
        if lost_s is not None:
            finding = _startup_finding(report, path, seconds, hotspot)
            finding.seconds_lost = lost_s
            yield finding


def _lost_in_startup(report: Report, samples: Samples, path: str, hotspot: Hotspot | None) -> float | None:
    """None where it is too little for a finding."""
    if leaf_of(path) in _PARTS_OF_STARTUP:
        lost_s = samples.startup[path]
        least_s, least_share = thresholds.LEAST_STARTUP_SECONDS, thresholds.LEAST_STARTUP_SHARE
    else:
        lost_s = 0.0 if hotspot is None else hotspot.seconds
        least_s, least_share = thresholds.LEAST_OTHER_STARTUP_SECONDS, thresholds.LEAST_OTHER_STARTUP_SHARE
    startup_s = report.startup_s or 0.0
    lost_s = min(lost_s, startup_s) - samples.longest_collection.get(path, 0.0)
    if lost_s < max(least_s, least_share * (startup_s + report.wall_s)):
        return None
    return lost_s


def _startup_finding(report: Report, path: str, seconds: float, hotspot: Hotspot | None) -> Finding:
    name, advice = _PARTS_OF_STARTUP.get(leaf_of(path), _REST_OF_STARTUP)
    evidence = f"{name} took {duration(seconds)}, before {duration(report.wall_s)} of {report.stage}."
    largest = report.settings.largest_hparam
    if path == f"{STARTUP}/hparams" and largest is not None:
        evidence += f" The largest of them is {largest}."
        advice = (
            f"Leave it out with save_hyperparameters(ignore=[{largest!r}]), and give it to load_from_checkpoint "
            "yourself."
        )
        return Finding("slow_startup", path, evidence=evidence, advice=advice, place=report.settings.hparams_place)
    evidence = sentences(evidence, blame(hotspot, seconds))
    finding = Finding("slow_startup", path, evidence=evidence, advice=advice, place=place_of(hotspot))
    if path == f"{STARTUP}/sanity_check":
        finding.changes = [Change("num_sanity_val_steps", 0)]
    return finding
