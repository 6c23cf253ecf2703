"""Where a training run's time and memory go, and what to change.

The names in `__all__` are the public interface. They load on first use, so that reading a report never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_prof._imports import own_imports

if TYPE_CHECKING:
    from lightning_prof._errors import ProfilerWarning
    from lightning_prof._report import Report
    from lightning_prof.analysis.comparison import compare
    from lightning_prof.callbacks.call_graph import CallGraph
    from lightning_prof.callbacks.memory_audit import MemoryAudit
    from lightning_prof.callbacks.nvtx_window import NVTXWindow
    from lightning_prof.callbacks.phase_breakdown import PhaseBreakdown
    from lightning_prof.callbacks.step_timer import StepTimer
    from lightning_prof.callbacks.suite import ProfilerSuite
    from lightning_prof.callbacks.trace_capture import TraceCapture
    from lightning_prof.estimator.api import estimate
    from lightning_prof.loops.profile import profile
    from lightning_prof.recording.marks import count, phase, range_pop, range_push

__version__ = "0.1.0"
__all__ = [
    "CallGraph",
    "MemoryAudit",
    "NVTXWindow",
    "PhaseBreakdown",
    "ProfilerSuite",
    "ProfilerWarning",
    "Report",
    "StepTimer",
    "TraceCapture",
    "compare",
    "count",
    "estimate",
    "phase",
    "profile",
    "range_pop",
    "range_push",
]

_HOMES = {
    "CallGraph": "callbacks.call_graph",
    "MemoryAudit": "callbacks.memory_audit",
    "NVTXWindow": "callbacks.nvtx_window",
    "PhaseBreakdown": "callbacks.phase_breakdown",
    "ProfilerSuite": "callbacks.suite",
    "ProfilerWarning": "_errors",
    "Report": "_report",
    "StepTimer": "callbacks.step_timer",
    "TraceCapture": "callbacks.trace_capture",
    "compare": "analysis.comparison",
    "count": "recording.marks",
    "estimate": "estimator.api",
    "phase": "recording.marks",
    "profile": "loops.profile",
    "range_pop": "recording.marks",
    "range_push": "recording.marks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in ("ProfilerWarning", "Report", "compare"):
        import_module("torch")  # under `lightning-prof run` this loads the profiler, so none of it may be half loaded
    with own_imports():
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
