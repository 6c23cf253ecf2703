"""Times garbage collections, without running any Python in them.

Python runs a pending signal handler as it enters a function, and drops whatever a callback of the garbage collector
raises. So a callback that was written in Python would swallow each Ctrl-C that came during a collection. These are made
of steps in C, as `_atomic.py` describes.
"""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import getitem, itemgetter, methodcaller, sub
from typing import Any

from lightning_prof._atomic import Step, results_of

Interval = tuple[float, float]
_MAX_UNREAD = 4096


class _Moments:
    """The collector calls `getattr` of this with "start" or "stop", and that advances an iterator."""

    start = property(methodcaller("on_start"))
    stop = property(methodcaller("on_stop"))

    def __init__(self, on_start: Iterator[object], on_stop: Iterator[object]) -> None:
        self.on_start = partial(next, on_start)
        self.on_stop = partial(next, on_stop)


def _remove_callback(callback: Any) -> None:
    if callback in gc.callbacks:  # the program may have cleared them
        gc.callbacks.remove(callback)


class CollectionTimer:
    """Advances an iterator as each collection ends, on the thread that made it. `clock` must be written in C."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began = deque([clock()], maxlen=1)
        self._callback: object = None

    def beginnings(self) -> Iterator[float]:
        """Each item is the time at which the latest collection began."""
        return map(itemgetter(0), repeat(self._began))

    def durations(self) -> Iterator[float]:
        """Each item is the time since then."""
        return map(sub, iter(self._clock, None), self.beginnings())

    def start(self, on_stop: Iterator[object], on_start: Iterator[object] | None = None) -> None:
        noting = map(self._began.append, iter(self._clock, None))
        callback = partial(getattr, _Moments(zip(noting, on_start or repeat(None), strict=False), on_stop))
        self._callback = callback
        gc.callbacks.insert(0, callback)

    def stop(self) -> None:
        _remove_callback(self._callback)
        self._callback = None


class CollectionLog:
    """When collections ran. A thread cannot be seen inside one, so this tells the sampler what held its sample up."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._timer = CollectionTimer(clock)
        self._ended: deque[Interval] = deque(maxlen=_MAX_UNREAD)
        self._under_way: list[float] = []  # when it began, if there is one
        intervals = zip(self._timer.beginnings(), iter(clock, None), strict=False)
        self._on_start = map(self._under_way.append, self._timer.beginnings())
        self._on_stop = zip(map(self._ended.append, intervals), map(list.clear, repeat(self._under_way)), strict=False)

    def start(self) -> None:
        self._timer.start(self._on_stop, self._on_start)

    def stop(self) -> None:
        self._timer.stop()

    def under_way_since(self) -> float | None:
        """When the collection began that is now running a finalizer or another library's callback, if there is one."""
        return next(iter(self._under_way[:]), None)

    def take_ended(self) -> list[Interval]:
        """Those that have ended since the last call."""
        return [self._ended.popleft() for _ in range(len(self._ended))]


@contextmanager
def before_full_collections(steps: Iterator[Step]) -> Iterator[None]:
    """During the block, each full collection begins with a call of the next of `steps`."""
    details: dict[str, dict[str, int]] = {}  # as the collector gives them, by "start" and "stop"
    generations = map(itemgetter("generation"), map(itemgetter("start"), repeat(details)))
    by_generation = zip(repeat(tuple), repeat(tuple), steps, strict=False)
    calling = results_of(map(getitem, by_generation, generations))
    callbacks: list[Any] = [details.__setitem__, partial(getattr, _Moments(calling, repeat(None)))]
    gc.callbacks.extend(callbacks)
    try:
        yield
    finally:
        for callback in reversed(callbacks):
            _remove_callback(callback)


def collection_behind(due: float, woke: float, ended: list[Interval], under_way_since: float | None) -> float | None:
    """When the collection began that a sample is of; None if it is of other work.

    The sample fell due during that collection, or waited mostly for collections of which that was the longest.
    """
    if under_way_since is not None and under_way_since <= woke:
        return under_way_since
    overlaps = {}
    for began, end in ended:
        if began <= due < end:
            return began
        overlaps[began] = max(min(end, woke) - max(began, due), 0.0)
    if sum(overlaps.values()) > max(woke - due, 0.0) / 2:
        return max(overlaps, key=overlaps.__getitem__)
    return None


@contextmanager
def without_collection() -> Iterator[None]:
    """For work of ours that makes many objects, and would set off a full garbage collection for nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
