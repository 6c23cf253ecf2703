"""Lines that take a large share of the run, and slow lines before it."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_prof._phases import STAGE_PHASE, STARTUP, TRANSFER_HOOKS, is_within, leaf_of
from lightning_prof._units import duration
from lightning_prof.analysis.findings.culprits import (
    Advice,
    Culprit,
    blame,
    culprit_of,
    culprits,
    line_advice,
    name_of,
    steady_lines,
    what_it_does,
)
from lightning_prof.analysis.findings.floors import LEAST_OTHER_STARTUP, LEAST_STARTUP, cost, line_matters
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.lines import Line, Samples
from lightning_prof.report.schema import Report

_MOST_HOT_LINES = 3
_KEEP_THE_RESULT = "Save its result to a file, and skip the work when that file exists."
_PARTS_OF_STARTUP = {
    "prepare_data": ("prepare_data", _KEEP_THE_RESULT),
    "setup": ("setup", "Do the work once in prepare_data and save it, or do it for each sample as that is read."),
    "loaders": ("Making the loaders", _KEEP_THE_RESULT),
    "hparams": ("Saving hparams", "Keep large objects out of save_hyperparameters, with ignore=[...]."),
    "sanity_check": ("The sanity check", "Set num_sanity_val_steps=0, once validation is known to work."),
}


def slow_python(report: Report) -> list[Culprit]:
    """The step's costliest lines that are not the model's own arithmetic."""
    lines = [_avoidable(report, line) for line in steady_lines(report) if is_in_the_step(report, line.phase)]
    in_python = [line for line in lines if line.kind == "python"]
    places = {line.place for line in in_python}
    collecting = [line for line in lines if line.kind == "garbage" and line.place in places]
    return culprits([*in_python, *collecting])[:_MOST_HOT_LINES]


def hot_line(report: Report) -> Iterator[Finding]:
    if report.gpu is not None and report.gpu.idle_s is not None:
        return  # `gpu_idle` names the lines that matter
    for culprit in slow_python(report):
        if not line_matters(report, culprit.seconds):
            return
        each = duration(culprit.seconds / max(report.steps.timed, 1))
        evidence = f"{cost(report, culprit.seconds)} went to {name_of(culprit)}: {each} a step.{what_it_does(culprit)}"
        if report.system.device not in ("cpu", None):
            evidence += " The device may have had work queued meanwhile, which would make the gain smaller."
        yield Finding(
            "hot_line", culprit.line.phase, None, culprit.seconds, evidence, line_advice(culprit), culprit.place
        )


def is_in_the_step(report: Report, phase: str) -> bool:
    """Loading, hooks, rollouts and the other phases have findings of their own, which name their lines."""
    step = STAGE_PHASE[report.stage]
    apart = (f"{step}/data", *(f"{step}/transfer/{hook}" for hook in TRANSFER_HOOKS))
    is_inside = is_within(phase, step) or is_within(phase, "other")
    return is_inside and not any(is_within(phase, path) for path in apart)


def _avoidable(report: Report, line: Line) -> Line:
    """A host that waits for a busy device is healthy, and looks as if it computed. So that part does not count."""
    if report.system.device in ("cpu", None) or line.where != "main" or line.idle_s is not None:
        return line
    return replace(line, seconds=(line.python_s or 0.0) + (line.waiting_s or 0.0))


def slow_startup(report: Report) -> Iterator[Finding]:
    samples = report.samples or Samples()
    parts = samples.startup if report.steps.count else {}
    whole_s = (report.startup_s or 0.0) + report.wall_s
    for path, seconds in parts.items():
        is_known = leaf_of(path) in _PARTS_OF_STARTUP
        culprit = culprit_of((line for line in report.lines if line.phase == path and line.kind != "import"), seconds)
        lost_s = min(seconds if is_known else culprit.seconds if culprit else 0.0, report.startup_s or 0.0)
        lost_s -= samples.longest_collection.get(path, 0.0)
        least_s, least_share = LEAST_STARTUP if is_known else LEAST_OTHER_STARTUP
        if lost_s >= max(least_s, least_share * whole_s):
            yield _startup_finding(report, path, seconds, lost_s, culprit)


def _startup_finding(report: Report, path: str, seconds: float, lost_s: float, culprit: Culprit | None) -> Finding:
    name, text = _PARTS_OF_STARTUP.get(
        leaf_of(path), ("Start-up", "If that line prepares data, save the result and load it in later runs.")
    )
    evidence = f"{name} took {duration(seconds)}, before {duration(report.wall_s)} of {report.stage}."
    advice, place, settings = Advice(text), culprit and culprit.place, report.settings
    if path == f"{STARTUP}/hparams" and settings.largest_hparam is not None:
        evidence += f" The largest of them is {settings.largest_hparam}."
        ignoring = f"save_hyperparameters(ignore=[{settings.largest_hparam!r}])"
        advice = Advice(f"Leave it out with {ignoring}, and give it to load_from_checkpoint yourself.")
        place = settings.hparams_place
    else:
        evidence += blame(culprit, seconds)
    if path == f"{STARTUP}/sanity_check":
        advice = Advice(text, (Change("num_sanity_val_steps", 0),))
    return Finding("slow_startup", path, None, lost_s, evidence, advice.text, place, list(advice.changes))
