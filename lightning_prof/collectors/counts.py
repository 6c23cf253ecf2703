"""Reports what `count` has added up, and sends it to the loggers."""

from dataclasses import dataclass, field

from lightning_prof.collectors.base import Collector, Section
from lightning_prof.recording import counters
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.recorder import Recorder
from lightning_prof.report.rollouts import Count
from lightning_prof.report.schema import Report


@dataclass
class Counts(Collector):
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

    def add_metrics(self, metrics: dict[str, float]) -> None:
        totals, now = self.counters.totals(), self.recorder.last
        elapsed_s = now - (self.recorder.started if self._logged_at is None else self._logged_at)
        if elapsed_s > 0:
            for name, total in totals.items():
                metrics[f"prof/counts/{name}"] = total
                metrics[f"prof/counts/{name}_per_s"] = (total - self._logged.get(name, 0)) / elapsed_s
        self._logged, self._logged_at = totals, now

    def section(self, times: Report) -> Section:
        counts = {}
        for name, total in self.counters.totals().items():
            counts[name] = Count(total, total / times.wall_s if times.wall_s else None)
        return {"counts": counts}
