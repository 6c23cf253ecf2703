"""The tables of traces and call graphs: operators, functions, what the GPU did, and layers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any, Literal

from lightning_prof._units import amount, duration, line_name, size
from lightning_prof.render.table import Column, Row, Table
from lightning_prof.render.wording.names import window_name
from lightning_prof.report.captures import Capture, Copies, Cost, Gpu, Kernel, Layer, Sync
from lightning_prof.report.schema import Report

_NO_CAPTURE = Capture("none")  # gives a table with no rows, which no view shows
_MOST_FUNCTIONS = 200  # as many as a call graph lists
_Time = tuple[str, float]
_KERNEL_NAME_NOISE = re.compile(r"^void |\(anonymous namespace\)::|at::native::")
_DEEPEST_LAYER = 12
_NOTABLE_OPERATOR = 0.01  # of all operators' time


def _cost_columns(heading: str, on_device: bool) -> list[Column[Cost]]:
    columns: list[Column[Cost]] = [
        Column("name", heading, lambda cost: cost.name),
        Column("calls", "calls", lambda cost: cost.calls, amount),
        Column("own_s", "host" if on_device else "self", lambda cost: cost.self_s, duration),
    ]
    if on_device:
        columns.append(Column("device_s", "device", lambda cost: cost.device_s, duration))
    else:
        columns.append(Column("total_s", "total", lambda cost: cost.total_s, duration))
    return columns


def operator_table(
    operators: dict[str, list[Cost]], heading: str, per_phase: int, phases: int | None = None
) -> Table[Cost]:
    """The costliest `per_phase` operators under each of the first `phases`."""
    rows: list[Row[Cost]] = []
    for path, costs in list(operators.items())[:phases]:
        rows.append(Row(path, "group"))
        rows += [Row(cost, depth=1) for cost in costs[:per_phase]]
    on_device = any(cost.device_s is not None for cost in chain.from_iterable(operators.values()))
    return Table(_cost_columns(heading, on_device), rows, is_nested=True)


def function_table(report: Report) -> Table[Cost]:
    """The costliest functions of the latest call graph."""
    graph = _latest(report, having="functions")
    columns = _cost_columns(f"costliest functions, {window_name(graph)}", on_device=False)
    return Table(columns, [Row(cost) for cost in graph.functions[:_MOST_FUNCTIONS]])


def _time_columns(gpu: Gpu, heading: str, figure: str) -> list[Column[_Time]]:
    return [
        Column("name", heading, lambda time: time[0]),
        Column("seconds", figure, lambda time: time[1], duration),
        Column("share", "% of trace", lambda time: time[1] / (gpu.span_s or 1.0), "{:.1%}".format),
    ]


def _gap_table(gpu: Gpu, per_phase: int, phases: int) -> Table[_Time]:
    """The GPU's idle time in the first `phases`, with `per_phase` of the host's activities under each."""
    rows: list[Row[_Time]] = []
    for gap in gpu.gaps[:phases]:
        rows.append(Row((gap.phase, gap.idle_s), "group"))
        rows += [Row(activity, depth=1) for activity in list(gap.activities.items())[:per_phase]]
    columns = _time_columns(gpu, f"GPU idle {gpu.idle_share:.1%}, while the host was in", "idle")
    return Table(columns, rows, is_nested=True)


def _gpu_work_table(gpu: Gpu, limit: int) -> Table[_Time]:
    rows = [Row(time) for time in gpu.device_s_by_phase.items()]
    return Table(_time_columns(gpu, "GPU work, by the phase that launched it", "device"), rows[:limit])


def _sync_name(sync: Sync) -> str:
    caller = line_name(sync.place.file, sync.place.line) if sync.place else sync.mark
    return f"{sync.name} in {caller or sync.phase}"


def _sync_table(gpu: Gpu, limit: int) -> Table[Sync]:
    columns: list[Column[Sync]] = [
        Column("name", "syncs", _sync_name),
        Column("calls", "calls", lambda sync: sync.calls, amount),
        Column("host_s", "host", lambda sync: sync.host_s, duration),
        Column("idle_after_s", "idle after", lambda sync: sync.idle_after_s, duration),
    ]
    return Table(columns, [Row(sync) for sync in gpu.syncs[:limit]])


def _copy_table(gpu: Gpu, limit: int) -> Table[Copies]:
    columns: list[Column[Copies]] = [
        Column("name", "copies", lambda copies: copies.name, lambda name: name.removeprefix("Memcpy ")),
        Column("calls", "calls", lambda copies: copies.calls, amount),
        Column("bytes", "size", lambda copies: copies.bytes, size),
        Column("host_s", "host", lambda copies: copies.host_s, duration),
        Column("device_s", "device", lambda copies: copies.device_s, duration),
    ]
    return Table(columns, [Row(copies) for copies in gpu.copies[:limit]])


def _kernel_table(gpu: Gpu, limit: int) -> Table[Kernel]:
    columns: list[Column[Kernel]] = [
        Column("name", "costliest kernels", lambda kernel: kernel.name, partial(_KERNEL_NAME_NOISE.sub, "")),
        Column("calls", "calls", lambda kernel: kernel.calls, amount),
        Column("device_s", "device", lambda kernel: kernel.device_s, duration),
    ]
    return Table(columns, [Row(kernel) for kernel in gpu.kernels[:limit]])


# By their names in W&B. Each takes a limit on its rows.
GPU_TABLES: dict[str, Callable[[Gpu, int], Table[Any]]] = {
    "gpu_idle": lambda gpu, limit: _gap_table(gpu, per_phase=2, phases=limit - 1),
    "gpu_work": _gpu_work_table,
    "gpu_syncs": _sync_table,
    "gpu_copies": _copy_table,
    "gpu_kernels": _kernel_table,
}


@dataclass(eq=False)
class _Fold:
    """One row: a layer, or the sum of several that are built alike."""

    label: str
    depth: int
    layers: list[Layer]

    def total(self, figure: str) -> float:
        return float(sum(getattr(layer, figure) for layer in self.layers))

    @property
    def seconds(self) -> float:
        return self.total("forward_s") + self.total("backward_s")


def _leaf(layer: Layer) -> str:
    return layer.name.rpartition(".")[2]


def _folds(siblings: list[Layer], children: dict[str, list[Layer]], depth: int) -> Iterator[_Fold]:
    """The rows of `siblings`, the children of all the layers in the row above, each followed by those below it."""
    by_name: dict[str, list[Layer]] = defaultdict(list)
    for layer in siblings:
        by_name[_leaf(layer)].append(layer)

    def repeat_key(name: str) -> object:
        """Numbered neighbours of one class and size are repeats."""
        stem = name.rstrip("0123456789")
        if stem == name:
            return name
        layer = by_name[name][0]
        return stem, layer.type, layer.parameters

    for _, repeats in groupby(by_name, repeat_key):
        names = list(repeats)
        layers = []
        for name in names:
            layers += by_name[name]
        yield _Fold(_fold_label(names, layers[0].type), depth, layers)
        if depth < _DEEPEST_LAYER:
            below = []
            for layer in layers:
                below += children[layer.name]
            yield from _folds(below, children, depth + 1)


def _fold_label(names: list[str], layer_type: str) -> str:
    if len(names) > 1:
        return f"{names[0]}-{names[-1]} ({len(names)} × {layer_type})"
    if names[0]:
        return f"{names[0]} ({layer_type})"
    return layer_type  # the model itself has no name


def _layer_table(capture: Capture, limit: int) -> Table[_Fold]:
    """The `limit` layers with the most time, in the model's order and with repeated blocks folded."""
    by_name = {layer.name: layer for layer in capture.layers}  # a repeated name would multiply the rows below it
    children: dict[str, list[Layer]] = defaultdict(list)
    roots: list[Layer] = []
    for layer in by_name.values():
        parent = layer.name.rpartition(".")[0]
        if layer.name and parent in by_name:
            children[parent].append(layer)
        else:
            roots.append(layer)
    folds = list(_folds(roots, children, 0))
    shown = set(sorted(folds, key=lambda fold: -fold.seconds)[:limit])  # a parent never has less than its child
    heading = f"layers, a step's {'device' if capture.gpu else 'host'} time in {window_name(capture)}"
    columns: list[Column[_Fold]] = [
        Column("name", heading, lambda fold: fold.label),
        Column("forward_s", "forward", lambda fold: fold.total("forward_s"), duration),
        Column("backward_s", "backward", lambda fold: fold.total("backward_s"), duration),
        Column("parameters", "params", lambda fold: fold.total("parameters"), amount),
        Column("flops", "FLOPs", lambda fold: fold.total("flops"), amount),
        Column("activation_bytes", "outputs", lambda fold: fold.total("activation_bytes"), size),
    ]
    return Table(columns, [Row(fold, depth=fold.depth) for fold in folds if fold in shown], is_nested=True)


