"""Follows the memory of worker processes, and tells a copy of forked pages from memory that they allocate."""

import time
from threading import Lock
from typing import NamedTuple

from lightning_prof.analysis.trends import sparse_steady_growth
from lightning_prof.collectors.memory.peaks import Readings
from lightning_prof.hardware.host import WorkerReading, read_workers

_LEAST_LIFE = 0.6  # of the run; a worker that is replaced each epoch gives its memory back
_RISE_BYTES = 1e6
_LEAST_SHARED_BYTES = 16e6  # a spawned worker shares nothing, and a forked one at least torch's own memory
_LEAST_COPY_BYTES = 64e6
_WAITING_IN_ALL_S = 0.5  # the most that the training thread spends on readings of its own


class Added(NamedTuple):
    """Memory that workers have come to hold alone."""

    workers: int = 0
    bytes: int = 0
    shared_bytes: int | None = None  # where they got it by copying forked pages: how much they still share
    bytes_per_step: float = 0.0


class _Point(NamedTuple):
    step: int
    own: int
    anonymous: int
    private: int


class WorkerMemory:
    """The workers' peak and growth.

    A reading is slow, as the system walks each worker's pages. Readings are frequent only while the workers grow.
    """

    def __init__(self) -> None:
        self.peak = 0
        self.most_copied = Added()
        self._is_rising = False
        self._are_replaced = False
        self._histories: dict[int, Readings[_Point]] = {}  # by process id
        self._inherited: dict[int, int] = {}  # about how much each began with, if it was forked
        self._parent_bytes = 0
        self._lock = Lock()
        self._began = time.monotonic()
        self._due = self._began
        self._read_at = 0.0
        self._cost_s = 0.0  # of the latest reading
        self._waited_s = 0.0  # by the training thread

    def note_parent(self, anonymous_bytes: int) -> None:
        self._parent_bytes = anonymous_bytes

    def wants_reading(self) -> bool:
        """Whether the training thread should read: a short run ends before the background thread has read enough."""
        if not self._is_rising or self._are_replaced:
            return False
        if self._waited_s + self._cost_s >= _WAITING_IN_ALL_S:
            return False
        return time.monotonic() > self._read_at + max(0.1, 5 * self._cost_s)

    def read_now(self, step: int) -> None:
        began = time.monotonic()
        self._read(step)
        self._waited_s += time.monotonic() - began

    def read_if_due(self, step: int) -> None:
        if time.monotonic() >= self._due:
            self._read(step)

    def _read(self, step: int) -> None:
        began = time.monotonic()
        readings = read_workers()
        now = time.monotonic()
        with self._lock:
            self.peak = max(self.peak, sum(reading.private for reading in readings.values()))
            if any(pid not in readings for pid in self._inherited):
                self._are_replaced = True  # new workers always grow at first
            self._note_copies(readings)
            is_rising = self._extend_histories(readings, step)
        cost = now - began
        self._is_rising = is_rising
        self._read_at = now
        self._cost_s = cost
        pause = 200 * cost
        if is_rising:
            pause = min(pause, max(10 * cost, (now - self._began) / 24))
        self._due = began + max(0.25, pause)

    def _extend_histories(self, readings: dict[int, WorkerReading], step: int) -> bool:
        """Add each reading to its worker's history, and return whether any worker is growing."""
        is_rising = False
        for pid, reading in readings.items():
            history = self._histories.setdefault(pid, Readings())
            is_new_step = not history.points or step > history.points[-1].step
            if reading.anonymous and is_new_step:
                own = _own(reading)
                if _is_rising(history.points, own):
                    is_rising = True
                history.add(_Point(step, own, reading.anonymous, reading.private))
            elif self._is_rising:  # this reading tells nothing new
                is_rising = True
        for pid, history in list(self._histories.items()):
            if pid not in readings and not _has_lasted(history, step):
                del self._histories[pid]
        return is_rising

    def _note_copies(self, readings: dict[int, WorkerReading]) -> None:
        """Tell from a single reading how much the workers have copied: a copy can be complete before the first step."""
        self._inherited = {pid: self._inherited.get(pid, self._parent_bytes) for pid in readings}
        workers = copied_in_all = shared_in_all = 0
        for pid, reading in readings.items():
            shared = reading.anonymous - reading.private
            allocated = max(reading.anonymous - self._inherited[pid], 0)
            copied = _own(reading) - allocated
            if shared > _LEAST_SHARED_BYTES and copied > _LEAST_COPY_BYTES:
                workers += 1
                copied_in_all += copied
                shared_in_all += shared
        if copied_in_all > self.most_copied.bytes:
            self.most_copied = Added(workers, copied_in_all, shared_in_all)

    def growth(self, first_steady_step: int, steps: int) -> Added | None:
        """What the workers that grow steadily have added; None if there are none."""
        with self._lock:
            lasting = [list(history.points) for history in self._histories.values() if _has_lasted(history, steps)]
        workers = grown = allocated = shared = 0
        rate = 0.0
        for all_points in lasting:
            points = [point for point in all_points if point.step >= first_steady_step]
            slope = sparse_steady_growth([(point.step, point.own) for point in points])
            if not slope:
                continue
            first, last = points[0], points[-1]
            workers += 1
            rate += slope
            grown += last.own - first.own
            allocated += last.anonymous - first.anonymous
            shared += max(last.anonymous - last.private, 0)
        if not workers:
            return None
        # A copied page takes the place of a shared one, so the worker's resident memory stays as it was.
        is_copying = allocated < grown / 2
        return Added(workers, grown, shared if is_copying else None, rate)


def _own(reading: WorkerReading) -> int:
    """Its private memory less mapped files, whose pages count as private while one process alone has read them."""
    return reading.private - reading.mapped


def _is_rising(points: list[_Point], own: int) -> bool:
    """Whether `own` is above the third reading back, since a worker may load nothing between two readings."""
    return len(points) < 3 or own > points[-3].own + _RISE_BYTES


def _has_lasted(history: Readings[_Point], steps: int) -> bool:
    return bool(history.points) and history.points[-1].step - history.points[0].step >= _LEAST_LIFE * steps
