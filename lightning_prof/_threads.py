"""The profiler's own threads, which the program does not meet."""

import _thread
import os
import signal
import threading
from collections.abc import Callable

_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")  # faulthandler must still hear of these
_running: set["OwnThread"] = set()


class OwnThread:
    """A daemon thread that `threading` does not list, since a script may join or count all that it lists.

    It takes no signal. So the script's signals go where they would without it, and a write to a closed pipe is an
    error even where the script has given SIGPIPE its default action.
    """

    def __init__(self, name: str, work: Callable[[], object]) -> None:
        """The thread starts at once."""
        self.name = name
        self._work = work
        self._process = os.getpid()
        self._alive = _thread.allocate_lock()
        self._alive.acquire()
        self.ident: int | None = None
        _running.add(self)
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # the process may have no more threads
            _running.discard(self)
            raise

    def _run(self) -> None:
        self.ident = _thread.get_ident()
        try:
            if hasattr(signal, "pthread_sigmask"):
                faults = {getattr(signal, name) for name in _FAULTS}
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
            self._work()
        finally:
            stay_unlisted()
            _running.discard(self)
            self._alive.release()

    def join(self, timeout_s: float = -1) -> None:
        """A forked child has none of its parent's threads, and does not wait."""
        if os.getpid() == self._process and self._alive.acquire(timeout=timeout_s):
            self._alive.release()


def stay_unlisted() -> None:
    """Call this on an `OwnThread` after a library's code. `logging`, for one, makes `threading` list the thread."""
    vars(threading).get("_active", {}).pop(_thread.get_ident(), None)


def own_threads() -> list[OwnThread]:
    return list(_running)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
