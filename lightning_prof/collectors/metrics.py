"""The logger metrics of steps, phases and counters, and the counters' section of the report."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_prof._phases import parent_of
from lightning_prof.collectors.base import Collector, Metrics, Ratio, Section
from lightning_prof.recording import counters
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.ledger import Work
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.timeline import Timeline
from lightning_prof.recording.tree import minus
from lightning_prof.report.rollouts import Count
from lightning_prof.report.schema import Report

_MAX_GRADIENT_METRICS = 16


@dataclass
class PhaseMetrics(Collector):
    """Sends the phases' shares, and the parts of a step, to the loggers."""

    job = "logging phase shares"

    timeline: Timeline
    _totals: list[float] = field(default_factory=list)
    _steps: int = 0

    def add_metrics(self, metrics: Metrics) -> None:
        ledger, tree = self.timeline.ledger, self.timeline.recorder.tree
        totals, steps = ledger.totals(), ledger.timed.steps + ledger.untimed.steps - ledger.warmup_steps
        row, new_steps = minus(totals, self._totals), steps - self._steps
        elapsed = sum(row)
        if not elapsed:
            return
        self._totals, self._steps = totals, steps
        ever, lately = tree.with_children(totals), tree.with_children(row)
        for path, seconds in lately.items():
            if "/" not in path and ever[path]:
                metrics[f"prof/share/{path}"] = Ratio(min(seconds, elapsed), elapsed)
        children = [path for path in lately if parent_of(path) == "gradient" and ever[path]] if new_steps else []
        for path in children[:_MAX_GRADIENT_METRICS]:
            metrics[f"prof/{path}_s"] = Ratio(lately[path], new_steps)


@dataclass
class StepMetrics(Collector):
    """Sends the step time to the loggers."""

    job = "logging step times"

    timeline: Timeline
    batches_a_step: Callable[[], float]
    _timed: Work = field(default_factory=Work)
    _unseen: Work = field(default_factory=Work)
    _untimed: Work = field(default_factory=Work)

    def add_metrics(self, metrics: Metrics) -> None:
        ledger = self.timeline.ledger
        timed, untimed = ledger.timed.since(self._timed), ledger.untimed.since(self._untimed)
        unseen_s = ledger.unseen.since(self._unseen).step_s
        self._timed, self._untimed, self._unseen = ledger.timed.copy(), ledger.untimed.copy(), ledger.unseen.copy()
        work = timed if timed.steps else untimed
        if not work.steps:
            return  # the device has not finished a step since the last call
        metrics["prof/step_time_s"] = Ratio(work.step_s, work.steps)
        for name, count in (("prof/samples_per_s", work.samples), ("prof/tokens_per_s", work.tokens)):
            if count and work.step_s > unseen_s:
                metrics[name] = Ratio(count * self.batches_a_step(), work.step_s - unseen_s)


@dataclass
class Counts(Collector):
    """Reports what `count` has added up, and sends it to the loggers."""

    job = "counting"

    recorder: Recorder
    counters: Counters
    _logged: dict[str, float] = field(default_factory=dict)
    _logged_at: float | None = None

    def start(self) -> None:
        self.recorder.counters = self.counters
        counters.recording.append(self.counters)

    def stop(self, error: BaseException | None) -> None:
        self.recorder.counters = None
        if self.counters in counters.recording:
            counters.recording.remove(self.counters)

    def add_metrics(self, metrics: Metrics) -> None:
        totals, now = self.counters.totals(), self.recorder.last
        elapsed_s = now - (self.recorder.started if self._logged_at is None else self._logged_at)
        if elapsed_s > 0:
            for name, total in totals.items():
                metrics[f"prof/counts/{name}"] = total
                metrics[f"prof/counts/{name}_per_s"] = Ratio(total - self._logged.get(name, 0), elapsed_s)
        self._logged, self._logged_at = totals, now

    def section(self, times: Report) -> Section:
        counts = {}
        for name, total in self.counters.totals().items():
            counts[name] = Count(total, total / times.wall_s if times.wall_s else None)
        return {"counts": counts}
