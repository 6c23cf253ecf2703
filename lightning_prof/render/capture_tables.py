"""The tables of traces and call graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_prof._units import amount, duration
from lightning_prof.render import gpu_tables
from lightning_prof.render.layer_table import layer_table
from lightning_prof.render.table import Column, Row, Table
from lightning_prof.render.wording import window_name
from lightning_prof.report.captures import Capture, Cost, Gpu
from lightning_prof.report.schema import Report

_NO_CAPTURE = Capture("none")  # gives a table with no rows, which no view shows
_MOST_FUNCTIONS = 200  # as many as a call graph lists


def _cost_columns(heading: str, on_device: bool) -> list[Column[Cost]]:
    last: Column[Cost] = (
        Column("device_s", "device", lambda cost: cost.device_s, duration)
        if on_device
        else Column("total_s", "total", lambda cost: cost.total_s, duration)
    )
    return [
        Column("name", heading, lambda cost: cost.name),
        Column("calls", "calls", lambda cost: cost.calls, amount),
        Column("own_s", "host" if on_device else "self", lambda cost: cost.self_s, duration),
        last,
    ]


def operator_table(operators: dict[str, list[Cost]], heading: str, each: int, phases: int | None = None) -> Table[Cost]:
    """`each` operators under each of the first `phases`."""
    rows: list[Row[Cost]] = []
    for path, costs in list(operators.items())[:phases]:
        rows += [Row(path, "group"), *(Row(cost, depth=1) for cost in costs[:each])]
    on_device = any(cost.device_s is not None for costs in operators.values() for cost in costs)
    return Table(_cost_columns(heading, on_device), rows, is_nested=True)


def function_table(report: Report) -> Table[Cost]:
    """From the latest call graph."""
    graph = next((capture for capture in reversed(report.captures) if capture.functions), _NO_CAPTURE)
    columns = _cost_columns(f"costliest functions, {window_name(graph)}", on_device=False)
    return Table(columns, [Row(cost) for cost in graph.functions[:_MOST_FUNCTIONS]])


def _latest_trace(report: Report) -> Capture:
    return next((capture for capture in reversed(report.captures) if capture.operators), _NO_CAPTURE)


def _latest_layers(report: Report) -> Capture:
    return next((capture for capture in reversed(report.captures) if capture.layers), _NO_CAPTURE)


def for_console(report: Report) -> list[Table[Any]]:
    trace = _latest_trace(report)
    operators = operator_table(trace.operators, f"costliest operators, {window_name(trace)}", each=3, phases=4)
    idle = [gpu_tables.gap_table(trace.gpu, each=1, phases=3)] if trace.gpu else []
    return [operators, *idle, layer_table(_latest_layers(report), limit=14), function_table(report)]


def _operators(report: Report) -> Table[Cost]:
    trace = _latest_trace(report)
    return operator_table(trace.operators, f"costliest operators, {window_name(trace)}", each=5)


def _of_the_gpu(name: str, report: Report) -> Table[Any]:
    return gpu_tables.TABLES[name](_latest_trace(report).gpu or Gpu(), 10)


# The page and W&B have the same tables. These are their names in W&B.
IN_FULL: dict[str, Callable[[Report], Table[Any]]] = {
    "operators": _operators,
    **{name: partial(_of_the_gpu, name) for name in gpu_tables.TABLES},
    "layers": lambda report: layer_table(_latest_layers(report), limit=60),
    "functions": function_table,
}
