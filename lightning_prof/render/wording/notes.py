"""What a reader must know about a report's figures, and about those that it lacks."""

from lightning_prof._phases import leaf_of, parent_of
from lightning_prof._units import counted
from lightning_prof.analysis.account.arithmetic import arithmetic
from lightning_prof.analysis.account.runs import account_of_run
from lightning_prof.render.wording.names import has_iterations, iteration_name
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_total, timeline_seconds

_NOTABLE_INFERENCE = 0.05  # of the run
_MOSTLY_ARITHMETIC = 0.6  # of the steady time


def inference_note(report: Report) -> str | None:
    """What to do about model calls of unknown purpose, if they take a notable share of the run."""
    inference = report.phases.get("inference")
    if inference is None or inference.seconds < _NOTABLE_INFERENCE * timeline_seconds(report.phases):
        return None
    text = "inference: repeated model calls without gradients."
    functions = [path for path in report.phases if parent_of(path) == "inference"]
    if not functions:
        return f'{text} Put them inside phase("rollout"), phase("validation") or phase("gradient/forward").'
    name = leaf_of(max(functions, key=lambda path: report.phases[path].seconds))
    return (
        f"{text} If they collect, run with --mark {name}=rollout; write =validation if they evaluate, and "
        "=gradient/forward if they are part of the update."
    )


def iteration_note(report: Report) -> str | None:
    """What the time per iteration is the mean of, if that is not every iteration."""
    averaged, count = report.iterations.averaged, report.iterations.count
    if not has_iterations(report) or averaged >= count:
        return None
    name = iteration_name(report)
    return f"The time per {name} is the mean of {averaged:,} of {counted(count, name)}."


def caveats(report: Report) -> list[str]:
    """What a reader must know so as not to misread the main figures, and what was asked for and not measured."""
    keys = ["ranks", "steps.flops_per_step", "memory.max_batch_size"]
    if report.system.device != "cpu":
        keys.append("device_s")
    notes = _unmeasured(report, keys)
    if report.steps.uncounted_operators:
        notes.append(f"FLOPs leave out {', '.join(report.steps.uncounted_operators[:5])}")
    if report.memory:
        notes += report.memory.notes
    return notes


def gaps(report: Report) -> list[str]:
    """The caveats, and whatever else a reader might expect and will not find, with the reason."""
    keys = ["rollouts.policy_batch" if "env_steps" in report.counts else "steps.samples_per_s"]
    if report.system.device != "cpu":
        keys.append("gpu.idle_s")
    if _is_mostly_arithmetic(report) and report.error is None:
        keys.append("operators")
    return caveats(report) + _unmeasured(report, keys) + _sampling(report)


def _unmeasured(report: Report, keys: list[str]) -> list[str]:
    return [f"{key}: {report.unmeasured[key]}" for key in keys if key in report.unmeasured]


def _sampling(report: Report) -> list[str]:
    margins = {path: phase.margin_s for path, phase in report.phases.items() if phase.margin_s is not None}
    if not margins:
        return []
    which = f"{next(iter(margins))} was" if len(margins) == 1 else "several phases were"
    points = max(100 * max(margins.values()) / (timeline_seconds(report.phases) or 1.0), 0.1)
    return [f"{which} sampled, to within {points:.1f}% of the run; time_every_step=True times all"]


def _is_mostly_arithmetic(report: Report) -> bool:
    """There the record of a step's operators would say most, so its absence is worth a note."""
    if report.steps.timed <= 0 or report.stage != "fit" or not report.unmeasured.get("operators", "").endswith("=True"):
        return False
    return arithmetic(account_of_run(report)).seconds >= _MOSTLY_ARITHMETIC * steady_total(report.phases)
