"""The table of a memory snapshot, for any view."""

from lightning_prof._units import counted, size
from lightning_prof.render.table import Column, Row, Table
from lightning_prof.render.wording.names import line_label
from lightning_prof.report.snapshots import HeldLine


def held_line_table(lines: list[HeldLine], limit: int, heading: str = "held at the peak by") -> Table[HeldLine]:
    """The `limit` largest lines, and one row for the rest."""
    total = sum(line.bytes for line in lines) or 1
    columns: list[Column[HeldLine]] = [
        Column("line", heading, _label),
        Column("bytes", "size", lambda line: line.bytes, size),
        Column("share", "% of held", lambda line: line.bytes / total, "{:.1%}".format),
        Column("allocations", "blocks", lambda line: line.allocations, "{:,}".format),
    ]
    rows = [Row(line, "plain" if line.place else "quiet") for line in lines[:limit]]
    others = lines[limit:]
    if others:
        rest = HeldLine(origin=counted(len(others), "other line"))
        for line in others:
            rest.bytes += line.bytes
            rest.allocations += line.allocations
        rows.append(Row(rest, "quiet"))
    return Table(columns, rows)


def _label(line: HeldLine) -> str:
    if line.place is None:
        return line.origin or "unknown"
    return line_label(line.place, None)
