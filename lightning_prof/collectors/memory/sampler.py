"""Reads the host's and the device's memory counters, and keeps the run's peaks and history."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from lightning_prof.analysis import thresholds
from lightning_prof.analysis.trends import growth_in_every_step, growth_over_epochs, steady_growth
from lightning_prof.collectors.memory.peaks import HIDES_THE_PEAK, Readings, RunningPeak
from lightning_prof.collectors.memory.workers import WorkerMemory
from lightning_prof.hardware.device import CountedDevice, Device
from lightning_prof.hardware.host import HostCounters, free_heap_bytes, host_capacity, reset_host_peak
from lightning_prof.report.memory import Memory, MemorySample

_CHANGE_WORTH_A_HEAP_READING_BYTES = 2e6
_EPOCHS_KEPT = 12

_Growth = Callable[[Sequence[tuple[int, int]]], float | None]


class _Point(NamedTuple):
    step: int
    used: int  # on the device, if there is one
    peak: int
    private: int  # this and the rest are on the host
    reserved: int
    free_heap: int


class MemorySampler:
    def __init__(self, device: Device, counters: HostCounters) -> None:
        self._counters = counters
        self.device = device if isinstance(device, CountedDevice) else None
        self._kind = device.kind
        self.measure = "rss" if self.device is None else f"{device.kind}_allocated"
        self._history = Readings[_Point]()
        self._epoch_ends: deque[_Point] = deque(maxlen=_EPOCHS_KEPT)
        self.workers = WorkerMemory()
        self._outside_allocator = self._held_at_start = self._used_at_start = 0
        self._free_heap = self._private_at_heap_reading = 0
        self._host_capacity = host_capacity()
        self._host_now = host = self._counters.read()
        self._host = RunningPeak(host.resident, host.peak)
        self.peak, self.used = self._host, host.resident
        if self.device is not None:
            now = self.device.memory()
            self._device_capacity = self.device.total_bytes()
            self._reserved = RunningPeak(now.reserved, now.peak_reserved)
            self.peak, self.used = RunningPeak(now.allocated, now.peak_allocated), now.allocated

    def read(self, step: int | None = None) -> None:
        """Update the peaks. With `step`, also add to the history."""
        self._host_now = host = self._counters.read()
        self._host.update(host.resident, host.peak)
        self.used = host.resident
        self.workers.note_parent(host.private)
        if self.device is not None:
            self.read_device()
        if step is not None:
            private = host.private
            if abs(private - self._private_at_heap_reading) > _CHANGE_WORTH_A_HEAP_READING_BYTES:
                self._free_heap, self._private_at_heap_reading = free_heap_bytes(), private
            reserved = host.reserved or private
            self._history.add(_Point(step, self.used, self.peak.value, private, reserved, self._free_heap))

    def note_start(self) -> None:
        self.read()
        self._used_at_start = self.used
        self._free_heap, self._private_at_heap_reading = free_heap_bytes(), self._host_now.private
        self._held_at_start = self.used if self.device else self._host_now.private - self._free_heap

    def added_by_the_peak(self) -> int:
        """How much more than at the start was held between steps, when the peak came."""
        points = list(self._history.points)
        if not points:
            return 0
        # The margin is a share of what training has added, since libraries alone can take gigabytes.
        margin = (HIDES_THE_PEAK - 1) * (self.peak.value - self._used_at_start)
        at_peak = next((point for point in points if point.peak + margin >= self.peak.value), points[-1])
        return (at_peak.used if self.device else at_peak.private - at_peak.free_heap) - self._held_at_start

    def note_end_of_epoch(self) -> None:
        self.read()
        self._epoch_ends.extend(point for point in self._history.points[-1:] if point not in self._epoch_ends)

    def read_device(self) -> int:
        """Update the device's peaks, and return its counter."""
        assert self.device is not None
        now = self.device.memory()
        self.peak.update(now.allocated, now.peak_allocated)
        self._reserved.update(now.reserved, now.peak_reserved)
        self.used = now.allocated
        return now.peak_allocated

    def reset_device_peak(self, keep: bool = True) -> int:
        """Return the device's peak since the last reset, and reset it. `keep` counts it towards the run's peak."""
        assert self.device is not None
        peak = self.read_device() if keep else self.device.memory().peak_allocated
        self.device.reset_peaks()
        self.peak.expect_reset()
        self._reserved.expect_reset()
        return peak

    def forget_device_peak(self) -> int:
        """Return the run's peak so far, and start anew. The counter is the script's too, and stays as it is."""
        assert self.device is not None
        self.read_device()
        earlier, now = self.peak.value, self.device.memory()
        self.peak.start_anew(now.allocated, now.peak_allocated)
        self._reserved.start_anew(now.reserved, now.peak_reserved)
        return earlier

    @contextmanager
    def outside_peak(self) -> Iterator[None]:
        """Keep a block, such as the profiler's own extra pass, out of the run's peak."""
        self.read()
        try:
            yield
        finally:
            if self.device is not None:
                self.reset_device_peak(keep=False)
            reset_host_peak()
            host = self._counters.read()
            if host.peak is not None and host.peak <= HIDES_THE_PEAK * host.resident:
                self._host.expect_reset()

    def levels(self) -> tuple[int, int]:
        """The memory in use at the latest reading: the measured kind, and the host's."""
        return self.used, self._host_now.resident

    def held(self) -> tuple[int, int]:
        """What the program holds on the device and on the host. Mapped files and freed memory are left out."""
        return self.used if self.device else 0, self._host_now.private - self._free_heap

    def read_driver(self) -> None:
        """What CUDA's context, libraries and other processes hold, which no tensor can use."""
        if self.device is not None and not self.device.is_capturing_graph():
            outside = self._device_capacity - self.device.free_bytes() - self.device.memory().reserved
            self._outside_allocator = max(self._outside_allocator, outside)

    def peak_bytes(self) -> int:
        return self.peak.value + (0 if self.device else self.workers.peak)

    def describe(self, first_steady_step: int, least_spare: int | None, has_run_out: bool) -> Memory:
        """`least_spare` is the least host memory that the system has had left for this process."""
        self._host_capacity = host_capacity()
        memory = Memory(
            measure=self.measure,
            peak_bytes=self.peak_bytes(),
            host_peak_bytes=self._host.value + self.workers.peak,
            worker_bytes=self.workers.peak,
            file_backed_bytes=self._host_now.file_backed,
            capacity_bytes=self._host_capacity,
            host_capacity_bytes=self._host_capacity,
            notes=self._notes(),
        )
        if self.device is not None:
            memory.reserved_bytes, memory.capacity_bytes = self._reserved.value, self._device_capacity
        memory.headroom_bytes = (memory.capacity_bytes or 0) - self._outside_allocator - self.peak_bytes()
        free = self._host_capacity - (memory.host_peak_bytes or 0) + self._host_now.file_backed
        memory.host_free_bytes = max(free if least_spare is None else min(free, least_spare), 0)
        points = list(self._history.points)
        memory.samples = [MemorySample(point.step, point.used, point.peak) for point in points]
        self._describe_growth(memory, [point for point in points if point.step >= first_steady_step], steady_growth)
        if has_run_out and memory.growth_bytes_per_step is None:
            self._describe_growth(memory, points, growth_in_every_step)
        return memory

    def by_epochs(self, memory: Memory) -> Memory:
        """A copy of `memory` whose growth is from one epoch to the next, the open one included."""
        points = list(self._epoch_ends)
        points += [point for point in self._history.points[-1:] if point not in points]
        copy = replace(memory, growth_bytes_per_step=0.0, growth_measure=None, steps_until_limit=None, notes=[])
        self._describe_growth(copy, points, growth_over_epochs)
        return copy

    def _describe_growth(self, memory: Memory, points: list[_Point], growth_of: _Growth) -> None:
        used = growth_of([(point.step, point.used) for point in points])
        private = growth_of([(point.step, point.private) for point in points])
        reserved = growth_of([(point.step, point.reserved) for point in points])
        if used is None or private is None or reserved is None:
            return
        # Pages of a preallocated array become resident as it fills, but nothing more is reserved: that is no leak.
        candidates = [("rss", private if reserved > private / 2 else 0.0, memory.host_free_bytes or 0)]
        if self.device is not None:
            candidates.append((self.measure, used, memory.headroom_bytes or 0))
        growing = [(max(room, 0) / growth, growth, measure) for measure, growth, room in candidates if growth]
        memory.growth_bytes_per_step = 0.0
        if growing:
            steps, memory.growth_bytes_per_step, memory.growth_measure = min(growing)
            memory.steps_until_limit = int(steps)

    def resident_growth(self, first_steady_step: int) -> float:
        """In bytes per step, whether or not more is being reserved."""
        points = [point for point in list(self._history.points) if point.step >= first_steady_step]
        return steady_growth([(point.step, point.private) for point in points]) or 0.0

    def kept_by_allocator(self, first_steady_step: int) -> int:
        """How much of the host's growth is memory that has been freed, if that is most of it; otherwise 0."""
        points = [point for point in list(self._history.points) if point.step >= first_steady_step]
        third = len(points) // 3
        if not third:
            return 0
        early, late = points[:third], points[-third:]
        private = mean(point.private for point in late) - mean(point.private for point in early)
        free = mean(point.free_heap for point in late) - mean(point.free_heap for point in early)
        is_most = free > thresholds.SHARE_KEPT_BY_THE_ALLOCATOR * private > 0
        return max(point.free_heap for point in points) - points[0].free_heap if is_most else 0

    def _notes(self) -> list[str]:
        notes = []
        if self._kind != "cpu" and self.device is None:
            notes.append(f"Only host memory was measured: this version of torch does not count that of {self._kind}.")
        if not self.peak.is_exact:
            notes.append("The peak is the highest of sampled readings: the process had a higher one before.")
        if self.peak.was_reset:
            notes.append("Something else reset the peak counter, so a spike just before a reset may be missed.")
        return notes
