"""The report as text: in one line, short enough for a glance, or in full."""

import os
import re
import shlex
from collections import Counter

from rich.text import Text

from lightning_prof._secrets import masked_text
from lightning_prof._units import counted, printable
from lightning_prof.render import summary, tables
from lightning_prof.render.console.screen import WIDTH, Screen
from lightning_prof.render.phase_rows import PhaseRow
from lightning_prof.render.table import Column
from lightning_prof.render.wording.findings import (
    brief_finding,
    finding_text,
    finding_title,
    ignored_findings,
    is_threat,
    no_findings,
)
from lightning_prof.render.wording.memory import memory_facts
from lightning_prof.render.wording.names import place_name, source_at
from lightning_prof.render.wording.notes import gaps, inference_note, iteration_note
from lightning_prof.render.wording.run import hardware_facts, model_facts, outcome, troubles
from lightning_prof.render.wording.steps import brief_figures, step_facts
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Place
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import timeline_seconds

_LINES_OF_A_HEALTHY_RUN = 20
_FEWEST_PHASES = 3
_BAR_WIDTH = 12
_FINDINGS_SHOWN = 3
_NOTES_SHOWN = 5
# No run has more than these. They bound what a damaged file can print.
_MOST_FINDINGS = 64
_MOST_NOTES = 100


def print_report(report: Report, saved_as: str | None = None) -> None:
    """Prints the short report. Findings, and the tables of a capture that was asked for, add to its length."""
    notes = _notes_that_fit(report)
    screen = Screen()
    _add_opening(screen, report)
    add_troubles(screen, report)
    add_findings(screen, report)
    _add_main_phases(screen, report, max(_room_for_phases(report, notes), _FEWEST_PHASES))
    for table in tables.short_console_tables(report):
        screen.table(table)
    _add_ending(screen, report, notes, saved_as)
    screen.show()


def print_full_report(report: Report, saved_as: str | None = None) -> None:
    screen = Screen()
    _add_heading(screen, report)
    screen.listed(hardware_facts(report.system), style="dim")
    screen.listed([report.system.module, *model_facts(report.system)], style="dim")
    add_troubles(screen, report)
    add_findings(screen, report, _MOST_FINDINGS)
    _add_all_phases(screen, report)
    for table in tables.full_console_tables(report):
        screen.table(table)
    screen.gap()
    add_facts(screen, step_facts(report) | memory_facts(report))
    for note in gaps(report)[:_MOST_NOTES]:
        screen.wrapped(note, label("Note"))
    for warning in report.warnings[:_MOST_NOTES]:
        screen.wrapped(warning, label("Warning"), "yellow")
    _add_files(screen, report, saved_as)
    screen.show()


def print_line(report: Report, saved_as: str | None = None) -> None:
    """Prints one line, for a run that adds nothing new. The line is never broken, so that it can be searched."""
    steps = report.steps
    peak_bytes = report.memory.peak_bytes if report.memory else None
    parts = [outcome(report)]
    parts += brief_figures(steps.count, steps.samples_per_s, steps.mean_s, peak_bytes)
    if report.findings:
        parts.append(brief_finding(report.findings[0]))
    if saved_as:
        parts.append(masked_text(_from_here(saved_as)))
    screen = Screen()
    line = " · ".join(part for part in parts if part)
    screen.lines.append(Text.assemble(("lightning_prof: ", "bold"), printable(line)))
    screen.show()


def label(name: str) -> str:
    return name.ljust(10)


def _add_heading(screen: Screen, report: Report) -> None:
    screen.gap()
    screen.heading(f"lightning_prof: {outcome(report)}")


def _add_opening(screen: Screen, report: Report) -> None:
    _add_heading(screen, report)
    screen.listed(summary.what_ran(report), style="dim")


def _add_ending(screen: Screen, report: Report, notes: list[str], saved_as: str | None) -> None:
    screen.gap()
    add_facts(screen, summary.main_facts(report))
    for note in notes:
        screen.wrapped(note, label("Note"))
    left_out = len(summary.main_notes(report)) - len(notes)
    ending = f" has {counted(left_out, 'more note')}" if left_out else ""
    command = _command_for_all(saved_as, screen.width - len(label("More") + ending))
    screen.wrapped(command + ending, label("More"), "dim")
    _add_files(screen, report, saved_as)


def _command_for_all(saved_as: str | None, width: int) -> str:
    """It names the report's file, unless that would not survive being copied from one line of the screen."""
    if saved_as and saved_as.endswith(".json"):
        file = _from_here(saved_as)
        command = f"lightning-prof report {file} --all"
        is_plain = shlex.quote(file) == masked_text(file) == file and not file.startswith("-")
        if is_plain and len(command) <= width:
            return command
    return "lightning-prof report DIR --all"


