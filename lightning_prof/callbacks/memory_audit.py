"""The peak of memory, its parts, the headroom, leaks, and what held memory when it ran out."""

import pickle
from pathlib import Path

from lightning_prof.callbacks.base import ProfilerCallback
from lightning_prof.callbacks.batch_fit import BatchFit
from lightning_prof.callbacks.failure import is_out_of_memory
from lightning_prof.callbacks.memory_census import Census, GradientCount
from lightning_prof.callbacks.options import check_flags
from lightning_prof.callbacks.phase_peaks import PhasePeaks
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool
from lightning_prof.hardware.device import CudaDevice
from lightning_prof.report.schema import Report

_SNAPSHOT_ENTRIES = 100_000


class MemoryAudit(ProfilerCallback):
    """Reports the true peak of memory, what it is made of, the headroom, leaks, and the cause of running out.

    Args:
        measure_phases: Also find each phase's peak, and the largest batch that should fit. This slows the first
            steps, makes extra passes on a stand-in for the module, and resets the peak counters.
        snapshot: On CUDA, keep a bounded history of allocations, and save it for PyTorch's memory viewer when the run
            ends or runs out of memory.
        dirpath: The folder for the report. Like the next two options, it is shared by all the profiler's callbacks.
        warmup_steps: How many first steps stay out of the statistics; 3 when unset.
        sync_device: Wait for the device at each phase boundary.

    Example::

        Trainer(callbacks=[MemoryAudit(measure_phases=True)])
    """

    def __init__(
        self,
        *,
        measure_phases: bool = False,
        snapshot: bool = False,
        dirpath: str | Path | None = None,
        warmup_steps: int | None = None,
        sync_device: bool | None = None,
    ) -> None:
        super().__init__(dirpath=dirpath, warmup_steps=warmup_steps, sync_device=sync_device)
        check_flags(self, measure_phases=measure_phases, snapshot=snapshot)
        self.measure_phases = measure_phases
        self.snapshot = snapshot

    def _tools(self, session: Session) -> list[Tool]:
        census = Census(session)
        measuring = [PhasePeaks(session, census), BatchFit(session, census)] if self.measure_phases else []
        return [census, GradientCount(session, census), *measuring, *([_Snapshot(session)] if self.snapshot else [])]


class _Snapshot(Tool):
    job = "the memory snapshot"

    def set_up(self) -> None:
        self._cuda = self.session.device if isinstance(self.session.device, CudaDevice) else None
        if self._cuda is not None:
            self._cuda.record_allocations(_SNAPSHOT_ENTRIES)

    def stop(self, error: BaseException | None) -> None:
        if self._cuda is None:
            return
        try:
            if error is None or is_out_of_memory(error):
                name = f"rank{self.session.trainer.global_rank}.memory.pickle"
                self.session.output.add_artifact("snapshot", name, pickle.dumps(self._cuda.snapshot()))
        finally:
            self._cuda.record_allocations(None)

    def describe(self, report: Report) -> None:
        if self._cuda is None and report.memory is not None:
            report.memory.notes.append("No snapshot was saved: only CUDA's allocator keeps a history.")
