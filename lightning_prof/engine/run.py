"""One profiled run, from set-up to the printed report."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from lightning_prof._secrets import masked
from lightning_prof.analysis.findings import add_findings
from lightning_prof.analysis.ranks.merge import summarize_rank
from lightning_prof.collectors.base import NEVER, Collector, Dispatcher, add_sections
from lightning_prof.collectors.captures.requested import RequestedCapture
from lightning_prof.collectors.hangs import HangWatch
from lightning_prof.collectors.overhead import Overhead
from lightning_prof.collectors.progress import Goodput
from lightning_prof.collectors.system import SystemFacts
from lightning_prof.collectors.times import summarize
from lightning_prof.engine import history, interlude
from lightning_prof.engine.assembly import Assembly
from lightning_prof.engine.background import Autosave, BackgroundThread, Requests
from lightning_prof.engine.config import Config, Options
from lightning_prof.engine.endings import failure_of, status_after
from lightning_prof.engine.hang_notice import HangNotice
from lightning_prof.engine.loggers import MetricWriter, ReportPublisher
from lightning_prof.engine.loop import Loop
from lightning_prof.engine.output import Output
from lightning_prof.engine.standby import Standby
from lightning_prof.engine.trackers.base import Tracker
from lightning_prof.hardware.device import open_device
from lightning_prof.hardware.host import spare_bytes
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.findings import Failure
from lightning_prof.report.requests import Process
from lightning_prof.report.schema import Report, Status
from lightning_prof.report.system import Settings
from lightning_prof.sampler.places import sources_of

clock: Callable[[], float] = time.perf_counter  # tests put a clock of their own here

_STEPS_COMPARED = 200  # the latest, between ranks
_LONG_RUN_S = 60.0
_BYTES_TO_DRAW_THE_PAGE = 300e6  # with the libraries that it loads


class Position(NamedTuple):
    step: int | None = None
    logger_step: int | None = None
    phase: str | None = None


class Run:
    """A loop's adapter calls `set_up`, `start`, `finish` and `show`, and marks steps on `timeline` in between."""

    def __init__(self, loop: Loop, requested: Sequence[Options], standby: Standby) -> None:
        self.guard = guard = standby.guard
        self.report: Report | None = None
        self.began = standby.began
        self._sampler, self.compiled_before = standby.sampler, standby.compiled_before
        self._began_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.loop = loop
        self._config = config = Config(requested, guard)
        if config.sample_stacks:  # an import may have turned the GIL on since start-up began
            standby.start_sampler()
        self.device = open_device(loop.device)
        self._startup_s: float | None = None
        self._finished = self._has_stopped = self.is_discarded = self.has_claimed = False
        self.makes_page = True
        self._collected_before = interlude.end() if loop.stage == "fit" else None
        self._earlier_collection_calls = 0
        self._times_when_published: Report | None = None

        self._dispatcher = Dispatcher(guard)
        self._notify = self._dispatcher.notify
        is_in_lockstep = loop.stage == "fit" and loop.ranks.world_size > 1
        recorder = Recorder(clock, guard, loop.stage, _STEPS_COMPARED if is_in_lockstep else 0)
        recorder.budget.is_kept = not (config.time_every_step or config.sync_device)
        self.timeline = Timeline(recorder, config.warmup_steps, self._notify)
        self.output = Output(loop.folder(config.dirpath, guard), loop.stage, loop.ranks, guard)
        self.metrics = MetricWriter(self.timeline, loop.trackers if config.logs_metrics else list, guard)
        try:
            self._dispatcher.connect(self._collectors())
        except BaseException:
            self.output.release()
            raise

    def _collectors(self) -> list[Collector]:
        loop, config, timeline, output = self.loop, self._config, self.timeline, self.output
        world_size = loop.ranks.world_size
        settings = Settings(sync_device=config.sync_device, price_per_hour=config.price_per_hour, ignore=config.ignore)
        facts = SystemFacts(
            self.device,
            world_size,
            loop,
            loop.loaders,
            loop.validation_loaders,
            loop.describe,
            settings,
            loop.precision_in_use,
        )
        hangs = HangWatch(timeline, self._sampler, loop.user_paths, loop.logger_step, world_size, self.device.is_cuda)
        assembly = Assembly(
            config, loop, timeline, self.device, self.guard, self._sampler, facts, output, self.compiled_before
        )
        requested_capture = RequestedCapture(assembly.window_for)
        background = BackgroundThread(partial(self._notify, "in_background"))
        self._publisher = ReportPublisher(self.metrics.trackers, config, facts, timeline, output, self.guard)
        return [
            Overhead(timeline.recorder, lambda: self._sampler.cpu_s + background.cpu_s, config.sync_device),
            *(subscriber(self) for subscriber in history.of_this_process.subscribers),
            facts,
            Goodput(self._join_history, loop.optimizer_steps, partial(loop.origin, output.location)),
            *assembly.collectors(),
            requested_capture,
            hangs,
            self.metrics,
            self._publisher,
            Autosave(clock, hangs.paused_since, assembly.host_room.is_running_out, self.save_running),
            HangNotice(clock, hangs.paused_since, partial(self.snapshot, "running"), output, world_size),
            Requests(output, world_size, requested_capture, self.save_running, self.guard),
            background,  # it stops first, and so is gone before the others change
        ]

    def _join_history(self) -> float:
        lead_s = history.of_this_process.run_begins(self, self.began, clock())
        return lead_s if self._collected_before is None else max(lead_s - self._collected_before.seconds, 0.0)

    def set_up(self) -> None:
        self._sampler.has_run = True
        self._notify("set_up")

    def claim_folder(self) -> None:
        """From here on the run leaves a report. Every rank makes this call."""
        self.has_claimed = True
        self.output.claim(self.loop.barrier)

    def start(self) -> None:
        self.timeline.start(self.device, self._config.sync_device, self.guard)
        self._startup_s = self.timeline.recorder.started - self.began
        with self.timeline.own_work():
            self._notify("start")
        if self._collected_before is not None:
            self.guard.call("adding the collection before this fit", self._add_collection, self._collected_before)

    def _add_collection(self, collection: interlude.Collection) -> None:
        """It and the whole of this fit are one round."""
        recorder = self.timeline.recorder
        recorder.add_earlier_time(collection.phases)
        self._earlier_collection_calls = recorder.tree.collection_calls()
        self.timeline.iteration_unit = "round"
        if recorder.counters is not None:
            recorder.counters.go_on_from(collection.counters)

    @property
    def has_started(self) -> bool:
        return self._startup_s is not None

    @property
    def is_substantial(self) -> bool:
        """Whether it is worth a report even if it was not the script's training: it is long, or W&B has had it."""
        is_long = self.has_started and clock() - self.timeline.recorder.started >= _LONG_RUN_S
        return is_long or self._times_when_published is not None

    @property
    def has_collected(self) -> bool:
        """Whether it has had a rollout of its own, after its start."""
        return self.timeline.recorder.tree.collection_calls() > self._earlier_collection_calls

    def position(self) -> Position:
        """Where the run is now."""
        if not self.timeline.recording:
            return Position()
        logger_step = self.guard.ask("reading the logger's step", self.loop.logger_step, None)
        return Position(*self.timeline.open_step(logger_step), self.timeline.recorder.current.path)

    def finish(self, error: BaseException | None, status: Status | None = None, at: Position | None = None) -> bool:
        """Stop recording and save the report, or return False if that has been done.

        With a `status`, this rank is ending early and on its own. `at` is where `error` was raised, if not here.
        """
        if self._finished:
            return False
        failure = None if error is None else self._failure(error, at or self.position())
        if failure and self.device.is_cuda and self.has_started:
            self.output.claim(None)  # ending a capture waits for the device, which may hang
            self._save(status or status_after(error), failure)
        try:
            self.stop(error)
            if error is not None:
                self.output.claim(None)
            elif not self.has_claimed and not self.is_substantial:
                self.output.withdraw()
            if self.output.is_claimed:
                history.of_this_process.reports += 1
                together = error is None and status is None
                self.guard.call("making the report", self._deliver, status or status_after(error), failure, together)
        finally:
            self.output.close()
        return True

    def _failure(self, error: BaseException, at: Position) -> Failure:
        failure = failure_of(
            error, self.loop.ranks.rank, self.guard.ask("finding the error's line", self.loop.user_paths, ())
        )
        failure.step, failure.logger_step = at.step, at.logger_step
        failure.phase = self.timeline.recorder.phase_of(error) or at.phase
        return failure

    def stop(self, error: BaseException | None) -> None:
        """Stop recording, and release all that the collectors hold."""
        self._finished = True
        try:
            self._stop_recording(error)
        finally:
            self.output.release()
            history.of_this_process.run_ends(self, clock(), self.loop.stage == "fit" and not self.is_discarded)

    def _stop_recording(self, error: BaseException | None) -> None:
        if self._has_stopped:
            return
        self._has_stopped = True
        if error is not None:
            self.metrics.wake_at = NEVER
        try:
            self._sampler.stop()
            if self.timeline.recording:
                self.guard.call("ending the last step", self.timeline.stop, error is not None, self.guard)
        finally:
            self._notify("stop", error)

    def give_up(self) -> None:
        """The adapter has lost track of the loop, and has warned of it. The report will hold the time up to here.

        Later time would go to whichever phase is open, and later warnings would only follow from this one.
        """
        was_silent, self.guard.is_silent = self.guard.is_silent, True
        try:
            self._stop_recording(RuntimeError("the loop was lost"))
        finally:
            self.guard.is_silent = was_silent

    def discard(self) -> None:
        """Stop with no report and no warning, because what was recorded was not the training."""
        self.is_discarded = self.guard.is_silent = True
        self.stop(None)
        self.output.withdraw()

    def _deliver(self, status: Status, failure: Failure | None, together: bool) -> None:
        is_starved = failure is not None and failure.out_of_memory and spare_bytes() < _BYTES_TO_DRAW_THE_PAGE
        with_page = self.makes_page and not is_starved
        self.report = self.output.save_final(self.snapshot(status, failure), together, with_page)
        if self.loop.ranks.rank == 0:
            self._notify("publish", self.report)

    def publish_early(self, tracker: Tracker) -> None:
        """Give a tracker what there is so far, because the script is about to end it."""
        if not self.has_claimed or self._finished:
            return
        if tracker.takes_files:
            self._times_when_published = self._times()
        with self.timeline.own_work():
            report = self.snapshot("finished")
            if tracker.takes_files:
                report = self.output.save_final(report, together=False)
            self._publisher.publish_to(tracker, report)

    def show(self) -> None:
        """A rank other than the first speaks only of an error of its own."""
        report = self.report
        if report is None:
            return
        if report.rank == 0 or (report.error and not report.error.is_consequence):
            self.guard.call("printing the report", self.output.show, report, history.of_this_process.is_news(report))

    def save_running(self) -> None:
        """Make the folder describe this run, in place of an earlier one."""
        if not self._finished:
            self.output.claim(self.loop.barrier)
            self._save("running")

    def _save(self, status: Status, failure: Failure | None = None) -> None:
        self.guard.call(Autosave.job, lambda: self.output.save(self.snapshot(status, failure)))

    def _times(self) -> Report:
        timeline, published = self.timeline, self._times_when_published
        if published is not None and published.steps.count == timeline.steps_done:
            return deepcopy(published)  # training was over by then, and the rest is the time that W&B took
        with timeline.recorder.lock:
            return summarize(timeline.recorder, timeline.device_ledger, timeline.recording, timeline.iteration_unit)

    def snapshot(self, status: Status, failure: Failure | None = None) -> Report:
        """The report of all that has been recorded so far, with its secrets masked."""
        report = self._times()
        report.status, report.error = status, failure
        report.stage, report.rank, report.started_at = self.loop.stage, self.loop.ranks.rank, self._began_at
        report.startup_s = clock() - self.began if self._startup_s is None else self._startup_s
        report.saved_at, report.process = time.time(), Process(socket.gethostname(), os.getpid())
        add_sections(report, self._dispatcher.sections(report))
        if report.timeline == "device" and self.timeline.has_lost_device:
            report.unmeasured["device_s"] = (
                f"CUDA events could be read for {self.timeline.ledger.timed.steps} steps only"
            )
        if self._config.why_not_sampled is not None:
            report.unmeasured["lines"] = self._config.why_not_sampled
        report.artifacts = list(self.output.artifacts)
        report.warnings = [message[:500] for message in list(self.guard.warnings.values())]
        report.ranks = [summarize_rank(report)]
        add_findings(report)
        report.sources |= sources_of(finding.place for finding in report.findings)
        return masked(report)
