"""Draws a table with rich, so that no figure is cut however narrow the terminal is."""

from collections.abc import Iterator
from typing import Any

import rich.table
from rich.cells import cell_len
from rich.text import Text

from lightning_prof._units import printable
from lightning_prof.render.table import Table, Tone

_LEAST_NAME_WIDTH = 14
_LONGEST_LABEL = 1000  # wider than any screen
_STYLES: dict[Tone, str] = {
    "plain": "",
    "strong": "bold",
    "quiet": "dim",
    "good": "green",
    "bad": "red",
    "group": "cyan",
    "rollout": "bold magenta",
    "gradient": "bold cyan",
}


def rich_tables(table: Table[Any], width: int) -> Iterator[rich.table.Table]:
    """Names are on the left, cut if need be. Columns that do not fit beside them go in a further table."""
    title, *headings = (printable(column.heading) for column in table.columns)
    names, *figures = zip(*(map(printable, table.cells(row)) for row in table.rows), strict=True)
    labels = [
        f"{'  ' * row.depth}{name} {printable(row.remark)}"[:_LONGEST_LABEL].rstrip()
        for row, name in zip(table.rows, names, strict=True)
    ]
    widths = [max(map(cell_len, (heading, *cells))) for heading, cells in zip(headings, figures, strict=True)]
    has_room = max(map(cell_len, (title, *labels))) + sum(widths) + 3 * len(widths) <= width
    gap = 3 if has_room else 2
    for part in _parts([gap + each for each in widths], width - _LEAST_NAME_WIDTH):
        drawn = rich.table.Table(box=None, padding=0, expand=True, header_style="bold")
        drawn.add_column(Text(title[0].upper() + title[1:], no_wrap=False), ratio=1, no_wrap=True)
        for index in part:
            drawn.add_column(Text(headings[index]), justify="right", width=gap + widths[index], no_wrap=True)
        for row, *cells in zip(table.rows, labels, *(figures[index] for index in part), strict=True):
            drawn.add_row(*map(Text, cells), style=_STYLES[row.tone])
        yield drawn


def _parts(widths: list[int], room: int) -> list[list[int]]:
    """The columns' positions, in runs that each fit in `room`."""
    parts: list[list[int]] = []
    for index in range(len(widths)):
        if parts and sum(widths[parts[-1][0] : index + 1]) <= room:
            parts[-1].append(index)
        else:
            parts.append([index])
    return parts
