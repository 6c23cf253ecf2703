"""What a run sends to the loop's trackers: its metrics as it goes, and its final report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof._patches import Patches
from lightning_prof._secrets import masked
from lightning_prof._switches import switch
from lightning_prof.collectors.base import NEVER, Collector, Metrics
from lightning_prof.collectors.system import SystemFacts
from lightning_prof.engine.config import Config
from lightning_prof.engine.output import Output
from lightning_prof.engine.trackers.base import MetricRow, Tracker
from lightning_prof.hooks.installer import attach_to, bound, wrapping
from lightning_prof.hooks.lightning import LOGGER_WRITES
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.marks import automatic_phase
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.schema import Report


def time_loggers(loggers: Iterable[object], patches: Patches, guard: Guard) -> None:
    """File each logger's writes under `logging`, whoever makes them. One of the user's own may have no `save`."""
    for logger in loggers:
        writes = [hook for hook in LOGGER_WRITES if hasattr(logger, hook.name.rpartition(".")[2])]
        timing = wrapping(automatic_phase(f"logging/{type(logger).__name__}"))
        attach_to(logger, bound(writes, timing), patches, guard)


def metrics_job(tracker: Tracker) -> str:
    return f"sending metrics to {tracker.name}"


@dataclass
class MetricWriter(Collector):
    """Sends the collectors' metrics to the loop's trackers."""

    job = "logging metrics"
    _wake_at = NEVER

    timeline: Timeline
    trackers: Callable[[], Sequence[Tracker]]
    guard: Guard
    _steps_written: int = 0
    _shown_names: dict[str, str] = field(default_factory=dict)  # with their secrets masked

    def write_after_step(self) -> None:
        self.wake_at = 0

    @property
    def is_due(self) -> bool:
        return self.wake_at == 0

    def step_ended(self, span: Span) -> None:
        self.wake_at = NEVER
        self._write(span.logger_step)

    def catch_up(self) -> None:
        """Write now, if a step has been taken since the last write."""
        if self.timeline.steps_done > self._steps_written:
            self._write(self.timeline.last_logger_step)

    def flush(self) -> None:
        for tracker in self.trackers():
            self.guard.call(metrics_job(tracker), tracker.flush)

    def _write(self, logger_step: int | None) -> None:
        timeline, trackers = self.timeline, self.trackers()
        if not trackers:
            return
        self._steps_written = timeline.steps_done
        if not all(tracker.has_open_row for tracker in trackers):
            timeline.logged_rows += 1
        metrics: Metrics = {}
        timeline.notify("add_metrics", metrics)
        row = MetricRow(self._with_masked_names(metrics), logger_step, timeline.ledger.rounds.begun)
        for tracker in trackers:
            if metrics and metrics_job(tracker) not in self.guard.warnings:
                self.guard.call(metrics_job(tracker), tracker.write, row)

    def _with_masked_names(self, metrics: Metrics) -> Metrics:
        """Masking takes as long as a logger's write, so it is done only when a row has a new name."""
        if not metrics.keys() <= self._shown_names.keys():
            names = dict.fromkeys([*self._shown_names, *metrics])
            self._shown_names = dict(zip(names, masked(names), strict=True))
        return {self._shown_names[name]: value for name, value in metrics.items()}


@dataclass
class ReportPublisher(Collector):
    """Hands the final report to each of the loop's trackers. It never ends a tracker's run."""

    job = "sending the report"

    trackers: Callable[[], Sequence[Tracker]]
    config: Config
    facts: SystemFacts
    timeline: Timeline
    output: Output
    guard: Guard

    def start(self) -> None:
        """The config goes first, so that a run that is killed has it too."""
        for tracker in self.trackers():
            self._guarded(tracker, self._describe)

    def publish(self, report: Report) -> None:
        for tracker in self.trackers():
            self.publish_to(tracker, report)

    def publish_to(self, tracker: Tracker, report: Report) -> None:
        self._guarded(tracker, self._send, report)

    def _guarded(self, tracker: Tracker, action: Callable[..., None], *args: Any) -> None:
        """A tracker that has refused the metrics is still offered the report, but gives no second warning."""
        guard = Guard(is_silent=True) if metrics_job(tracker) in self.guard.warnings else self.guard
        guard.call(f"sending the report to {tracker.name}", action, tracker, *args)

    def _describe(self, tracker: Tracker) -> None:
        if tracker.takes_config:
            experiment = {"experiment": self.config.experiment} if self.config.experiment else {}
            tracker.describe(masked({"system": asdict(self.facts.system), **experiment}))

    def _send(self, tracker: Tracker, report: Report) -> None:
        self._describe(tracker)  # more may be known by now
        tracker.publish(report, self.timeline.last_logger_step)
        if tracker.takes_files and self.config.upload_artifacts and switch("LIGHTNING_PROF_UPLOAD") is not False:
            tracker.upload(report, self.output.folder)