def add_troubles(screen: Screen, report: Report) -> None:
    for name, text in troubles(report).items():
        screen.wrapped(text, label(name), "red")


def add_findings(screen: Screen, report: Report, limit: int = _FINDINGS_SHOWN) -> None:
    all_well = no_findings(report)
    if all_well:
        screen.wrapped(all_well, style="green")
    if report.findings:
        screen.gap()
    for number, finding in enumerate(report.findings[:limit], 1):
        source = source_at(report, finding.place) if finding.place else None
        add_finding(screen, number, finding, source)
    screen.listed((finding.kind for finding in report.findings[limit:]), "Also in the report: ", "dim")
    ignored = ignored_findings(report)
    if ignored:
        screen.wrapped(ignored, style="dim")


def add_finding(screen: Screen, number: int, finding: Finding, source: str | None = None) -> None:
    style = "bold red" if is_threat(finding) else "bold yellow"
    screen.wrapped(finding_title(finding), f"{number}. ", style, style)
    if finding.place is not None:
        _add_place(screen, finding.place, source)
    text = finding_text(finding)
    if text:
        screen.wrapped(text, "   ")
    if finding.advice:
        screen.wrapped(finding.advice, "   Try: ", first_style="green")


def add_facts(screen: Screen, facts: dict[str, list[str]]) -> None:
    for name, items in facts.items():
        # Without dots, the five step times fit on one line.
        screen.listed(items, label(name), between="  " if name == "Step time" else " · ")


def _from_here(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _add_place(screen: Screen, place: Place, source: str | None) -> None:
    """Adds the place and its source, each on one line so that a terminal can follow the path."""
    name = re.sub(r"^.*-packages[/\\]", "", _from_here(place_name(place)))
    room = screen.width - 5
    screen.wrapped(name if len(name) <= room else f"…{name[-room:]}", "   ", "cyan")
    if source:
        screen.wrapped(source if len(source) <= room else f"{source[: room - 1]}…", "     ", "bold")


def _add_main_phases(screen: Screen, report: Report, limit: int) -> None:
    table = tables.main_phase_table(report, limit)
    # One iteration's rollout against its updates says more than the number of calls, and there is room for only one.
    has_iterations = any(column.name == "iteration_s" for column in table.columns)
    table = table.without("calls" if has_iterations and "rollout" in report.phases else "iteration_s")
    if screen.width >= WIDTH:
        table.columns.append(_bars(report))
    screen.table(table)


def _notes_that_fit(report: Report) -> list[str]:
    notes = summary.main_notes(report)[:_NOTES_SHOWN]
    while notes and _room_for_phases(report, notes) < _FEWEST_PHASES:
        notes.pop()
    return notes


def _room_for_phases(report: Report, notes: list[str]) -> int:
    """The rows that the rest of a healthy run's report leaves. They are the same on a terminal of any width."""
    rest = Screen(width=WIDTH)
    _add_opening(rest, report)
    _add_ending(rest, report, notes, "report.json")
    verdict_gap_and_headings = 3
    return _LINES_OF_A_HEALTHY_RUN - len(rest.lines) - verdict_gap_and_headings


def _bars(report: Report) -> Column[PhaseRow]:
    total_s = timeline_seconds(report.phases) or 1.0

    def bar(row: PhaseRow) -> str:
        share = min(max(row.phase.seconds / total_s, 0.0), 1.0)
        return "█" * round(share * _BAR_WIDTH)

    return Column("bar", "", bar, is_text=True)


def _add_all_phases(screen: Screen, report: Report) -> None:
    table = tables.readable_phase_table(report)
    screen.table(table)
    for note in (iteration_note(report), inference_note(report)):
        if note:
            screen.wrapped(note, style="dim")


def _add_files(screen: Screen, report: Report, saved_as: str | None) -> None:
    if saved_as:  # never broken, so that it can be copied
        is_constrained = screen.width < WIDTH or "COLUMNS" in os.environ
        if is_constrained and len(label("Report") + saved_as) > screen.width:
            saved_as = _from_here(saved_as)
        screen.lines.append(Text.assemble((label("Report"), "bold"), printable(masked_text(saved_as))))
    if report.artifacts:
        kinds = Counter(artifact.kind for artifact in report.artifacts)
        files = ", ".join(counted(count, f"{kind} file") for kind, count in kinds.items())
        screen.wrapped(f"{files}, in {report.artifacts[0].path.partition('/')[0]}/ beside it", label("Captures"))
