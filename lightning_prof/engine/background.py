"""The thread that runs the collectors' small jobs. The sampler has its own, so that no job makes it late."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, repeat

from lightning_prof._threads import OwnThread, stay_unlisted
from lightning_prof.collectors.base import Collector

PAUSE_S = 1.0  # each round holds the training thread up a little
_QUICK_ROUNDS = (25, 0.4)  # a short run needs its readings sooner: how many, and their share of the pause
_LONGEST_JOB_S = 60.0


@dataclass
class BackgroundThread(Collector):
    job = "the background thread"

    run_jobs: Callable[[], None]
    _stopping: threading.Event = field(default_factory=threading.Event)
    _thread: OwnThread | None = None

    def set_up(self) -> None:
        self._thread = OwnThread("background", self._repeat)

    def _repeat(self) -> None:
        rounds, share = _QUICK_ROUNDS
        for pause_s in chain(repeat(share * PAUSE_S, rounds), repeat(PAUSE_S)):
            if self._stopping.wait(pause_s):
                return
            self.run_jobs()
            stay_unlisted()

    def stop(self, error: BaseException | None) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(_LONGEST_JOB_S)
