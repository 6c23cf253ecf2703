"""The run's one background thread."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_prof.collectors.base import Collector

_LONGEST_JOB_S = 60.0


@dataclass
class BackgroundThread(Collector):
    job = "the background thread"

    run_jobs: Callable[[], None]
    pause_s: Callable[[], float]
    _stopping: threading.Event = field(default_factory=threading.Event)
    _thread: threading.Thread | None = None

    def set_up(self) -> None:
        thread = threading.Thread(target=self._repeat, name="lightning_prof", daemon=True)
        thread.start()
        self._thread = thread

    def _repeat(self) -> None:
        while not self._stopping.wait(self.pause_s()):
            self.run_jobs()

    def stop(self, error: BaseException | None) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(timeout=_LONGEST_JOB_S)
