"""Cuts a run into steps and epochs, and announces each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof._phases import OWN_WORK
from lightning_prof.hardware.device import CudaDevice, Device
from lightning_prof.recording import autograd_thread
from lightning_prof.recording.budget import Looks
from lightning_prof.recording.device_timeline import DeviceTimeline, DeviceWait, Exposure
from lightning_prof.recording.evaluations import InferredEvaluations
from lightning_prof.recording.ledger import IterationUnit, Ledger, Span
from lightning_prof.recording.marks import automatic_phase, this_thread
from lightning_prof.recording.recorder import Recorder

_OWN_WORK = automatic_phase(OWN_WORK)


class Timeline:
    """A loop says where its steps and epochs begin and end, and collectors read how far the run has come.

    `notify` is called with the name of a collector's method, its arguments and, for a step's events, the step.
    """

    def __init__(self, recorder: Recorder, warmup_steps: int, notify: Callable[..., None]) -> None:
        self.recorder = recorder
        self.warmup_steps = warmup_steps
        self.notify = notify
        self.recording = False
        self.span = Span()
        self.in_step = False
        self.steps_done = 0
        self.epoch: int | None = None
        self.iteration_unit: IterationUnit | None = None  # where the loop knows it; otherwise the rollouts show it
        self.last_logger_step: int | None = None
        self.logged_rows = 0
        self.slowing_captures = 0  # while there is one, steps stay out of the statistics
        self.looks = Looks(recorder.budget)  # on the host, every step's phases are timed either way
        self.evaluations = InferredEvaluations(recorder.tree)
        self._chosen_for = -1
        self._device_wait: DeviceWait | None = None
        self._device_timeline: DeviceTimeline | None = None
        self._outer_recorder: Recorder | None = None

    def start(self, device: Device, sync_device: bool, guard: Guard) -> None:
        """Record this thread's phases from now on."""
        recorder = self.recorder
        recorder.started = recorder.last = recorder.clock()
        if sync_device:
            self._device_wait = DeviceWait(device)
            recorder.listen(self._device_wait)
        if isinstance(device, CudaDevice):
            guard.call(DeviceTimeline.job, self._time_device, device)
        self._outer_recorder, this_thread.recorder = this_thread.recorder, recorder
        if device.kind != "cpu":
            autograd_thread.lend(recorder)
        self.recording = True
        self.span.captured = self.slowing_captures > 0

    def _time_device(self, device: CudaDevice) -> None:
        self._device_timeline = DeviceTimeline(device, self.recorder, self.looks)
        self.recorder.listen(self._device_timeline)

    def stop(self, failed: bool, guard: Guard) -> None:
        """End the open step, phases and epoch, and give the thread back."""
        try:
            if failed and self._device_wait is not None:
                self.recorder.unlisten(self._device_wait)  # the device may be what hangs
            self.end_step()
            self.recorder.close_all(failed)
            self.span.completes_epoch |= not failed and self.recorder.tree.stage != "fit"
            self.epoch = None
            self._cut()
            self.span.ends_run = True
            self._cut()  # a span outside every epoch closes the last one's sums
            device = self._device_timeline
            if device and not self.has_lost_device and not guard.call(device.job, device.finish, failed):
                self.recorder.unlisten(device)
        finally:
            self.recording = False
            autograd_thread.take_back(self.recorder)
            if self._device_timeline is not None:
                self._device_timeline.free_events()
            if this_thread.recorder is self.recorder:
                this_thread.recorder = self._outer_recorder

    def begin_epoch(self, epoch: int) -> None:
        self._cut()
        self.epoch = self.span.epoch = epoch
        self.notify("epoch_begins", epoch)

    def end_epoch(self, complete: bool) -> None:
        self.span.completes_epoch = complete
        self.epoch = None
        self._cut()
        self.notify("epoch_ended")
        self.span.captured = self.slowing_captures > 0

    def turn_epoch(self, epoch: int) -> None:
        """Go on to the next epoch, in a loop that shows this only once the epoch's first step is under way."""
        if not self.in_step:
            self._cut()
        if self.epoch is not None:
            self.notify("epoch_ended")
        self.epoch = self.span.epoch = epoch
        self.notify("epoch_begins", epoch)

    def begin_step(self) -> None:
        """Start a step, unless one has begun and still waits for its batch."""
        if self.in_step and self.span.step is None:
            return
        self._cut()
        self.in_step = True
        step = self.steps_done
        if step != self._chosen_for:  # a step may begin again
            self._chosen_for = step
            self.looks.choose(self.recorder.last)
        if step < self.warmup_steps:
            self.span.warmup = True
            self.recorder.expect_warmup()
        self.notify("step_begins", step, step=step)

    def batch_done(self, batch: Any, logger_step: int | None = None) -> None:
        """Give the open step its number. A step that never gets one is only a gap between steps."""
        span = self.span
        if not self.in_step or span.step is not None:
            return
        span.step = step = self.steps_done
        self.steps_done += 1
        span.logger_step = self.last_logger_step = logger_step
        if batch is not None:
            self.notify("count_batch", batch, span, step=step)
        self.notify("batch_done", batch, step=step)

    def end_step(self) -> None:
        if self.in_step:
            self._cut()

    def _cut(self) -> None:
        span = self.span
        self.in_step = False
        self.recorder.cut(span)
        self.span = Span(None, None, self.epoch)
        if span.step is not None:
            self.notify("step_ended", span, step=span.step)
        if self.slowing_captures:
            self.span.captured = True

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Keep a block out of the step's time, and the phases that it opens out of the report."""
        with _OWN_WORK if self.recording else nullcontext():
            recorder, this_thread.recorder = this_thread.recorder, None
            try:
                yield
            finally:
                this_thread.recorder = recorder

    def open_step(self, logger_step: int | None) -> tuple[int | None, int | None]:
        """The step that is under way, and the logger's number for it. `logger_step` is the loop's present one."""
        span = self.span
        if not self.in_step:
            return None, None
        return (self.steps_done, logger_step) if span.step is None else (span.step, span.logger_step)

    @property
    def has_rows_within_rounds(self) -> bool:
        """Whether the loggers' rows come more often than rollouts do."""
        return self.logged_rows > self.ledger.rounds.begun

    @property
    def has_lost_device(self) -> bool:
        return self._device_timeline is not None and self._device_timeline not in self.recorder.listeners

    @property
    def device_ledger(self) -> Ledger | None:
        """After a fault, the times that were read before it still stand, as long as they cover most of the run."""
        if self._device_timeline is None:
            return None
        ledger = self._device_timeline.ledger
        return None if self.has_lost_device and 2 * ledger.timed.steps <= self.recorder.ledger.timed.steps else ledger

    @property
    def exposure(self) -> Exposure | None:
        return self._device_timeline.exposure if self._device_timeline and self.device_ledger else None

    @property
    def ledger(self) -> Ledger:
        """The device's ledger where there is one, and otherwise the host's."""
        return self.device_ledger or self.recorder.ledger
