"""Findings: pure functions of a Report, one small rule each. Their thresholds are all in `floors`."""

from collections.abc import Callable, Iterable

from lightning_prof.analysis.findings import memory, pauses, phases, ranks
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Finding

RULES: tuple[Callable[[Report], Iterable[Finding]], ...] = (
    memory.memory_pressure,
    memory.memory_leak,
    phases.input_bound,
    phases.rollout_bound,
    phases.slow_hook,
    phases.logging_bound,
    phases.checkpoint_bound,
    phases.validation_bound,
    pauses.stall,
    pauses.gc_pause,
    pauses.recompile,
    ranks.straggler,
    ranks.imbalance,
)


def find(report: Report) -> list[Finding]:
    """Threats to the run first, then the costliest."""
    findings = [finding for rule in RULES for finding in rule(report)]
    return sorted(findings, key=lambda finding: (finding.seconds_lost is not None, -(finding.seconds_lost or 0.0)))
