"""The report as about one screen of text."""

from collections import Counter

import rich
from rich.text import Text

from lightning_prof._units import amount, counted, duration, printable
from lightning_prof.render import wording
from lightning_prof.render.console_captures import function_lines, operator_lines
from lightning_prof.render.console_ranks import rank_lines
from lightning_prof.render.lines import WIDTH, heading, label, listed, row, show, wrapped
from lightning_prof.render.memory_facts import memory_facts
from lightning_prof.render.phase_rows import phase_rows
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import timeline_seconds

_MAX_PHASE_ROWS = 24
_PHASE_COLUMNS = (10, 11, 11, 10, 8)
_FINDINGS_SHOWN = 3


def print_report(report: Report, saved_as: str | None = None) -> None:
    # rich's shared console is the one that Lightning's rich progress bar draws on.
    show(report_lines(report, saved_as), rich.get_console())


def report_lines(report: Report, saved_as: str | None = None) -> list[Text]:
    sections = [
        _header(report),
        _findings(report),
        _glance(report),
        _phases(report),
        rank_lines(report),
        operator_lines(report),
        function_lines(report),
        _steps(report) + _memory(report) + _notes(report, saved_as),
    ]
    return [line for section in sections if section for line in (Text(), *section)]


def _findings(report: Report) -> list[Text]:
    lines = wrapped(all_well, style="green") if (all_well := wording.no_findings(report)) else []
    for number, finding in enumerate(report.findings[:_FINDINGS_SHOWN], 1):
        style = "bold red" if finding.seconds_lost is None else "bold yellow"
        lines += wrapped(wording.finding_title(finding), f"{number}. ", style, style)
        lines += wrapped(finding.evidence, "   ") + wrapped(finding.advice, "   Try: ", first_style="green")
    return lines + listed(
        (finding.kind for finding in report.findings[_FINDINGS_SHOWN:]), "Also in the report: ", "dim"
    )


def _header(report: Report) -> list[Text]:
    lines = [heading(f"lightning_prof: {wording.outcome(report)}")]
    for facts in (wording.hardware_facts(report.system), wording.model_facts(report.system)):
        lines += listed(facts, style="dim")
    return lines + [
        line for name, text in wording.troubles(report).items() for line in wrapped(text, label(name), "red")
    ]


def _glance(report: Report) -> list[Text]:
    """Rollout against gradient, as one bar."""
    total = timeline_seconds(report.phases)
    if "rollout" not in report.phases or "gradient" not in report.phases or total <= 0:
        return []
    rollout, gradient = (min(max(report.phases[name].seconds / total, 0), 1) for name in ("rollout", "gradient"))
    first, second = round(rollout * WIDTH), min(round((rollout + gradient) * WIDTH), WIDTH)
    bar = Text.assemble(("█" * first, "magenta"), ("▒" * (second - first), "cyan"), ("░" * (WIDTH - second), "dim"))
    legend = Text.assemble(
        (f"█ rollout {rollout:.0%}", "bold magenta"),
        (f"   ▒ gradient {gradient:.0%}", "bold cyan"),
        (f"   ░ the rest {max(1 - rollout - gradient, 0):.0%}", "dim"),
    )
    return [bar, legend]


def _phases(report: Report) -> list[Text]:
    total = timeline_seconds(report.phases)
    if total <= 0:
        return []
    title = "Phase (device time)" if report.timeline == "device" else "Phase"
    lines = [row(title, ("total", "iteration", "calls", "a call", "share"), _PHASE_COLUMNS, "bold")]
    rows = phase_rows(report.phases, _MAX_PHASE_ROWS)
    for entry in rows:
        phase = entry.phase
        cells = (
            duration(phase.seconds),
            duration(phase.iteration_s) if phase.iteration_s else "",
            amount(phase.calls) if phase.calls else "",
            duration(phase.seconds / phase.calls) if phase.calls else "",
            f"{phase.seconds / total:.1%}",
        )
        style = {"rollout": "bold magenta", "gradient": "bold cyan"}.get(entry.path, "" if entry.depth else "bold")
        lines.append(row("  " * min(entry.depth, 8) + entry.name, cells, _PHASE_COLUMNS, style))
    iterations = report.iterations
    notes = [
        f"iteration: the mean of {iterations.averaged:,} of {counted(iterations.count, 'epoch')}"
        if iterations.averaged < iterations.count
        else None,
        f"{len(report.phases) - len(rows)} shorter phases are in the report"
        if len(rows) < len(report.phases)
        else None,
    ]
    return lines + listed(notes, style="dim")


def _steps(report: Report) -> list[Text]:
    lines = listed(wording.step_counts(report), label("Steps"))
    lines += wrapped("  ".join(wording.step_times(report)), label("Step time"))
    return lines + listed(wording.speeds(report), label("Speed"))


def _memory(report: Report) -> list[Text]:
    return [line for name, items in memory_facts(report).items() for line in listed(items, label(name))]


def _notes(report: Report, saved_as: str | None) -> list[Text]:
    lines = [line for note in wording.gaps(report) for line in wrapped(note, label("Note"))]
    if saved_as:  # never broken, so that it can be copied
        lines.append(Text.assemble((label("Report"), "bold"), printable(saved_as)))
    if report.artifacts:
        kinds = Counter(artifact.kind for artifact in report.artifacts)
        files = ", ".join(counted(count, f"{kind} file") for kind, count in kinds.items())
        lines += wrapped(f"{files}, in {report.artifacts[0].path.partition('/')[0]}/ beside it", label("Captures"))
    return lines
