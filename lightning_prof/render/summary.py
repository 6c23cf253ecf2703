"""The few facts of the short report, one line of them under each label."""

from lightning_prof._units import amount, counted, duration, flops, size
from lightning_prof.analysis.rollouts import RolloutFigures
from lightning_prof.render.wording.memory import memory_facts, memory_growth, peak_in_words
from lightning_prof.render.wording.names import figure, own_counts
from lightning_prof.render.wording.notes import caveats, inference_note
from lightning_prof.render.wording.run import device_facts, model_facts
from lightning_prof.render.wording.steps import rank_count, step_facts
from lightning_prof.report.memory import is_on_a_device
from lightning_prof.report.schema import Report

# Characters for a label's facts, so that they stay on one line of 80 columns.
_ROOM = 70
_BETWEEN = " · "
# Facts that an option has asked for, or that few runs have.
_SHOWN_WHOLE = ("Peaks", "Tensors", "Batch")


def what_ran(report: Report) -> list[str]:
    """The model and its device."""
    system = report.system
    model = [system.module] if system.module else []
    return model + model_facts(system) + device_facts(system)[:1]


def main_facts(report: Report) -> dict[str, list[str]]:
    """Under each label the most telling come first, and those that do not fit are left to the full report."""
    steps = step_facts(report)
    candidates = {
        "Speed": _speed(report),
        "Rollouts": _rollouts(report),
        "Counts": _counts(report),
        "GPU": steps.get("GPU", []),
        "Compile": steps.get("Compile", []),
        "Progress": steps.get("Progress", []),
        "Goodput": steps.get("Goodput", []),
        "Memory": _memory(report),
    }
    facts = {label: _those_that_fit(items) for label, items in candidates.items() if items}
    # Whoever pays for a sync in each phase is measuring the step, and wants its spread.
    if report.settings.sync_device:
        facts = {"Step time": steps["Step time"]} | facts
    for label, items in memory_facts(report).items():
        if label in _SHOWN_WHOLE:
            facts[label] = items
    return facts


def main_notes(report: Report) -> list[str]:
    """What bears on the main figures, the most pressing first."""
    notes = caveats(report)
    inference = inference_note(report)
    if inference:
        notes.insert(0, inference)
    return notes


def _those_that_fit(items: list[str]) -> list[str]:
    kept = items[:1]
    for item in items[1:]:
        if len(_BETWEEN.join([*kept, item])) <= _ROOM:
            kept.append(item)
    return kept


def throughput(report: Report) -> tuple[float, str] | None:
    """The one rate that says most about the steps, and its unit."""
    steps = report.steps
    if steps.real_tokens_per_s is not None and steps.padding_share:
        return steps.real_tokens_per_s, "real tokens/s"
    if steps.tokens_per_s is not None:
        return steps.tokens_per_s, "tokens/s"
    if steps.samples_per_s is not None:
        return steps.samples_per_s, "samples/s"
    return None


def _speed(report: Report) -> list[str]:
    steps = report.steps
    if steps.mean_s is None:
        return [counted(steps.count, "step"), "none was timed"]
    facts = []
    rate = throughput(report)
    if rate is not None:
        facts.append(f"{amount(rate[0])} {rate[1]}")
        if rank_count(report) > 1:
            facts[0] += f" over {rank_count(report):,} ranks"
    facts.append(f"{duration(steps.mean_s)} per step")
    if steps.mfu is not None:
        facts.append(f"MFU {steps.mfu:.1%}")
    if steps.tokens_per_s is not None and steps.samples_per_s is not None:
        facts.append(f"{amount(steps.samples_per_s)} samples/s")
    facts.append(counted(steps.count, "step"))
    if steps.flops_per_s:
        facts.append(f"{flops(steps.flops_per_s)}/s")
    return facts


def _rollouts(report: Report) -> list[str]:
    if not report.rollouts:
        return []
    figures = RolloutFigures.of(report)
    facts = []
    if figures.generated_tokens_per_s is not None:
        facts.append(f"{amount(figures.generated_tokens_per_s)} tokens/s while generating")
    if figures.env_steps_per_rollout_s is not None:
        facts.append(f"{amount(figures.env_steps_per_rollout_s)} env steps/s while collecting")
    if figures.policy_batch is not None:
        facts.append(f"policy batch {amount(figures.policy_batch)}")
    if figures.episodes is not None:
        facts.append(counted(round(figures.episodes), "episode"))
    return facts


def _counts(report: Report) -> list[str]:
    facts = []
    for name, count in own_counts(report).items():
        rate = "" if count.per_s is None else f" ({figure(count.per_s)}/s)"
        facts.append(f"{name} {figure(count.total)}{rate}")
    return facts


def _memory(report: Report) -> list[str]:
    memory = report.memory
    if memory is None or memory.peak_bytes is None:
        return []
    peak = peak_in_words(memory)
    if len(report.ranks) > 1:
        peak += f", rank {report.rank}"
    facts = [peak, *memory_growth(memory)]
    if is_on_a_device(memory.measure):
        facts.append(f"{size(memory.reserved_bytes)} reserved")
    return facts
