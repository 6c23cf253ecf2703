"""What a finding costs over the whole run."""

from lightning_prof.report.findings import Finding
from lightning_prof.report.schema import Report

_PAID_ONCE = ("slow_startup", "hang", "recompile")


def add_cost(finding: Finding, report: Report) -> None:
    total_steps = report.progress.total_steps if report.progress else None
    if finding.seconds_lost is None or not total_steps or not report.steps.count:
        return
    seconds = finding.seconds_lost * (1 if finding.kind in _PAID_ONCE else total_steps / report.steps.count)
    finding.device_hours = seconds * report.system.world_size / 3600
    if (price := report.settings.price_per_hour) is not None:
        finding.cost = finding.device_hours * price
