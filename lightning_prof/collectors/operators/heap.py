"""Keeps the record from raising the process's peak of memory.

The profiler's events are small and stay. glibc puts them right beside the blocks of large tensors, and such a block is
then a few bytes too short to be aligned for the next tensor of its size. A loop over large temporary tensors could so
take gigabytes, all of it free.
"""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from lightning_prof._threads import OwnThread
from lightning_prof.hardware.host import HostCounters, release_free_heap

_PAUSE_S = 0.01
_GROWTH_BYTES = 32e6


@contextmanager
def releasing_free_memory() -> Iterator[None]:
    """During the block, free memory goes back to the system whenever the process has grown."""
    running = threading.Lock()  # unlike an Event, a forked child can always let go of it
    running.acquire()

    def watch() -> None:
        with closing(HostCounters()) as counters:
            level = counters.read().resident
            while not running.acquire(timeout=_PAUSE_S):
                if counters.read().resident > level + _GROWTH_BYTES:
                    release_free_heap()
                    level = counters.read().resident

    thread = OwnThread("heap", watch)
    try:
        yield
    finally:
        running.release()
        thread.join()
