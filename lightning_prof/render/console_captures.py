"""What the capture windows found, for the console."""

from rich.text import Text

from lightning_prof._units import amount, duration
from lightning_prof.render.lines import row
from lightning_prof.render.tables import latest_call_graph, latest_trace, own_time_column
from lightning_prof.render.wording import window_name
from lightning_prof.report.schema import Report

_PHASES_SHOWN = 4
_OPERATORS_SHOWN = 3
_COLUMNS = (9, 10, 10)


def operator_lines(report: Report) -> list[Text]:
    capture = latest_trace(report)
    if capture is None:
        return []
    columns = ("calls", own_time_column(capture), "total")
    lines = [row(f"Costliest operators, {window_name(capture)}", columns, _COLUMNS, "bold")]
    for path, costs in list(capture.operators.items())[:_PHASES_SHOWN]:
        lines.append(row(path, (), (), "cyan"))
        for cost in costs[:_OPERATORS_SHOWN]:
            lines.append(
                row(f"  {cost.name}", (amount(cost.calls), duration(cost.seconds), duration(cost.total_s)), _COLUMNS)
            )
    return lines


def function_lines(report: Report) -> list[Text]:
    capture = latest_call_graph(report)
    if capture is None:
        return []
    lines = [row(f"Costliest functions, {window_name(capture)}", ("calls", "self", "total"), _COLUMNS, "bold")]
    for cost in capture.functions:
        lines.append(row(cost.name, (amount(cost.calls), duration(cost.self_s), duration(cost.total_s)), _COLUMNS))
    return lines
