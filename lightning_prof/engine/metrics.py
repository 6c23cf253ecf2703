"""Sends the collectors' metrics to the loop's loggers, and times their writes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from lightning_prof._errors import Guard
from lightning_prof._patches import Patches
from lightning_prof._secrets import masked
from lightning_prof.collectors.base import NEVER, Collector
from lightning_prof.engine.loop import Logger
from lightning_prof.hooks.installer import attach_to, bound, wrapping
from lightning_prof.hooks.lightning import LOGGER_WRITES
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.marks import automatic_phase


def time_loggers(loggers: Iterable[object], patches: Patches, guard: Guard) -> None:
    """File each logger's writes under `logging`, whoever makes them. One of the user's own may have no `save`."""
    for logger in loggers:
        writes = [hook for hook in LOGGER_WRITES if hasattr(logger, hook.name.rpartition(".")[2])]
        timing = wrapping(automatic_phase(f"logging/{type(logger).__name__}"))
        attach_to(logger, bound(writes, timing), patches, guard)


@dataclass
class MetricWriter(Collector):
    job = "logging metrics"
    wake_at = NEVER

    notify: Callable[..., None]
    loggers: Callable[[], Sequence[Logger]]
    guard: Guard

    def write_after_step(self) -> None:
        self.wake_at = 0

    @property
    def is_due(self) -> bool:
        return self.wake_at == 0

    def step_ended(self, span: Span) -> None:
        self.wake_at = NEVER
        self.write(span.logger_step)

    def write(self, logger_step: int | None) -> None:
        loggers = self.loggers()
        if not loggers:
            return
        metrics: dict[str, float] = {}
        self.notify("add_metrics", metrics)
        for logger in loggers:
            job = f"sending metrics to {type(logger).__name__}"
            if metrics and job not in self.guard.warnings:
                self.guard.call(job, logger.log_metrics, dict(masked(metrics)), logger_step)
