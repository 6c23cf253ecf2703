"""Shortens Python's switch interval, which is how long a thread waits for the GIL before it demands it."""

import os
import sys
import threading
from collections.abc import Iterator
from functools import partial

from lightning_prof._atomic import Step, readings_of

_ROUNDING_S = 1e-7  # Python rounds the interval down to whole microseconds
_NOTHING: Step = tuple


class _SwitchInterval:
    """It is the process's, and a fit inside a fit has a sampler of its own. So one thread at a time may shorten it."""

    def __init__(self) -> None:
        self.restore = _NOTHING  # while the interval is short, this puts it back, and runs no Python
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._usual_s = self._short_s = 0.0

    def usual_s(self) -> float:
        """The program's own."""
        found_s = sys.getswitchinterval()
        return self._usual_s if found_s == self._short_s else found_s

    def shorten(self, seconds: float) -> bool:
        """False if another thread has it short. The thread that has may call this again."""
        if self._holder != threading.get_ident() and not self._lock.acquire(blocking=False):
            return False
        self._holder = threading.get_ident()
        self._usual_s = self.usual_s()
        self.restore = partial(sys.setswitchinterval, self._usual_s + _ROUNDING_S)
        sys.setswitchinterval(min(seconds, self._usual_s) + _ROUNDING_S)
        self._short_s = sys.getswitchinterval()
        return True

    def release(self, found_s: float | None = None) -> None:
        """Undo the calling thread's `shorten`, if any. One that has called `restore` says what it had found there."""
        if self._holder != threading.get_ident():
            return
        found_s = found_s or sys.getswitchinterval()
        if found_s == self._short_s:
            self.restore()
        else:  # the program has set its own meanwhile
            sys.setswitchinterval(found_s + _ROUNDING_S)
        self.restore, self._holder, self._short_s = _NOTHING, None, 0.0
        self._lock.release()

    def restorers(self) -> Iterator[Step]:
        """Each item is `restore` as it is at that moment."""
        return readings_of(self, "restore")

    def restore_in_child(self) -> None:
        self.restore()
        self.restore, self._holder, self._short_s = _NOTHING, None, 0.0
        self._lock = threading.Lock()


switch_interval = _SwitchInterval()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=switch_interval.restore_in_child)
