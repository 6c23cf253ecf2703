"""Saves the report while the run goes on, so that a job that hangs or is killed leaves one."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_prof.collectors.base import Collector

SAVE_EVERY_S = 60.0


@dataclass
class Autosave(Collector):
    job = "saving the report during the run"

    clock: Callable[[], float]
    seconds_stuck: Callable[[], float | None]
    save: Callable[[], None]
    _saved_at: float = 0.0
    _was_stuck: bool = False

    def set_up(self) -> None:
        self._saved_at = self.clock()

    def in_background(self) -> None:
        now, stuck_s = self.clock(), self.seconds_stuck()
        # A hang is saved when it starts and ends, and in between at ever longer intervals.
        interval = SAVE_EVERY_S if stuck_s is None else min(SAVE_EVERY_S, stuck_s / 2)
        if now - self._saved_at >= interval or self._was_stuck != (stuck_s is not None):
            self._saved_at, self._was_stuck = now, stuck_s is not None
            self.save()
