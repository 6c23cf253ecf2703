"""The logger metrics of steps and phases."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_prof._phases import parent_of
from lightning_prof.collectors.base import Collector
from lightning_prof.recording.ledger import Work
from lightning_prof.recording.rows import minus
from lightning_prof.recording.timeline import Timeline

_MAX_GRADIENT_METRICS = 16


@dataclass
class PhaseMetrics(Collector):
    job = "logging phase shares"

    timeline: Timeline
    _totals: list[float] = field(default_factory=list)
    _steps: int = 0

    def add_metrics(self, metrics: dict[str, float]) -> None:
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
                metrics[f"prof/share/{path}"] = min(seconds / elapsed, 1.0)
        children = [path for path in lately if parent_of(path) == "gradient" and ever[path]] if new_steps else []
        for path in children[:_MAX_GRADIENT_METRICS]:
            metrics[f"prof/{path}_s"] = lately[path] / new_steps


@dataclass
class StepMetrics(Collector):
    job = "logging step times"

    timeline: Timeline
    batches_a_step: Callable[[], float]
    _timed: Work = field(default_factory=Work)
    _unseen: Work = field(default_factory=Work)
    _untimed: Work = field(default_factory=Work)

    def add_metrics(self, metrics: dict[str, float]) -> None:
        ledger = self.timeline.ledger
        timed, untimed = ledger.timed.since(self._timed), ledger.untimed.since(self._untimed)
        unseen_s = ledger.unseen.since(self._unseen).step_s
        self._timed, self._untimed, self._unseen = ledger.timed.copy(), ledger.untimed.copy(), ledger.unseen.copy()
        work = timed if timed.steps else untimed
        if not work.steps:
            return  # the device has not finished a step since the last call
        metrics["prof/step_time_s"] = work.step_s / work.steps
        for name, count in (("prof/samples_per_s", work.samples), ("prof/tokens_per_s", work.tokens)):
            if count and work.step_s > unseen_s:
                metrics[name] = count * self.batches_a_step() / (work.step_s - unseen_s)
