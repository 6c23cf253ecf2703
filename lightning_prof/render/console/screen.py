"""Collects lines that fit the terminal, and prints them at once. Users' text goes in as text, never as markup."""

import os
import re
import textwrap
from collections.abc import Iterable
from typing import Any

import rich
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from lightning_prof._units import printable
from lightning_prof.render.console.table import rich_tables
from lightning_prof.render.table import Table

WIDTH = 80
_LEAST_WIDTH, _MOST_WIDTH = 32, 120
_LONGEST_TEXT = 4000
_MOST_ITEMS = 200
_GLUE = "\x00"
_IN_ASCII = str.maketrans({"─": "-", "·": "|", "µ": "u", "█": "#", "▒": "=", "░": ".", "…": "~", "×": "x", "±": "~"})


class Screen:
    def __init__(self, console: Console | None = None) -> None:
        # rich's shared console is the one that Lightning's rich progress bar draws on.
        self._console = console or rich.get_console()
        # Long lines are hard to read, so a wide terminal is filled only where COLUMNS asks for it.
        self.width = min(max(self._console.width, _LEAST_WIDTH), _MOST_WIDTH if "COLUMNS" in os.environ else WIDTH)
        self.lines: list[Text] = []

    def gap(self) -> None:
        """An empty line, unless the last one is empty."""
        if not self.lines or self.lines[-1]:
            self.lines.append(Text())

    def heading(self, title: str) -> None:
        if (rule := self.width - 4 - cell_len(title)) > 0:
            self.lines.append(Text.assemble(("── ", "dim"), (printable(title), "bold"), (" " + "─" * rule, "dim")))
        else:
            self.wrapped(title, "── ", "bold", "dim")

    def wrapped(self, text: str, first: str = "", style: str = "", first_style: str = "bold") -> None:
        """`text` behind the label `first`, with later lines indented to match."""
        if len(text) > _LONGEST_TEXT:
            text = text[:_LONGEST_TEXT] + "…"
        text = printable(text)
        room = self.width - len(first)
        if cell_len(text) > len(text):  # wide characters take two columns
            room //= 2
        glued = re.sub(r"(?<=\d) (?=(µs|ms|s|min|h|[kMGT]?B)\b)", _GLUE, text)  # a figure stays with its unit
        for line in textwrap.wrap(glued, room, break_on_hyphens=False) or [""]:
            self.lines.append(Text.assemble((first, first_style), (line.replace(_GLUE, " "), style)))
            first = " " * len(first)

    def listed(self, items: Iterable[str | None], first: str = "", style: str = "", between: str = " · ") -> None:
        """Items in a row, broken only between items."""
        shown = list(filter(None, items))
        if len(shown) > _MOST_ITEMS:
            shown[_MOST_ITEMS:] = [f"and {len(shown) - _MOST_ITEMS:,} more"]
        lines: list[str] = []
        for item in shown:
            if lines and cell_len(first + lines[-1] + between + item) <= self.width:
                lines[-1] += between + item
            else:
                lines.append(item)
        for number, line in enumerate(lines):
            self.wrapped(line, " " * len(first) if number else first, style)

    def table(self, table: Table[Any]) -> None:
        """A table after a gap, or nothing if it has no rows."""
        for part in rich_tables(table, self.width) if table.rows else ():
            self.gap()
            for segments in self._console.render_lines(part, self._console.options.update_width(self.width)):
                line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                line.rstrip()
                self.lines.append(line)

    def show(self) -> None:
        self._console.print(self.text(), soft_wrap=True)

    def text(self) -> Text:
        text = Text("\n").join(self.lines)
        try:
            "─█µ▒░…".encode(self._console.encoding)
        except (UnicodeEncodeError, LookupError):
            text.plain = text.plain.translate(_IN_ASCII).encode("ascii", "replace").decode()
        return text
