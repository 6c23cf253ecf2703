"""Reads a trace that has shapes as a step's record is read, with each operator's time being that of its kernels."""

import json
import re
from functools import lru_cache

import numpy as np

from lightning_prof.analysis.operators.calls import Call, Shape, operations_of
from lightning_prof.analysis.operators.names import is_node
from lightning_prof.analysis.operators.summary import StepOperators
from lightning_prof.analysis.traces import limits, names
from lightning_prof.analysis.traces.events import Kind, short
from lightning_prof.analysis.traces.idle import Callers
from lightning_prof.analysis.traces.spans import NONE
from lightning_prof.analysis.traces.trace import Trace
from lightning_prof.report.operators import Operators

_DEEPEST = 64
_TYPES = {"float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16"}
_TF32_KERNEL = re.compile(r"tf32|xf32|tensorop_s1688|nvjet_s", re.IGNORECASE)


def operators_of(trace: Trace) -> Operators | None:
    """None for a trace with no shapes, or with too many operators."""
    events = trace.events
    if not events.arguments or len(trace.operators) > limits.MAX_OPERATORS_WITH_SHAPES:
        return None
    # A collective is launched by whichever gradient fills its bucket, and is no cost of that operator.
    counted = (trace.operator != NONE) & ~events.named(Kind.KERNEL, names.COLLECTIVE)[trace.work]
    seconds = np.bincount(trace.operator[counted], events.length(trace.work[counted]) / 1e9, len(events.kind))
    in_tf32 = set(trace.operator[events.named(Kind.KERNEL, _TF32_KERNEL)[trace.work]].tolist())
    order = trace.operators[np.lexsort((-events.end[trace.operators], events.start[trace.operators]))]
    callers = Callers(trace)
    functions = callers.function_at(events.middle(order)).tolist()

    calls: dict[int, Call] = {}
    depths = {NONE: 0}
    outermost = []
    for event, function in zip(order.tolist(), functions, strict=True):
        parent = int(trace.parent[event])
        if depths.get(parent, _DEEPEST) >= _DEEPEST:
            continue
        depths[event] = depths[parent] + 1
        shapes, dtype = _arguments(events.arguments.get(event, "[[], []]"))
        call = Call(short(events.name_of(event)), shapes, float(seconds[event]), callers.places.get(function))
        call.sequence, call.thread, call.dtype = int(events.link[event]), int(events.lane[event]), dtype
        calls[event] = call
        if parent != NONE:
            calls[parent].inner.append(call)
            continue
        outermost.append(call)
        if is_node(call.name):
            call.thread = trace.threads.main
    for event, call in reversed(calls.items()):
        call.seconds += sum(inner.seconds for inner in call.inner)
        if call.dtype == "float32" and (event in in_tf32 or any(inner.dtype == "tf32" for inner in call.inner)):
            call.dtype = "tf32"
    return StepOperators.of(operations_of(outermost), len(calls)).scaled()


@lru_cache(4096)
def _arguments(text: str) -> tuple[tuple[Shape, ...], str | None]:
    """An operator's shapes, and the type of its first argument of floating point."""
    shapes, types = json.loads(text)
    dtype = next((_TYPES[name] for name in types if name in _TYPES), None)
    return tuple(map(tuple, shapes)), dtype
