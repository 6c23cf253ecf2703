"""Work against waiting on each rank, for the console."""

from rich.text import Text

from lightning_prof._units import counted, duration, size
from lightning_prof.render.lines import row
from lightning_prof.render.tables import rank_table
from lightning_prof.report.schema import Report

_COLUMNS = (10, 10, 9, 10, 10)
_SLOWEST_SHOWN = 4
_FASTEST_SHOWN = 2


def rank_lines(report: Report) -> list[Text]:
    if len(report.ranks) < 2:
        return []
    ranks = rank_table(report).rows
    slow = {finding.rank: finding.phase for finding in report.findings if finding.kind in ("straggler", "stall")}
    lines = [row("Rank", ("work", "waiting", "steps", "a step", "memory"), _COLUMNS, "bold")]
    hidden = range(_SLOWEST_SHOWN, len(ranks) - _FASTEST_SHOWN) if len(ranks) > 8 else range(0)
    for place, (rank, work_s, waiting_s, steps, step_s, peak_bytes, status) in enumerate(ranks):
        if place not in hidden:
            remark = f"slow in {slow[rank]}" if rank in slow else "" if status == "finished" else status
            cells = (duration(work_s), duration(waiting_s), f"{steps:,}", duration(step_s), size(peak_bytes))
            lines.append(row(f"{rank} {remark}", cells, _COLUMNS, "red" if rank in slow else ""))
        elif place == hidden[0]:
            lines.append(Text(f"… {counted(len(hidden), 'rank')} between", "dim"))
    return lines
