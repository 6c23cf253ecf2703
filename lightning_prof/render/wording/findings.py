"""A report's findings in words."""

from lightning_prof._units import counted, duration, line_name, small_amount
from lightning_prof.report.findings import Finding
from lightning_prof.report.schema import Report

_NOTABLE_DEVICE_HOURS = 1.0
_NOTABLE_COST = 0.01  # a user who gives a price wants to see costs, down to the smallest coin


def is_threat(finding: Finding) -> bool:
    return finding.seconds_lost is None and finding.kind != "debug_setting"


def finding_title(finding: Finding) -> str:
    title = finding.kind
    if finding.rank is not None:
        title += f" on rank {finding.rank}"
    if finding.seconds_lost is not None:
        return f"{title}: up to {duration(finding.seconds_lost)} to gain"
    if is_threat(finding):
        return f"{title}: a threat to the run"
    return f"{title}: slows every step"


def finding_cost(finding: Finding) -> str | None:
    """What it costs over the whole run, if that is enough to care about."""
    if finding.device_hours is None:
        return None
    if finding.device_hours < _NOTABLE_DEVICE_HOURS and (finding.cost or 0.0) < _NOTABLE_COST:
        return None
    money = "" if finding.cost is None else f", which cost {small_amount(finding.cost)}"
    return f"Over the whole run that is {small_amount(finding.device_hours)} device-hours{money}."


def finding_text(finding: Finding) -> str:
    sentences = (finding.evidence, finding_cost(finding))
    return " ".join(sentence for sentence in sentences if sentence)


def brief_finding(finding: Finding) -> str:
    if finding.place is None:
        return finding.kind
    return f"{finding.kind} at {line_name(finding.place.file, finding.place.line)}"


def no_findings(report: Report) -> str | None:
    """What to say in place of findings, if the run was long enough to say anything."""
    if report.findings or report.ignored_findings or report.steps.timed <= 0 or report.error or report.hang:
        return None
    return "No findings: no avoidable cost stands out."


def ignored_findings(report: Report) -> str | None:
    if report.ignored_findings <= 0:
        return None
    return f"{counted(report.ignored_findings, 'finding')} ignored, as asked."
