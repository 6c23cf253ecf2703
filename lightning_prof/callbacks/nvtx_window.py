"""NVTX ranges for every phase of a window, and the range that tells Nsight Systems when to record."""

import os
import shlex
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import torch

from lightning_prof._switches import switch
from lightning_prof.callbacks.options import check_flags
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool
from lightning_prof.callbacks.torch_profiler import before_another_starts, other_profiler
from lightning_prof.callbacks.window import AT_SET_UP, WindowCallback, WindowTool
from lightning_prof.hardware.device import CudaDevice
from lightning_prof.recording.nvtx_ranges import CAPTURE_RANGE


class NVTXWindow(WindowCallback):
    """Marks a window for Nsight Systems: a range named `lightning_prof_capture` around it, and one for each phase.

    Args:
        start_step: The window's first step, counted in batches from 0; -1 opens it at set-up. When unset, the first
            after warm-up.
        num_steps: How many steps it holds; 3 when unset, and -1 for all that follow.
        every_n_steps: Open it again this many steps after each start.
        epoch: In place of the three above, one whole epoch with its rollouts.
        autograd_ranges: On CUDA, also send a range for each operator, with `torch.autograd.profiler.emit_nvtx`.
        dirpath: The folder for the report. Like the next two options, it is shared by all the profiler's callbacks.
        warmup_steps: How many first steps stay out of the statistics; 3 when unset.
        sync_device: Wait for the device at each phase boundary.

    Example::

        Trainer(callbacks=[NVTXWindow(start_step=100, num_steps=5)])
    """

    _earliest_step = AT_SET_UP

    def __init__(
        self,
        *,
        start_step: int | None = None,
        num_steps: int | None = None,
        every_n_steps: int | None = None,
        epoch: int | None = None,
        autograd_ranges: bool = False,
        dirpath: str | Path | None = None,
        warmup_steps: int | None = None,
        sync_device: bool | None = None,
    ) -> None:
        super().__init__(
            start_step=start_step,
            num_steps=num_steps,
            every_n_steps=every_n_steps,
            epoch=epoch,
            dirpath=dirpath,
            warmup_steps=warmup_steps,
            sync_device=sync_device,
        )
        check_flags(self, autograd_ranges=autograd_ranges)
        self._autograd_ranges = autograd_ranges

    def _tools(self, session: Session) -> list[Tool]:
        if switch("LIGHTNING_PROF_NVTX") is False:
            return []
        if find_spec("nvtx") is None:
            session.guard.warn("no nvtx", "NVTXWindow does nothing without NVIDIA's nvtx package: pip install nvtx.")
            return []
        return [_NsightRange(session, self)]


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
    return shlex.join(["nsys", "profile", *options, sys.executable, *sys.orig_argv[1:]])


class _NsightRange(WindowTool):
    def __init__(self, session: Session, callback: NVTXWindow) -> None:
        super().__init__(session, callback)
        self._autograd_ranges = callback._autograd_ranges and session.device.is_cuda
        self.slows_steps = under_nsys() or self._autograd_ranges  # a range that nobody records costs next to nothing
        self._opened = ExitStack()

    def set_up(self) -> None:
        if not under_nsys() and self.session.trainer.is_global_zero and self._ordinal == 1:
            command = nsys_command(self.session.device.is_cuda, self.window.every_n_steps is not None)
            print(f"lightning_prof: to record the NVTX window with Nsight Systems, run:\n{command}", flush=True)
        super().set_up()

    def prepare(self) -> bool:
        import nvtx

        session, opened = self.session, self._opened
        session.device.synchronize()  # so that the window holds its own steps' kernels, and no others
        if isinstance(session.device, CudaDevice):
            session.device.start_profiler()
            opened.callback(session.device.stop_profiler)
        opened.callback(nvtx.end_range, nvtx.start_range(CAPTURE_RANGE))
        if self._autograd_ranges:
            self._emit_autograd_ranges()
        return True

    def _emit_autograd_ranges(self) -> None:
        self.session.tools.tell("free_torch_profiler")
        if reason := other_profiler(self.session.probe):
            self._warn("autograd", f"sends no autograd ranges, because {reason}.")
            return
        emitting = self._opened.enter_context(ExitStack())
        emitting.enter_context(torch.autograd.profiler.emit_nvtx())
        emitting.callback(before_another_starts(emitting.close).undo)

    def begin(self) -> None:
        self._opened.enter_context(self.session.nvtx.sending())

    def end(self, failed: bool) -> None:
        try:
            if not failed:
                self.session.device.synchronize()
        finally:
            self._opened.close()

    def stop(self, error: BaseException | None) -> None:
        with self._opened:  # even if opening failed halfway
            super().stop(error)
