"""The findings and the phase table as Markdown, which TensorBoard and MLflow show."""

import html
import re
from dataclasses import replace

from lightning_prof._units import printable
from lightning_prof.render.tables import phase_table
from lightning_prof.render.tracker_keys import key_prefix
from lightning_prof.render.wording.findings import finding_text, finding_title, ignored_findings, no_findings
from lightning_prof.render.wording.names import place_name, source_at
from lightning_prof.render.wording.run import troubles
from lightning_prof.report.findings import Finding
from lightning_prof.report.schema import Report

# An underscore inside a word is no emphasis, and stays as it is so that a search finds `num_workers`.
_MARKUP = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])")


def documents(report: Report) -> dict[str, str]:
    """Each text, by its key."""
    prefix = key_prefix(report)
    return {f"{prefix}/findings": _findings(report), f"{prefix}/phases": _phases(report)}


def _as_text(text: str) -> str:
    """Escapes text for one line of Markdown. Dialects differ in what a backslash escapes, but all read `&#42;`."""
    line = " ".join(printable(text).split())
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", html.escape(line, quote=False))


def _labelled(label: str, text: str) -> str:
    return f"**{label}:** {_as_text(text)}"


def _findings(report: Report) -> str:
    paragraphs = [_labelled(name, text) for name, text in troubles(report).items()]
    for finding in report.findings:
        paragraphs += _finding(report, finding)
    for remark in (ignored_findings(report), no_findings(report)):
        if remark:
            paragraphs.append(remark)
    return "\n\n".join(paragraphs) or "The run was too short for findings."


def _finding(report: Report, finding: Finding) -> list[str]:
    paragraphs = [f"### {_as_text(finding_title(finding))}"]
    if finding.place:
        paragraphs.append(_labelled("Where", place_name(finding.place)))
        source = source_at(report, finding.place)
        if source:
            paragraphs.append(_labelled("Line", source))
    return [*paragraphs, _labelled("Evidence", finding_text(finding)), _labelled("Try", finding.advice)]


def _phases(report: Report) -> str:
    table = phase_table(report)
    names, *figures = table.columns
    table = replace(table, columns=[replace(names, format=str), *figures])  # whole paths, as a cell has no indent
    rows = [[_as_text(column.heading) for column in table.columns], [":--"] + ["--:"] * len(figures)]
    for row in table.rows:
        rows.append([_as_text(cell) for cell in table.cells(row)])
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    whole = "device time" if report.timeline == "device" else "wall time"
    return "\n".join([*lines, "", f"Each share is of the run's {whole}."])
