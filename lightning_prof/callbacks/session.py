"""One Trainer call's profiling: its life from set-up to the printed report, and its steps and epochs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime, timezone
from typing import Any

from lightning.pytorch import Trainer

import lightning_prof
from lightning_prof._errors import Guard
from lightning_prof._phases import OWN_WORK, STAGE_PHASE
from lightning_prof.analysis.findings import find
from lightning_prof.analysis.merge import summarize_rank
from lightning_prof.callbacks.failure import describe_failure, status_after
from lightning_prof.callbacks.options import SharedOptions
from lightning_prof.callbacks.output import Output
from lightning_prof.callbacks.phase_ranges import PhaseRanges
from lightning_prof.callbacks.probe import Probe
from lightning_prof.callbacks.standard_tools import standard_tools
from lightning_prof.callbacks.summary import summarize
from lightning_prof.callbacks.tool import Tool
from lightning_prof.callbacks.toolbox import Toolbox
from lightning_prof.hardware.device import CudaDevice, open_device
from lightning_prof.recording.device_timeline import DeviceTimeline, DeviceWait
from lightning_prof.recording.ledger import Ledger, Span
from lightning_prof.recording.marks import Mark, this_thread
from lightning_prof.recording.recorder import Recorder
from lightning_prof.report.schema import Report, Status
from lightning_prof.report.sections import Failure

clock: Callable[[], float] = time.perf_counter  # tests put a clock of their own here

_STEPS_COMPARED = 200  # the latest, between ranks
_OWN_WORK = Mark(OWN_WORK, automatic=True)


class Session:
    def __init__(self, trainer: Trainer, options: SharedOptions, callbacks: Sequence[Any]) -> None:
        assert trainer.state.fn is not None
        self.trainer: Any = trainer  # Lightning sets many of its attributes from outside the class
        self.module = trainer.lightning_module
        self.stage: str = trainer.state.fn.value
        self.options = options
        self.callbacks = callbacks
        self.guard = Guard()
        self.clock = clock
        self.device = open_device(trainer.strategy.root_device)
        self.probe = Probe(self)
        self.output = Output(trainer, self.stage, options.dirpath, self.guard)
        self.recorder = Recorder(clock, self.guard, self.stage)  # replaced at the start; this one times set-up
        self.recording = False
        self.span = Span()
        self.steps_done = 0
        self.last_logger_step: int | None = None
        self.in_step = False
        self.slowing_captures = 0
        self.nvtx = PhaseRanges(self)
        self.tools = Toolbox(self.guard)
        self._began = clock()
        self._began_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._startup_s: float | None = None
        self._device_wait = DeviceWait(self.device)
        self._timeline: DeviceTimeline | None = None
        self._epoch: int | None = None
        self._log_after_step = False
        self._logs = bool(trainer.loggers) and trainer.is_global_zero
        self._outer_recorder: Recorder | None = None
        self._report: Report | None = None
        self._finished = False

    # The run

    def open(self, tools: list[Tool]) -> None:
        self.tools.add([self.nvtx, *tools, *standard_tools(self)])
        self.probe.install()
        self.tools.tell("set_up")

    def start(self) -> None:
        if self._startup_s is not None:
            return
        self.output.make_room(together=True)
        in_lockstep = self.stage == "fit" and self.trainer.world_size > 1
        self.recorder = Recorder(self.clock, self.guard, self.stage, _STEPS_COMPARED if in_lockstep else 0)
        self._startup_s = self.recorder.started - self._began
        if self.options.sync_device:
            self.recorder.listen(self._device_wait)
        self.guard.call(DeviceTimeline.job, self._start_device_timeline)
        self.nvtx.end_set_up()
        self._outer_recorder, this_thread.recorder = this_thread.recorder, self.recorder
        self.recording = True
        self.guard.call("timing loggers, loaders and epochs", self.probe.wrap_methods)
        self.span.captured = self.slowing_captures > 0
        with self.own_work():
            self.tools.tell("start")
        if self.stage != "fit":
            self.recorder.enter(Mark(STAGE_PHASE[self.stage], automatic=True))
            self.begin_epoch(0)

    def _start_device_timeline(self) -> None:
        if isinstance(self.device, CudaDevice):
            self._timeline = DeviceTimeline(self.device, self.recorder)
            self.recorder.listen(self._timeline)

    def finish(self, error: BaseException | None) -> None:
        """Stop recording, and save the report."""
        self._finish(error, status_after(error), together=error is None)

    def abandon(self) -> None:
        """End a run whose Trainer has gone on to another stage."""
        self._finish(None, "finished" if self._epoch is None else "interrupted", together=False)
        self.close()

    def _finish(self, error: BaseException | None, status: Status, together: bool) -> None:
        if self._finished:
            return
        self._finished = True
        started = self._startup_s is not None
        failure = None if error is None else describe_failure(error, self)
        try:
            if started:
                self.guard.call("ending the last step", self._stop_recording, error)
            elif error is not None:
                self.output.make_room(together=False)
        finally:
            self.recording = False
            if this_thread.recorder is self.recorder:
                this_thread.recorder = self._outer_recorder
            self.tools.tell("stop", error)
            self.probe.unwrap_methods()
        if started or error is not None:
            self.guard.call("making the report", self._deliver, status, failure, together)

    def _stop_recording(self, error: BaseException | None) -> None:
        if error is not None:
            self._log_after_step = False
            self.recorder.unlisten(self._device_wait)  # the device may be what hangs
        self.end_step()
        self.recorder.close_all(failed=error is not None)
        self.span.completes_epoch = error is None and self.stage != "fit"
        self._cut()
        self._epoch = self.span.epoch = None
        self._cut()
        timeline = self._timeline
        if timeline and self.device_ledger and not self.guard.call(timeline.job, timeline.finish, error is not None):
            self._timeline = None

    def _deliver(self, status: Status, failure: Failure | None, together: bool) -> None:
        report = self._report = self.output.save_final(self.snapshot(status, failure), together)
        to_parent = self.trainer.local_rank == 0 and self.probe.runs_in_child_process()
        public = lightning_prof.Report(**vars(report))
        for callback in self.callbacks:
            callback._handoff.send(public, to_parent)
        if self.trainer.is_global_zero:
            self.tools.tell("publish", report)

    def close(self) -> None:
        """Give the Trainer its own profiler back, and print the report, now that the progress bar is gone."""
        self._finish(None, "finished", together=False)
        self.probe.remove()
        self.callbacks[0]._session = None
        report, self._report = self._report, None
        if report is not None and (self.trainer.is_global_zero or report.status == "failed"):
            self.guard.call("printing the report", self.output.show, report)

    # Epochs and steps

    def begin_epoch(self, epoch: int) -> None:
        self._cut()
        self._epoch = self.span.epoch = epoch
        self.tools.tell("epoch_begins", epoch)

    def end_epoch(self, complete: bool) -> None:
        self.span.completes_epoch = complete
        self._epoch = None
        self._cut()
        self.tools.tell("epoch_ended")
        self.span.captured = self.slowing_captures > 0

    def begin_step(self) -> None:
        """Start a step, unless one has begun and still waits for its batch."""
        if self.in_step and self.span.step is None:
            return
        self._cut()
        self.in_step = True
        step = self.steps_done
        if step < self.options.warmup_steps:
            self.span.warmup = True
            self.recorder.expect_warmup()
        if step >= self.tools.step_bounds_due:
            self.tools.tell_awake(step, "step_begins", step)

    def batch_done(self, batch: Any, logger_step: int | None = None, lightning_logs: bool = False) -> None:
        span = self.span
        if not self.in_step or span.step is not None:
            return
        span.step = self.steps_done
        self.steps_done += 1
        span.logger_step = self.last_logger_step = logger_step
        self._log_after_step = lightning_logs and self._logs
        self.tools.tell_awake(span.step, "batch_done", batch)

    def end_step(self) -> None:
        if self.in_step:
            self._cut()

    def _cut(self) -> None:
        span = self.span
        self.in_step = False
        self.recorder.cut(span)
        self.span = Span(None, None, self._epoch)
        if span.step is not None:
            if span.step >= self.tools.step_bounds_due:
                self.tools.tell_awake(span.step, "step_ended", span)
            if self._log_after_step:
                self._log_after_step = False
                self._log_metrics(span.logger_step)
        if self.slowing_captures:
            self.span.captured = True

    def _log_metrics(self, logger_step: int | None) -> None:
        metrics: dict[str, float] = {}
        self.tools.tell("add_metrics", metrics)
        for logger in self.trainer.loggers if metrics else ():
            if (job := f"sending metrics to {type(logger).__name__}") not in self.guard.warnings:
                self.guard.call(job, logger.log_metrics, dict(metrics), logger_step)

    # For tools

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Keep a block out of the step's time, and the phases that it opens out of the report."""
        with _OWN_WORK if self.recording else nullcontext():
            recorder, this_thread.recorder = this_thread.recorder, None
            try:
                yield
            finally:
                this_thread.recorder = recorder

    def open_step(self) -> tuple[int | None, int | None]:
        """The step that is under way, and the logger's number for it."""
        span = self.span
        if not self.in_step:
            return None, None
        return (self.steps_done, self.probe.logger_step()) if span.step is None else (span.step, span.logger_step)

    @property
    def device_ledger(self) -> Ledger | None:
        timeline = self._timeline
        return timeline.ledger if timeline is not None and timeline in self.recorder.listeners else None

    @property
    def ledger(self) -> Ledger:
        """The ledger of the report's timeline."""
        return self.device_ledger or self.recorder.ledger

    def snapshot(self, status: Status, failure: Failure | None = None) -> Report:
        """The report of all that has been recorded so far."""
        with self.recorder.lock:
            report = summarize(self.recorder, self.device_ledger, running=self.recording)
        report.status, report.error = status, failure
        report.stage, report.rank = self.stage, self.trainer.global_rank  # type: ignore[assignment]
        report.started_at = self._began_at
        report.startup_s = self.clock() - self._began if self._startup_s is None else self._startup_s
        self.tools.tell("describe", report)
        report.artifacts = list(self.output.artifacts)
        report.warnings = [message[:500] for message in list(self.guard.warnings.values())]
        report.ranks = [summarize_rank(report)]
        report.findings = find(report)
        return report
