"""A comparison's verdict and tables, for the console and as Markdown."""

import re
from typing import NamedTuple

from lightning_prof._units import duration, printable, size
from lightning_prof.analysis.comparison import Change, ChangedLine, Comparison
from lightning_prof.render.phase_rows import phase_rows
from lightning_prof.render.table import Column, Row, Table, Tone
from lightning_prof.render.wording.names import line_label
from lightning_prof.report.times import Phase

_MAX_PHASES = 24
_DEEPEST_INDENT = 6


class Compared(NamedTuple):
    """One figure before and after. It is text already, since times and bytes share the columns."""

    name: str
    base: str
    new: str
    change: str
    interval: str = ""


def _percent(value: float) -> str:
    rounded = round(value, 1) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return f"{rounded:+.1f}%" if abs(value) < 100 else f"{rounded:+.0f}%"


def _for_each(comparison: Comparison) -> str:
    """Any other unit is the name of a user's counter, which may be a plural."""
    return f"per {comparison.unit}" if comparison.unit in ("sample", "step") else f"for each of {comparison.unit}"


def _compared_time(name: str, change: Change) -> Compared:
    base, new = duration(change.base_s or None), duration(change.new_s or None)
    if change.percent is None or change.low_percent is None or change.high_percent is None:
        return Compared(name, base, new, "new")
    interval = f"{_percent(change.low_percent)} to {_percent(change.high_percent)}"
    return Compared(name, base, new, _percent(change.percent), interval)


def _columns(heading: str) -> list[Column[Compared]]:
    return [
        Column("name", heading, lambda row: row.name),
        Column("base", "base", lambda row: row.base),
        Column("new", "new", lambda row: row.new),
        Column("change", "change", lambda row: row.change),
        Column("interval", "90% interval", lambda row: row.interval),
    ]


def _tone(change: Change) -> Tone:
    if (change.low_percent or 0) > 0:
        return "bad"
    if (change.high_percent or 0) < 0:
        return "good"
    return "plain"


def comparison_table(comparison: Comparison, whole_paths: bool = False) -> Table[Compared]:
    """The total, the phases and peak memory. `whole_paths` names the phases for a view that cannot indent them."""
    rows = [Row(_compared_time("end to end", comparison.total), "strong")]
    longest = {path: Phase(total_s=max(change.base_s, change.new_s)) for path, change in comparison.phases.items()}
    for entry in phase_rows(longest, _MAX_PHASES):
        change = comparison.phases[entry.path]
        time = _compared_time(entry.path if whole_paths else entry.name, change)
        rows.append(Row(time, _tone(change), min(entry.depth + 1, _DEEPEST_INDENT)))
    if comparison.memory_percent is not None:
        base, new = size(comparison.base_peak_bytes), size(comparison.new_peak_bytes)
        rows.append(Row(Compared("peak memory", base, new, _percent(comparison.memory_percent)), "strong"))
    return Table(_columns(f"Time {_for_each(comparison)}"), rows)


def line_tables(comparison: Comparison) -> list[Table[Compared]]:
    def table(title: str, lines: list[ChangedLine], tone: Tone) -> Table[Compared]:
        rows = [Row(_compared_time(line_label(line.place, line.source), line.change), tone) for line in lines]
        return Table(_columns(f"{title}, time {_for_each(comparison)}"), rows).without("interval")

    return [table("Slower lines", comparison.lines, "bad"), table("Faster lines", comparison.faster_lines, "good")]


def verdict(comparison: Comparison) -> str:
    total = _compared_time("end to end", comparison.total)
    word = {"slower": "Slower", "not_slower": "Not slower", "too_noisy": "Too noisy to say"}[comparison.verdict]
    if (comparison.total.high_percent or 0) < -0.05:
        word = "Faster"
    text = (
        f"{word}: {total.change} {_for_each(comparison)} ({total.interval}), "
        f"against a limit of +{comparison.fail_above:g}%."
    )
    if comparison.verdict == "too_noisy":
        text += " Run longer, or give several reports a side."
    if comparison.memory_exceeded:
        text += (
            f" Peak memory rose {comparison.memory_percent:.1f}%, past its limit of {comparison.fail_memory_above:g}%."
        )
    if comparison.doubt:
        return f"No pass. {comparison.doubt} {text}"
    return text


def _literal(text: str) -> str:
    """Markdown, HTML, mentions and links all start with punctuation, so entities in its place keep text as text."""
    return re.sub(r"[\\`*_{}\[\]<>|~&#@!$:]", lambda match: f"&#{ord(match[0])};", printable(text))


def _code(path: str) -> str:
    return f"`{path}`" if re.fullmatch(r"[\w./ -]+", path) else _literal(path)


def _markdown_table(table: Table[Compared]) -> str:
    headings = [column.heading for column in table.columns]
    alignments = [":--"] + ["--:"] * (len(headings) - 1)
    lines = [headings, alignments]
    for row in table.rows:
        name, *figures = table.cells(row)
        lines.append([f"**{name}**" if row.tone == "strong" else _code(name), *figures])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def comparison_markdown(comparison: Comparison) -> str:
    """The comparison as Markdown, for a pull request."""
    parts = [f"**{verdict(comparison)}**"]
    for table in (*line_tables(comparison), comparison_table(comparison, whole_paths=True)):
        if table.rows:
            parts.append(_markdown_table(table))
    for warning in comparison.warnings:
        parts.append(f"> {_literal(warning)}")
    return "\n\n".join(parts) + "\n"
