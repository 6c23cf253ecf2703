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
    """A reading is slow, as the system walks each worker's pages. They are frequent only while the workers grow."""

    def __init__(self) -> None:
        self.peak = 0
        self._is_rising = self._are_replaced = False
        self._read_at = 0.0
        self.most_copied = Added()
        self._histories: dict[int, Readings[_Point]] = {}  # by process id
        self._inherited: dict[int, int] = {}  # about how much each began with, if it was forked
        self._parent_bytes = 0
        self._lock = Lock()
        self._began = self._due = time.monotonic()
        self._waited_s = self._cost_s = 0.0

    def note_parent(self, anonymous_bytes: int) -> None:
        self._parent_bytes = anonymous_bytes

    def wants_reading(self) -> bool:
        """A short run ends before the background thread has read often enough, so the training thread helps."""
        can_wait = self._is_rising and not self._are_replaced and self._waited_s + self._cost_s < _WAITING_IN_ALL_S
        return can_wait and time.monotonic() > self._read_at + max(0.1, 5 * self._cost_s)

    def read_now(self, step: int) -> None:
        began = time.monotonic()
        self._read(step)
        self._waited_s += time.monotonic() - began

    def read_if_due(self, step: int) -> None:
        if time.monotonic() >= self._due:
            self._read(step)

    def _read(self, step: int) -> None:
        began, readings = time.monotonic(), read_workers()
        now, is_rising = time.monotonic(), False
        with self._lock:
            self.peak = max(self.peak, sum(reading.private for reading in readings.values()))
            self._are_replaced |= not self._inherited.keys() <= readings.keys()  # new workers always grow at first
            self._note_copies(readings)
            for pid, reading in readings.items():
                history = self._histories.setdefault(pid, Readings())
                own = _own(reading)
                if reading.anonymous and (not history.points or step > history.points[-1].step):
                    is_rising |= _is_rising(history.points, own)
                    history.add(_Point(step, own, reading.anonymous, reading.private))
                else:
                    is_rising |= self._is_rising
            self._histories = {
                pid: history
                for pid, history in self._histories.items()
                if pid in readings or _has_lasted(history, step)
            }
        cost = now - began
        self._is_rising, self._read_at, self._cost_s = is_rising, now, cost
        pause = min(200 * cost, max(10 * cost, (now - self._began) / 24)) if is_rising else 200 * cost
        self._due = began + max(0.25, pause)

    def _note_copies(self, readings: dict[int, WorkerReading]) -> None:
        """A copy can be complete before the first step, so it is also told from a single reading."""
        self._inherited = {pid: self._inherited.get(pid, self._parent_bytes) for pid in readings}
        copies = [
            (copied, shared)
            for pid, reading in readings.items()
            if (shared := reading.anonymous - reading.private) > _LEAST_SHARED_BYTES
            and (copied := _own(reading) - max(reading.anonymous - self._inherited[pid], 0)) > _LEAST_COPY_BYTES
        ]
        if (total := sum(copied for copied, _ in copies)) > self.most_copied.bytes:
            self.most_copied = Added(len(copies), total, sum(shared for _, shared in copies))

    def growth(self, first_steady_step: int, steps: int) -> Added | None:
        with self._lock:
            lasting = [list(one.points) for one in self._histories.values() if _has_lasted(one, steps)]
        workers, rate, grown, allocated, shared = 0, 0.0, 0, 0, 0
        for history in lasting:
            points = [point for point in history if point.step >= first_steady_step]
            if slope := sparse_steady_growth([(point.step, point.own) for point in points]):
                first, last = points[0], points[-1]
                workers, rate, grown = workers + 1, rate + slope, grown + last.own - first.own
                allocated += last.anonymous - first.anonymous
                shared += max(last.anonymous - last.private, 0)
        if not workers:
            return None
        # A copied page takes the place of a shared one, so the worker's resident memory stays as it was.
        return Added(workers, grown, shared if allocated < grown / 2 else None, rate)


def _own(reading: WorkerReading) -> int:
    """The pages of a mapped file count as private while one process alone has read them, so they are taken off."""
    return reading.private - reading.mapped


def _is_rising(points: list[_Point], own: int) -> bool:
    """A worker may load nothing between two readings, so this looks further back."""
    return len(points) < 3 or own > points[-3].own + _RISE_BYTES


def _has_lasted(history: Readings[_Point], steps: int) -> bool:
    return bool(history.points) and history.points[-1].step - history.points[0].step >= _LEAST_LIFE * steps
