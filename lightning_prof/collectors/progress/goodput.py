"""How much of the job's time went into training, and where a resumed run began."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_prof.collectors.base import Collector, Section
from lightning_prof.report.progress import Progress
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in


class Origin(NamedTuple):
    """What ties a resumed run to the one before it."""

    resumed_in: str | None = None
    folders: Sequence[str] = ()
    earlier_updates: int = 0  # before this run


@dataclass
class Goodput(Collector):
    job = "measuring goodput"

    lead: Callable[[], float]  # the job's seconds before the run's start-up
    updates: Callable[[], int]
    origin: Callable[[], Origin]
    _lead_s: float = 0.0

    def set_up(self) -> None:
        self._lead_s = self.lead()

    def section(self, times: Report) -> Section:
        progress = Progress(self._lead_s + (times.startup_s or 0.0) + times.wall_s)
        if times.stage == "fit" and not self.failed:
            origin = self.origin()
            progress.resumed_in, progress.folders = origin.resumed_in, sorted(set(origin.folders))
            progress.first_update = origin.earlier_updates
            progress.last_update = origin.earlier_updates + self.updates()
            if times.steps.timed > 0 and progress.elapsed_s > 0:
                progress.training_s = min(_training_seconds(times), times.wall_s)
                progress.goodput = progress.training_s / progress.elapsed_s
        return {"progress": progress}


def _training_seconds(report: Report) -> float:
    """Warm-up and captured steps count as usual ones, so that compiling and tracing are not taken for training."""
    phases, steps = report.phases, report.steps
    in_timed_steps = seconds_in(phases, "gradient") - seconds_in(phases, "gradient/data")
    return in_timed_steps * steps.count / steps.timed + (phases["rollout"].seconds if "rollout" in phases else 0.0)
