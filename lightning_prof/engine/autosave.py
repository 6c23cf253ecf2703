"""Saves the report while the run goes on, so that a job that hangs or is killed leaves one."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_prof.collectors.base import Collector

SAVE_EVERY_S = 20.0  # this much can be lost to a signal that ends the process
_FIRST_SAVE_AFTER_S = 1.0


@dataclass
class Autosave(Collector):
    job = "saving the report during the run"

    clock: Callable[[], float]
    paused_since: Callable[[], float | None]
    save: Callable[[], None]
    _began: float = 0.0
    _saved_at: float = 0.0
    _saved_pause: float | None = None

    def set_up(self) -> None:
        self._began = self._saved_at = self.clock()

    def in_background(self) -> None:
        now, since = self.clock(), self.paused_since()
        # A young run is saved each time that its age has doubled, so that a kill loses half of it at most.
        interval = min(SAVE_EVERY_S, max(self._saved_at - self._began, _FIRST_SAVE_AFTER_S))
        if since is not None:  # a hang is saved when it starts and ends, and in between at ever longer intervals
            interval = min(SAVE_EVERY_S, (now - since) / 2)
        if now - self._saved_at >= interval or self._saved_pause != since:
            self._saved_at, self._saved_pause = now, since
            self.save()
