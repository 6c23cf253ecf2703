"""Notices the settings that help to find a bug, and slow training down when they are left on."""

import os
import sys
import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_prof.collectors.base import Collector, Section
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.schema import Report

_ON_CUDA = ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")


@dataclass
class DebugSettings(Collector):
    """It looks on ever rarer steps, and from the training thread, since each thread has its own tracer."""

    job = "looking for debug settings"

    timeline: Timeline
    is_cuda: bool
    world_size: int
    own_profiler: str | None
    _found: list[str] = field(default_factory=list)

    def batch_done(self, batch: Any) -> None:
        if not self.timeline.span.captured:  # a capture profiles on purpose
            self.wake_at = 4 * self.timeline.steps_done
            self._found = list(self._switched_on())

    def _switched_on(self) -> Iterator[str]:
        if torch.is_anomaly_enabled():
            yield "detect_anomaly"
        if tracemalloc.is_tracing():
            yield "tracemalloc"
        if os.environ.get("PYTHONMALLOC", "").endswith("debug") or sys.flags.dev_mode:
            yield "PYTHONMALLOC"
        if sys.gettrace() is not None or _is_monitored_by("DEBUGGER_ID") or _is_monitored_by("COVERAGE_ID"):
            yield "tracer"
        if sys.getprofile() is not None or _is_monitored_by("PROFILER_ID") or self.own_profiler == "AdvancedProfiler":
            yield "profiler"
        for name in _ON_CUDA:
            if self.is_cuda and os.environ.get(name, "0") not in ("", "0"):
                yield name
        if self.world_size > 1 and os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
            yield "TORCH_DISTRIBUTED_DEBUG"

    def section(self, times: Report) -> Section:
        return {"settings.debugging": self._found}


def _is_monitored_by(tool: str) -> bool:
    monitoring: Any = getattr(sys, "monitoring", None)  # from Python 3.12 on
    return monitoring is not None and monitoring.get_tool(getattr(monitoring, tool)) is not None