def _latest(report: Report, having: Literal["operators", "layers", "functions"]) -> Capture:
    for capture in reversed(report.captures):
        if getattr(capture, having):
            return capture
    return _NO_CAPTURE


def _notable(operators: dict[str, list[Cost]]) -> dict[str, list[Cost]]:
    """Without the operators that take next to none of the time, and the phases that have no others."""

    def seconds(cost: Cost) -> float:
        return max(cost.self_s, cost.device_s or 0.0)

    least_s = _NOTABLE_OPERATOR * sum(map(seconds, chain.from_iterable(operators.values())))
    notable = {}
    for path, costs in operators.items():
        kept = [cost for cost in costs if seconds(cost) >= least_s]
        if kept:
            notable[path] = kept
    return notable


def for_console(report: Report) -> list[Table[Any]]:
    trace = _latest(report, having="operators")
    heading = f"costliest operators, {window_name(trace)}"
    tables: list[Table[Any]] = [operator_table(_notable(trace.operators), heading, per_phase=3, phases=4)]
    if trace.gpu:
        tables.append(_gap_table(trace.gpu, per_phase=1, phases=3))
    tables.append(_layer_table(_latest(report, having="layers"), limit=14))
    tables.append(function_table(report))
    return tables


def _operators(report: Report) -> Table[Cost]:
    trace = _latest(report, having="operators")
    return operator_table(trace.operators, f"costliest operators, {window_name(trace)}", per_phase=5)


def _of_the_gpu(name: str, report: Report) -> Table[Any]:
    trace = _latest(report, having="operators")
    return GPU_TABLES[name](trace.gpu or Gpu(), 10)


# The page and W&B have the same tables. These are their names in W&B.
IN_FULL: dict[str, Callable[[Report], Table[Any]]] = {
    "operators": _operators,
    **{name: partial(_of_the_gpu, name) for name in GPU_TABLES},
    "layers": lambda report: _layer_table(_latest(report, having="layers"), limit=60),
    "functions": function_table,
}
