"""Passes a run's events on to its collectors, and keeps their faults away from training."""

from collections.abc import Callable, Sequence

from lightning_prof._errors import Guard
from lightning_prof.collectors.base import NEVER, Collector

_EVENTS = [name for name, value in vars(Collector).items() if callable(value) and not name.startswith("_")]
_EVEN_AFTER_A_FAULT = ("stop", "describe", "publish")


class Dispatcher:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._followers: dict[str, list[tuple[Collector, Callable[..., object]]]] = {}

    def connect(self, collectors: Sequence[Collector]) -> None:
        """They are notified in this order, and stopped in the reverse."""
        for event in _EVENTS:
            overriding = [one for one in collectors if getattr(type(one), event) is not getattr(Collector, event)]
            self._followers[event] = [(one, getattr(one, event)) for one in overriding]
        self._followers["stop"].reverse()

    def notify(self, event: str, *args: object, step: float = NEVER) -> None:
        """Call each collector's method of that name. An event of a `step` skips those that sleep through it."""
        for collector, method in self._followers[event]:
            if step < collector.wake_at or (collector.failed and event not in _EVEN_AFTER_A_FAULT):
                continue
            if not self._guard.call(collector.job, method, *args):
                collector.failed, collector.why_skipped = True, self._guard.skipped.get(collector.job)
                self._guard.call(collector.job, collector.give_up)
