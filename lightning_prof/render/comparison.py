"""A comparison for the console, and as Markdown for a pull request."""

import re

from rich.text import Text

from lightning_prof._units import duration, printable, size
from lightning_prof.analysis.comparison import Change, Comparison
from lightning_prof.render.lines import heading, row, wrapped
from lightning_prof.render.phase_rows import PhaseRow, phase_rows
from lightning_prof.report.sections import Phase

_COLUMNS = (10, 10, 10, 20)
_MAX_ROWS = 24


def _percent(value: float) -> str:
    return f"{round(value, 1) + 0.0:+.{1 if abs(value) < 100 else 0}f}%"  # adding 0.0 turns -0.0 into 0.0


def _cells(change: Change) -> tuple[str, str, str, str]:
    times = (duration(change.base_s or None), duration(change.new_s or None))
    if change.percent is None or change.low_percent is None or change.high_percent is None:
        return (*times, "new", "")
    return (*times, _percent(change.percent), f"{_percent(change.low_percent)} to {_percent(change.high_percent)}")


def _memory_cells(comparison: Comparison) -> tuple[str, str, str, str] | None:
    if comparison.memory_percent is None:
        return None
    return size(comparison.base_peak_bytes), size(comparison.new_peak_bytes), _percent(comparison.memory_percent), ""


def _rows(comparison: Comparison) -> list[PhaseRow]:
    longest = {path: Phase(total_s=max(change.base_s, change.new_s)) for path, change in comparison.phases.items()}
    return phase_rows(longest, _MAX_ROWS)


def _verdict(comparison: Comparison) -> str:
    _, _, percent, interval = _cells(comparison.total)
    word = {"slower": "Slower", "not_slower": "Not slower", "too_noisy": "Too noisy to say"}[comparison.verdict]
    if (comparison.total.high_percent or 0) < -0.05:
        word = "Faster"
    text = f"{word}: {percent} a {comparison.unit} ({interval}), against a limit of +{comparison.fail_above:g}%."
    if comparison.verdict == "too_noisy":
        text += " Run longer, or give several reports a side."
    if comparison.memory_exceeded:
        text += (
            f" Peak memory rose {comparison.memory_percent:.1f}%, past its limit of {comparison.fail_memory_above:g}%."
        )
    return f"No pass. {comparison.doubt} {text}" if comparison.doubt else text


def comparison_lines(comparison: Comparison) -> list[Text]:
    colour = {0: "bold green", 1: "bold red"}.get(comparison.exit_status, "bold yellow")
    lines = [heading("lightning_prof: compare"), *wrapped(_verdict(comparison), style=colour), Text()]
    lines.append(row(f"Time a {comparison.unit}", ("base", "new", "change", "90% interval"), _COLUMNS, "bold"))
    lines.append(row("end to end", _cells(comparison.total), _COLUMNS, "bold"))
    for entry in _rows(comparison):
        change = comparison.phases[entry.path]
        style = "red" if (change.low_percent or 0) > 0 else "green" if (change.high_percent or 0) < 0 else ""
        lines.append(row("  " * min(entry.depth + 1, 6) + entry.name, _cells(change), _COLUMNS, style))
    if cells := _memory_cells(comparison):
        lines.append(row("peak memory", cells, _COLUMNS, "bold"))
    notes = [line for warning in comparison.warnings for line in wrapped(warning, "Warning  ", "yellow")]
    return lines + ([Text(), *notes] if notes else [])


def _literal(text: str) -> str:
    """Markdown, HTML, mentions and links all start with punctuation, so entities in its place keep text as text."""
    return re.sub(r"[\\`*_{}\[\]<>|~&#@!$:]", lambda match: f"&#{ord(match[0])};", printable(text))


def comparison_markdown(comparison: Comparison) -> str:
    table = [(f"Time a {comparison.unit}", "base", "new", "change", "90% interval"), (":--", *["--:"] * 4)]
    table.append(("**end to end**", *_cells(comparison.total)))
    table += [(_code(entry.path), *_cells(comparison.phases[entry.path])) for entry in _rows(comparison)]
    if cells := _memory_cells(comparison):
        table.append(("**peak memory**", *cells))
    parts = [f"**{_verdict(comparison)}**", "\n".join(f"| {' | '.join(cells)} |" for cells in table)]
    return "\n\n".join([*parts, *(f"> {_literal(warning)}" for warning in comparison.warnings)]) + "\n"


def _code(path: str) -> str:
    return f"`{path}`" if re.fullmatch(r"[\w./ -]+", path) else _literal(path)
