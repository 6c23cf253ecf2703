"""The partition of a run's time as the CUDA stream saw it, from events that are read without waiting."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_prof.hardware.device import CudaDevice, Device
from lightning_prof.recording.ledger import Ledger, Span
from lightning_prof.recording.recorder import Listener, Recorder
from lightning_prof.recording.tree import Node

_Edit = Callable[[list[float]], None]

_READ_EVERY = 256
_MAX_PENDING = 65_536  # far more than CUDA's launch queue lets the host get ahead
_FINAL_WAIT_S = 30.0
_FINAL_WAIT_AFTER_ERROR_S = 1.0


class DeviceWait(Listener):
    """Waits for the device at each boundary, so that host time includes the device's work."""

    job = "sync_device"

    def __init__(self, device: Device) -> None:
        self._device = device

    def entered(self, node: Node) -> None:
        self._device.synchronize()

    def left(self, node: Node) -> None:
        self._device.synchronize()

    def cut(self, span: Span) -> None:
        self._device.synchronize()


class DeviceTimeline(Listener):
    job = "timing the device"

    def __init__(self, device: CudaDevice, recorder: Recorder) -> None:
        self._ledger = Ledger(recorder.tree, recorder.recent_steps)
        self._device = device
        self._recorder = recorder
        self._row: list[float] = []
        self._spares: list[Any] = []
        # Each event ends a stretch of the phase at this index, and perhaps a span; or the row is edited there.
        self._pending: deque[tuple[Any, int, Span | _Edit | None]] = deque()
        self._previous = device.record_event(None)

    @property
    def ledger(self) -> Ledger:
        with self._recorder.lock:
            return self._ledger.summed()

    def entered(self, node: Node) -> None:
        self._mark(None)

    def left(self, node: Node) -> None:
        self._mark(None)

    def cut(self, span: Span) -> None:
        self._mark(span)

    def edit_row(self, edit: _Edit) -> None:
        self._mark(edit)

    def finish(self, failed: bool) -> None:
        """Read the last events. It polls, since a wait for a hung device could not be ended."""
        deadline = time.monotonic() + (_FINAL_WAIT_AFTER_ERROR_S if failed else _FINAL_WAIT_S)
        while self._pending and not self._device.has_reached(self._pending[-1][0]) and time.monotonic() < deadline:
            time.sleep(0.001)
        self._read_finished()

    def _mark(self, then: Span | _Edit | None) -> None:
        ends_span = isinstance(then, Span)
        if not ends_span and self._device.is_capturing_graph():
            return
        event = self._device.record_event(self._spares.pop() if self._spares else None)
        self._pending.append((event, self._recorder.current.index, then))
        if ends_span or len(self._pending) % _READ_EVERY == 0:
            self._read_finished()
            if len(self._pending) > _MAX_PENDING:
                self._pending.clear()
                raise RuntimeError(f"the device is more than {_MAX_PENDING} events behind")

    def _read_finished(self) -> None:
        while self._pending and self._device.has_reached(self._pending[0][0]):
            event, index, then = self._pending.popleft()
            if index >= len(self._row):
                self._row += [0.0] * (len(self._recorder.tree.nodes) - len(self._row))
            self._row[index] += self._device.seconds_between(self._previous, event)
            self._spares.append(self._previous)
            self._previous = event
            if isinstance(then, Span):
                row, self._row = self._row, []
                with self._recorder.lock:
                    self._ledger.add(then, row)
            elif then is not None:
                then(self._row)
