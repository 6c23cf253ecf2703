"""What a tracker is, and the row of metrics that it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_prof._storage import Folder
from lightning_prof.collectors.base import Metrics, Ratio
from lightning_prof.hooks.installer import Hook
from lightning_prof.report.schema import Report


@dataclass(frozen=True)
class MetricRow:
    """The metrics of the time since the row before."""

    metrics: Metrics
    step: int | None
    rounds: int  # how many rounds of rollout and updates had begun

    def after(self, earlier: "MetricRow | None") -> "MetricRow":
        """One row for the time of both."""
        if earlier is None:
            return self
        metrics = earlier.metrics | self.metrics
        for key, value in self.metrics.items():
            before = earlier.metrics.get(key)
            if isinstance(before, Ratio) and isinstance(value, Ratio):
                metrics[key] = Ratio(before.amount + value.amount, before.per + value.per)
        return replace(self, metrics=metrics)

    def numbers(self) -> dict[str, float]:
        """The metrics as they are logged."""
        numbers = {}
        for key, value in self.metrics.items():
            numbers[key] = value.amount / value.per if isinstance(value, Ratio) else value
        return numbers


class Tracker:
    """One of the user's loggers, runs or event files. A subclass overrides what its tracker can take.

    It needs no `try`: a fault is one warning, and leaves the other trackers as they are.
    """

    name: str  # in a warning
    takes_config = takes_files = False

    @property
    def has_open_row(self) -> bool:
        """Whether the latest metrics still wait for a row of the user's, so that the next ones will join them."""
        return False

    def endings(self) -> tuple[object, Sequence[Hook]]:
        """An object, and the hooks on its methods after which the tracker takes no report."""
        return None, ()

    def write(self, row: MetricRow) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Store what has been written, in a loop with no Trainer to see to that."""

    def describe(self, config: dict[str, Any]) -> None:
        """Take the hardware, the versions and the experiment's config, if it `takes_config`."""

    def publish(self, report: Report, step: int | None) -> None:
        """Take the final report. `step` is the loop's last."""

    def upload(self, report: Report, folder: Folder) -> None:
        """Take the report's files, if it `takes_files`."""
