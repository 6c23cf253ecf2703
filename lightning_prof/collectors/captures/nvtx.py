"""NVTX ranges for every phase of a window, and the range that tells Nsight Systems when to record."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from lightning_prof._printing import say
from lightning_prof._secrets import masked_arguments
from lightning_prof.collectors.base import Collector
from lightning_prof.collectors.captures.torch_profiler import ProfilerSlot, before_another_starts
from lightning_prof.collectors.captures.window import WindowCollector
from lightning_prof.hardware.device import CudaDevice, Device
from lightning_prof.recording.marks import ranges_only, this_thread
from lightning_prof.recording.nvtx_ranges import CAPTURE_RANGE, NvtxRanges, nvtx_everywhere
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.timeline import Timeline


def under_nsys() -> bool:
    return "NSYS_PROFILING_SESSION_ID" in os.environ


def nsys_command(on_cuda: bool, repeats: bool) -> str:
    # Without --capture-range-end, nsys kills the program when the range ends.
    options = [
        f"--trace={'cuda,nvtx' if on_cuda else 'nvtx'}",
        "--capture-range=nvtx",
        f"--nvtx-capture={CAPTURE_RANGE}",
        f"--capture-range-end={'repeat' if repeats else 'stop'}",
    ]
    return shlex.join(["nsys", "profile", *options, sys.executable, *masked_arguments(sys.orig_argv[1:])])


@dataclass
class PhaseRanges(Collector):
    """Sends a run's phases as NVTX ranges, once, however many windows ask for them."""

    job = NvtxRanges.job

    timeline: Timeline
    _requests: int = field(default_factory=lambda: int(nvtx_everywhere()))
    _ranges: NvtxRanges | None = None
    _set_up_recorder: Recorder | None = None

    @contextmanager
    def sending(self) -> Iterator[None]:
        self._requests += 1
        self._follow_requests()
        if not self.timeline.recording and this_thread.recorder is None:  # the user's phases during set-up
            this_thread.recorder = self._set_up_recorder = ranges_only()
        try:
            yield
        finally:
            self._requests -= 1
            self._follow_requests()

    def start(self) -> None:
        self._follow_requests()

    def stop(self, error: BaseException | None) -> None:
        self._follow_requests()
        if this_thread.recorder is self._set_up_recorder:  # the run has given the thread back to it
            this_thread.recorder = None

    def _follow_requests(self) -> None:
        timeline, recorder = self.timeline, self.timeline.recorder
        wanted = self._requests > 0 and timeline.recording
        if wanted and self._ranges is None:
            self._ranges = NvtxRanges(lambda: timeline.steps_done if timeline.span.step is None else timeline.span.step)
            for node in recorder.open_phases():
                self._ranges.entered(node)
            recorder.listen(self._ranges)
        elif not wanted and self._ranges is not None:
            recorder.unlisten(self._ranges)
            self._ranges.close()
            self._ranges = None


@dataclass
class NvtxCollector(WindowCollector):
    device: Device
    slot: ProfilerSlot
    ranges: PhaseRanges
    autograd_ranges: bool
    prints_command: bool
    _opened: ExitStack = field(default_factory=ExitStack)

    def set_up(self) -> None:
        self.autograd_ranges &= self.device.is_cuda
        self.slows_steps = under_nsys() or self.autograd_ranges  # a range that nobody records costs next to nothing
        if self.prints_command and not under_nsys():
            command = nsys_command(self.device.is_cuda, self.window.every_n_steps is not None)
            say(f"lightning_prof: to record the NVTX window with Nsight Systems, run:\n{command}", sys.stdout)
        super().set_up()

    def prepare(self) -> bool:
        import nvtx

        self.device.synchronize()  # so that the window holds its own steps' kernels, and no others
        if isinstance(self.device, CudaDevice):
            self.device.start_profiler()
            self._opened.callback(self.device.stop_profiler)
        self._opened.callback(nvtx.end_range, nvtx.start_range(CAPTURE_RANGE))
        if self.autograd_ranges:
            self._emit_autograd_ranges()
        return True

    def _emit_autograd_ranges(self) -> None:
        reason = self.slot.claim()
        if reason:
            self.warn("autograd", f"sends no autograd ranges, because {reason}.")
            return
        emitting = self._opened.enter_context(ExitStack())
        emitting.enter_context(torch.autograd.profiler.emit_nvtx())
        emitting.push(before_another_starts(emitting.close, self.guard))

    def begin(self) -> None:
        self._opened.enter_context(self.ranges.sending())

    def end(self, failed: bool) -> None:
        with self._opened:
            if not failed:
                self.device.synchronize()

    def stop(self, error: BaseException | None) -> None:
        with self._opened:  # even if opening failed halfway
            super().stop(error)
