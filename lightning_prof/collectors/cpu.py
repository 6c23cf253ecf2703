"""How much CPU time the process gets, and how long the training thread has to queue for it."""

import threading
import time
from dataclasses import astuple, dataclass, field
from typing import Any

from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.hardware.host import cpus_per_rank
from lightning_prof.hardware.threads import cpu_seconds, queued_seconds
from lightning_prof.report.schema import Report
from lightning_prof.report.times import CpuUse


@dataclass
class CpuWatch(Collector):
    """Make it on the training thread."""

    job = "reading CPU time"

    warmup_steps: int
    local_ranks: int
    _thread: int = field(default_factory=threading.get_native_id)
    _first: CpuUse | None = None
    _last: CpuUse | None = None

    def _read(self) -> CpuUse:
        return CpuUse(time.perf_counter(), time.process_time(), cpu_seconds(self._thread), queued_seconds(self._thread))

    def step_begins(self, step: int) -> None:
        if step >= self.warmup_steps:
            self._first, self.wake_at = self._read(), NEVER

    def stop(self, error: BaseException | None) -> None:
        self._last = self._read()

    def section(self, times: Report) -> Section:
        section: Section = {"system.cpus_per_rank": cpus_per_rank(self.local_ranks)}
        if self._first is not None:
            differences: list[Any] = []
            for first, last in zip(astuple(self._first), astuple(self._last or self._read()), strict=True):
                differences.append(None if first is None or last is None else last - first)
            section["cpu"] = CpuUse(*differences)
        return section
