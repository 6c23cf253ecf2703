"""Debugging aids that were left on."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_prof.analysis.findings.floors import LEAST_SECONDS, cost, matters
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.lines import Samples
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_total


class _Aid(NamedTuple):
    effect: str
    remedy: str
    off: bool | None = None  # None unsets it
    slows_only_python: bool = False


_AIDS = {
    "detect_anomaly": _Aid(
        "detect_anomaly is on, so torch records a stack for each operation and checks each gradient for NaN.",
        "Remove detect_anomaly=True, torch.autograd.set_detect_anomaly(True) or torch.autograd.detect_anomaly().",
        off=False,
    ),
    "tracemalloc": _Aid(
        "tracemalloc is on, and records each of Python's allocations.",
        "Remove tracemalloc.start(), and unset PYTHONTRACEMALLOC.",
        off=False,
        slows_only_python=True,
    ),
    "tracer": _Aid(
        "A tracer, such as a debugger or coverage, follows each line of Python (sys.settrace).",
        "Run without the debugger or coverage.",
        slows_only_python=True,
    ),
    "profiler": _Aid(
        "Another profiler, such as cProfile or profiler='advanced', follows each call.",
        "Run without that profiler.",
        slows_only_python=True,
    ),
    "PYTHONMALLOC": _Aid(
        "Python checks each allocation, because of PYTHONMALLOC=debug or -X dev.",
        "Unset PYTHONMALLOC and PYTHONDEVMODE, and leave out -X dev.",
        slows_only_python=True,
    ),
    "CUDA_LAUNCH_BLOCKING": _Aid(
        "CUDA_LAUNCH_BLOCKING is set, so the host waits for each kernel.", "Unset CUDA_LAUNCH_BLOCKING."
    ),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": _Aid(
        "PYTORCH_NO_CUDA_MEMORY_CACHING is set, so each tensor's memory comes from the driver.",
        "Unset PYTORCH_NO_CUDA_MEMORY_CACHING.",
    ),
    "TORCH_DISTRIBUTED_DEBUG": _Aid(
        "TORCH_DISTRIBUTED_DEBUG is DETAIL, so the ranks compare each collective before they make it.",
        "Unset TORCH_DISTRIBUTED_DEBUG.",
    ),
}


def debug_setting(report: Report) -> Iterator[Finding]:
    samples, names = report.samples or Samples(), report.settings.debugging
    if samples.kinds.get("anomaly"):  # a block inside the step switches it on
        names = list(dict.fromkeys((*names, "detect_anomaly")))
    for name in names if steady_total(report.phases) >= LEAST_SECONDS else ():
        if (aid := _AIDS.get(name)) is None:
            continue
        evidence, seconds = aid.effect, None
        if aid.slows_only_python and samples.python_s is not None:
            if not matters(report, seconds := samples.python_s):
                continue
            evidence += f" Python ran for {cost(report, seconds)}."
        yield Finding("debug_setting", None, None, seconds, evidence, aid.remedy, None, [Change(name, aid.off)])
