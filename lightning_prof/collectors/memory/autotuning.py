"""Keeps the memory that cuDNN borrows to try its algorithms out of the run's peak."""

from dataclasses import dataclass

from lightning_prof._units import size
from lightning_prof.collectors.base import NEVER, Collector
from lightning_prof.collectors.memory.breakdown import MemoryBreakdown
from lightning_prof.collectors.memory.peaks import HIDES_THE_PEAK
from lightning_prof.hardware.device import cudnn_autotunes, is_convolution
from lightning_prof.recording.listeners import Listener
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.tree import Node
from lightning_prof.report.schema import Report


@dataclass
class Autotuning(Collector, Listener):
    """With `cudnn.benchmark`, the first step takes all that it can get, so the peak starts anew at the second."""

    job = MemoryBreakdown.job

    recorder: Recorder
    breakdown: MemoryBreakdown
    wake_at: float = 1
    _first_peak: int = 0

    def step_begins(self, step: int) -> None:
        self.wake_at = NEVER
        layers = (layer for module in self.breakdown.model.modules() for layer in module.modules())
        if not self.breakdown.failed and cudnn_autotunes() and any(map(is_convolution, layers)):
            self.recorder.listen(self)

    def entered(self, node: Node) -> None:
        if node.path == "gradient/forward":  # only now is it sure that there is a second step
            self.recorder.unlisten(self)
            self._first_peak = self.breakdown.sampler.forget_device_peak()

    def describe(self, report: Report) -> None:
        if (memory := report.memory) and self._first_peak > HIDES_THE_PEAK * (memory.peak_bytes or 0):
            memory.notes.append(
                f"The first step took {size(self._first_peak)}, as cuDNN tried its algorithms. It makes do with less, "
                "so that is left out of the peak."
            )
