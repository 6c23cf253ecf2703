"""Findings: pure functions of a Report, one small rule each. Their thresholds are all in `floors`."""

from collections.abc import Callable, Iterable

from lightning_prof.analysis.findings import (
    contention,
    costs,
    debugging,
    gpu,
    hangs,
    lines,
    memory,
    optimizers,
    pauses,
    phases,
    ranks,
    rollouts,
    slowdown,
)
from lightning_prof.report.findings import Finding
from lightning_prof.report.schema import Report

RULES: tuple[Callable[[Report], Iterable[Finding]], ...] = (
    hangs.hang,
    memory.memory_pressure,
    memory.memory_leak,
    debugging.debug_setting,
    contention.cpu_contention,
    lines.hot_line,
    gpu.gpu_idle,
    gpu.host_sync,
    gpu.transfer_bound,
    lines.slow_startup,
    slowdown.slowdown,
    phases.input_bound,
    rollouts.rollout_bound,
    optimizers.optimizer_bound,
    phases.slow_hook,
    phases.logging_bound,
    phases.checkpoint_bound,
    phases.validation_bound,
    pauses.stall,
    pauses.gc_pause,
    pauses.recompile,
    ranks.straggler,
    ranks.imbalance,
    ranks.collective_bound,
)

# Of two findings at one line, the one with more seconds stays, after a more specific kind has been given this weight.
_SPECIFICITY = {
    "slowdown": 3.0,  # so it wins once the line's time has doubled; a busy machine alone can do nearly that
    "collective_bound": 3.0,
    "stall": 2.0,
    "straggler": 2.0,
    "imbalance": 2.0,
    "gc_pause": 1.3,
    "cpu_contention": 0.25,
    "slow_startup": 0.25,
}


def find(report: Report) -> list[Finding]:
    """Threats to the run and settings of unknown cost first, then the costliest."""
    report = gpu.without_hidden_time(report)
    findings = _one_for_each_cause([finding for rule in RULES for finding in rule(report)])
    for finding in findings:
        costs.add_cost(finding, report)
    return sorted(findings, key=lambda finding: (finding.seconds_lost is not None, -(finding.seconds_lost or 0.0)))


def _one_for_each_cause(findings: list[Finding]) -> list[Finding]:
    def weight(finding: Finding) -> float:
        return (finding.seconds_lost or 0.0) * _SPECIFICITY.get(finding.kind, 1.0)

    at_lines = [finding for finding in findings if finding.place is not None and finding.seconds_lost is not None]
    kept = {finding.place: finding for finding in sorted(at_lines, key=weight)}
    return [finding for finding in findings if finding not in at_lines or kept[finding.place] is finding]
