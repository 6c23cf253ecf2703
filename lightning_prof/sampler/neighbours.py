"""The process's other threads: which one training waits for, and which one competes with it for the GIL."""

import sys
import threading
from collections import Counter
from itertools import islice
from time import perf_counter
from typing import NamedTuple

from lightning_prof._origins import library_of
from lightning_prof._threads import own_threads
from lightning_prof.hardware.threads import cpu_seconds
from lightning_prof.sampler.kinds import kind_of_frame
from lightning_prof.sampler.stacks import Stack, read_stack

_ACTIVE_WITHIN_S = 2.0
_GIL_HOLDERS_COUNTED_EVERY_S = 0.1
_GIL_HOLDERS_SHARE_OF_A_CPU = 0.2
# However many threads there are, one look takes in those that have run most lately, and some of the rest in turn.
_LATEST_THREADS = 12
_OTHER_THREADS = 8


class _Activity(NamedTuple):
    cpu_s: float | None
    at: float  # when that figure was first seen
    native_id: int


class Awaited(NamedTuple):
    stack: Stack
    native_id: int


def _runs_users_code(stack: Stack) -> bool:
    return any(library_of(code.co_filename) is None for code in stack.codes)


def _is_telling(stack: Stack) -> bool:
    """Inductor compiles a backward graph only when it is first run."""
    is_compiling = any(kind_of_frame(code.co_filename, code.co_name) == "compile" for code in stack.codes)
    return is_compiling or _runs_users_code(stack)


def autograds_stack() -> Stack | None:
    """That of a thread which Python did not start, if it runs a gradient hook or a custom `backward`, or compiles."""
    pythons = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    pythons.update(thread.ident for thread in own_threads())
    return next(filter(_is_telling, map(read_stack, set(sys._current_frames()) - pythons)), None)


class Neighbours:
    def __init__(self, training_thread: int) -> None:
        self.gil_holder: int | None = None  # a thread that is busy in the user's code
        self._training_thread = training_thread
        self._known: dict[int, _Activity] = {}  # of every thread; the one that was read longest ago comes first
        self._activity: dict[int, _Activity] = {}  # of those in the latest look
        self._counted: tuple[float, dict[int, _Activity]] = (perf_counter(), {})
        self._turns: Counter[int] = Counter()

    def _read_clocks(self) -> float:
        now = perf_counter()
        self._list_threads(now)
        latest = sorted(self._activity, key=lambda ident: self._activity[ident].at, reverse=True)
        chosen = [ident for ident in latest if ident in self._known][:_LATEST_THREADS]
        chosen += list(islice((ident for ident in self._known if ident not in chosen), _OTHER_THREADS))
        self._activity = {}
        for ident in chosen:
            activity = self._known.pop(ident)
            cpu_s = cpu_seconds(activity.native_id)
            if cpu_s is None or cpu_s != activity.cpu_s:
                activity = _Activity(cpu_s, now, activity.native_id)
            self._known[ident] = self._activity[ident] = activity
        return now

    def _list_threads(self, now: float) -> None:
        """A new thread is read first."""
        alive = {thread.ident: thread.native_id for thread in threading.enumerate()}
        known = {ident: activity for ident, activity in self._known.items() if alive.get(ident) == activity.native_id}
        new = {}
        for ident in alive.keys() - known.keys() - {self._training_thread}:
            native_id = alive[ident]
            if ident and native_id:
                new[ident] = _Activity(None, now, native_id)
        self._known = new | known

    def awaited(self) -> Awaited | None:
        """The likeliest thread to be waited for: one that has work, in the user's code, and has run most lately."""
        now = self._read_clocks()
        candidates = {}
        for ident, activity in self._activity.items():
            stack = read_stack(ident)
            is_users, rested_s = _runs_users_code(stack), now - activity.at
            longest_rest_s = _ACTIVE_WITHIN_S if is_users else 0.0
            has_work = bool(stack.codes) and not stack.is_idle and rested_s <= longest_rest_s
            if has_work or stack.waits_for_worker:
                candidates[ident] = ((not is_users, rested_s, self._turns[ident]), stack)  # equals take turns
        chosen = min(candidates, key=lambda ident: candidates[ident][0], default=None)
        if chosen is None:
            return None
        self._turns = Counter({ident: self._turns[ident] for ident in self._activity})
        self._turns[chosen] += 1
        return Awaited(candidates[chosen][1], self._activity[chosen].native_id)

    def look_for_gil_holder(self) -> None:
        then, before = self._counted
        if perf_counter() - then < _GIL_HOLDERS_COUNTED_EVERY_S:
            return
        now = self._read_clocks()
        self._counted = (now, self._activity)
        used = {
            ident: (activity.cpu_s or 0.0) - (before[ident].cpu_s or 0.0)
            for ident, activity in self._activity.items()
            if ident in before
        }
        self.gil_holder = None
        if sum(used.values()) > _GIL_HOLDERS_SHARE_OF_A_CPU * (now - then):
            busiest = max(used, key=used.__getitem__)
            self.gil_holder = busiest if _runs_users_code(read_stack(busiest)) else None
