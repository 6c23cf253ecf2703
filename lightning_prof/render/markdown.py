"""A comparison as Markdown, for a pull request."""

import re

from lightning_prof._units import printable
from lightning_prof.analysis.comparison import Comparison
from lightning_prof.render.comparison import Compared, comparison_table, line_tables, verdict
from lightning_prof.render.table import Table


def _literal(text: str) -> str:
    """Markdown, HTML, mentions and links all start with punctuation, so entities in its place keep text as text."""
    return re.sub(r"[\\`*_{}\[\]<>|~&#@!$:]", lambda match: f"&#{ord(match[0])};", printable(text))


def _code(path: str) -> str:
    return f"`{path}`" if re.fullmatch(r"[\w./ -]+", path) else _literal(path)


def _table(table: Table[Compared]) -> str:
    lines = [[column.heading for column in table.columns], [":--"] + ["--:"] * (len(table.columns) - 1)]
    for row in table.rows:
        name, *figures = table.cells(row)
        lines.append([f"**{name}**" if row.tone == "strong" else _code(name), *figures])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def comparison_markdown(comparison: Comparison) -> str:
    tables = (*line_tables(comparison), comparison_table(comparison, whole_paths=True))
    parts = [f"**{verdict(comparison)}**", *(_table(table) for table in tables if table.rows)]
    return "\n\n".join([*parts, *(f"> {_literal(warning)}" for warning in comparison.warnings)]) + "\n"
