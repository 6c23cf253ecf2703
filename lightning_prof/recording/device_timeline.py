"""The partition of a run's time as the CUDA stream saw it, from events that are read without waiting.

The events also show how far the device is behind the host, and so which of the host's time had queued work to hide
behind.

A step that gets no close look has events only at its ends, at the user's marks and after a stall. The time between two
of those is divided as it usually is. So is a rollout's, which also follows the host's times where the device waits.
"""

import time
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_prof._phases import GRAPH_REPLAY
from lightning_prof.hardware.device import CudaDevice, Device
from lightning_prof.recording.budget import Looks
from lightning_prof.recording.ledger import Ledger, Span
from lightning_prof.recording.recorder import Listener, Recorder
from lightning_prof.recording.tree import Node, plus
from lightning_prof.recording.usual_times import Key, Times, Timing, UsualTimes

_Edit = Callable[[list[float]], None]

# These show which stream trains. A script may warm up on another, and fetch its batches on a third.
_ON_THE_TRAINING_STREAM = ("gradient/backward", GRAPH_REPLAY)
_READ_EVERY = 256
_WATCH_EVERY = 31  # of the spans with a close look, one in so many is read at each boundary, which keeps the lag exact
_SPANS_BETWEEN_READINGS = 8  # where they get none
_MAX_PENDING = 65_536  # far more than CUDA's launch queue lets the host get ahead
_FINAL_WAIT_S = 30.0
_FINAL_WAIT_AFTER_ERROR_S = 1.0

# A forked loader worker can abort if it frees an event. It never collects those that are reachable from here.
_holding_events: set["DeviceTimeline"] = set()


class Exposure(NamedTuple):
    """Two rows, with seconds by phase."""

    exposed: list[float]  # host time after the device had finished all that earlier phases gave it
    backlog: list[float]  # the work that was still queued where such time ended


class Lag:
    """The time from an event's recording until the device reaches it.

    Events give only differences of device time, so the lag is carried from one to the next. The two clocks drift apart,
    which each query corrects: it shows that the device had reached an event by some time, or that it had not.
    """

    def __init__(self, recorded_at: float) -> None:
        self._reached_at = recorded_at
        self.not_reached_by = recorded_at

    def advance(self, recorded_at: float, device_s: float, reached_by: float) -> tuple[float, float]:
        """Go on to the next event, and give the exposed time and the backlog of the stretch that it ends."""
        exposed_s = max(recorded_at - self._reached_at, 0.0)
        self._reached_at = min(max(self._reached_at + device_s, recorded_at, self.not_reached_by), reached_by)
        if not exposed_s:
            return 0.0, 0.0
        return min(exposed_s, device_s), max(device_s - exposed_s, 0.0)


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

    def refiled(self, node: Node) -> None:
        self._device.synchronize()


class _Stretch(NamedTuple):
    """The time between two phase boundaries. A span may end after it, or the rows may be edited there."""

    key: Key
    host_s: float
    then: Span | _Edit | None
    rate: float  # at which steps with a close look were drawn


class _Interval(NamedTuple):
    """The time up to an event, from the one before it."""

    event: Any
    stream: int  # how often the followed stream had changed by then
    recorded_at: float
    stretches: list[_Stretch]


class DeviceTimeline(Listener):
    job = "timing the device"

    def __init__(self, device: CudaDevice, recorder: Recorder, looks: Looks) -> None:
        self._ledger = Ledger(recorder.tree, recorder.recent_steps)
        self._device, self._recorder, self._looks = device, recorder, looks
        self.exposure = Exposure([], [])  # outside warm-up and captures
        self._rows: tuple[list[float], ...] = ([], [], [])  # the open span's: device time, and its two of `Exposure`
        self._step_timings: list[Timing] = []  # the open span's
        self._other_timings: list[Timing] = []  # the same, outside its step
        self._usual = UsualTimes(recorder.tree)
        self._spans = self._unread_spans = self._stream = 0
        self._spares: list[Any] = []
        self._pending: deque[_Interval] = deque()
        self._stretches: list[_Stretch] = []  # since the latest event
        self._is_in_unwatched_rollout = False
        self._lag = Lag(recorder.clock())
        device.follow_current_stream()
        self._previous = device.record_event(None)
        _holding_events.add(self)

    @property
    def ledger(self) -> Ledger:
        with self._recorder.lock:
            return self._ledger.summed()

    def entered(self, node: Node) -> None:
        if self._is_in_unwatched_rollout and node.path.endswith("/env_step"):
            return  # no time has passed since its gap was divided
        is_followed = self._looks.is_close and node.path in _ON_THE_TRAINING_STREAM
        if is_followed and not self._device.is_capturing_graph() and self._device.follow_current_stream():
            self._stream += 1
        self._boundary(self._recorder.frame.node, node, is_exact=node.is_marked)

    def left(self, node: Node) -> None:
        following = self._recorder.frame.outer.node
        if self._is_in_unwatched_rollout and node.path.endswith("/env_step"):
            node.is_sampled = True
            stretch = self._add_stretch((node.index, following.index), None)
            if self._usual.is_stall(stretch.key, stretch.host_s):
                self._record_event(must_read=False)
        else:
            self._boundary(self._recorder.frame.node, following, is_exact=node.is_marked)

    def cut(self, span: Span) -> None:
        self._add_stretch((self._recorder.frame.index, "cut"), span)
        self._unread_spans += 1
        if self._looks.is_close:
            self._spans += 1
        self._record_event(must_read=self._looks.is_close or self._unread_spans >= _SPANS_BETWEEN_READINGS)

    def refiled(self, node: Node) -> None:
        self._boundary(node, self._recorder.frame.node)

    def divided(self, first: Node, second: Node, share: float) -> None:
        self._is_in_unwatched_rollout = True
        self._add_stretch((first.index, self._recorder.frame.index), None, 1 - share)
        self._add_stretch((second.index, self._recorder.frame.index), None, share)

    def earlier_time(self, row: list[float]) -> None:
        """No event was recorded then, so the device is taken to have kept pace with the host."""
        device_s, exposed_s, waited_s = self._rows
        self._rows = plus(device_s, row), plus(exposed_s, row), plus(waited_s, [0.0] * len(row))

    def edit_row(self, edit: _Edit) -> None:
        node = self._recorder.frame.node
        self._boundary(node, node, edit)

    def finish(self, failed: bool) -> None:
        """Read the last events. It polls, since a wait for a hung device could not be ended."""
        deadline = time.monotonic() + (_FINAL_WAIT_AFTER_ERROR_S if failed else _FINAL_WAIT_S)
        if self._device.is_capturing_graph():
            return
        self._read_finished()
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.001)
            self._read_finished()

    def free_events(self) -> None:
        self._pending.clear()
        self._spares, self._previous = [], None
        _holding_events.discard(self)

    # Recording

    def _boundary(self, node: Node, following: Node, edit: _Edit | None = None, is_exact: bool = False) -> None:
        """A stretch of `node` ends."""
        stretch = self._add_stretch((node.index, following.index if edit is None else edit.__name__), edit)
        in_step = self._recorder.tree.in_step
        is_exact = is_exact or self._looks.is_close or self._is_in_unwatched_rollout
        is_inside_a_step = in_step[node.index] and in_step[following.index]
        if is_exact or not is_inside_a_step or not self._usual.is_usual(stretch.key, stretch.host_s):
            self._record_event(must_read=self._looks.is_close and self._spans % _WATCH_EVERY == 0)
        else:
            node.is_sampled = following.is_sampled = True

    def _add_stretch(self, key: Key, then: Span | _Edit | None, share: float = 1.0) -> _Stretch:
        """It has that `share` of the host's time since the last boundary."""
        rate = 1.0 if self._looks.is_in_doubt else self._looks.rate
        stretch = _Stretch(key, share * (self._recorder.clock() - self._recorder.last), then, rate)
        self._stretches.append(stretch)
        return stretch

    def _record_event(self, must_read: bool) -> None:
        self._is_in_unwatched_rollout = False
        now = self._recorder.clock()
        if self._device.is_capturing_graph():
            return
        event = self._device.record_event(self._spares.pop() if self._spares else None)
        self._pending.append(_Interval(event, self._stream, now, self._stretches))
        self._stretches = []
        if must_read or len(self._pending) % _READ_EVERY == 0:
            self._read_finished()
            if len(self._pending) > _MAX_PENDING:
                self._pending.clear()
                raise RuntimeError(f"the device is more than {_MAX_PENDING} events behind")

    # Reading

    def _read_finished(self) -> None:
        clock, pending = self._recorder.clock, self._pending
        self._unread_spans = 0
        while pending:
            on_one_stream = bisect_right(pending, pending[0].stream, key=lambda interval: interval.stream)
            asked_at = clock()
            reached = self._count_reached(on_one_stream)
            reached_by = clock()
            for _ in range(reached):
                self._read(pending.popleft(), reached_by)
            if reached < on_one_stream:
                self._lag.not_reached_by = asked_at
                return

    def _count_reached(self, count: int) -> int:
        """How many of the first `count` events the device has reached. A stream reaches its events in order."""
        has_reached, pending = self._device.has_reached, self._pending
        if has_reached(pending[count - 1].event):
            return count
        return bisect_left(pending, True, hi=count - 1, key=lambda interval: not has_reached(interval.event))

    def _read(self, interval: _Interval, reached_by: float) -> None:
        device_s = self._device.seconds_between(self._previous, interval.event)
        self._spares.append(self._previous)
        self._previous = interval.event
        parts = [Times(device_s, *self._lag.advance(interval.recorded_at, device_s, reached_by))]
        last = interval.stretches[-1]
        if len(interval.stretches) == 1:
            timings = self._step_timings if self._recorder.tree.in_step[last.key[0]] else self._other_timings
            timings.append(Timing(last.key, last.host_s, parts[0]))
        else:
            # A rollout may be too long to wait for the end of its span, and the first lies in a step of the warm-up.
            if self._other_timings:
                self._usual.learn(self._other_timings, last.rate)
                self._other_timings = []
            parts = self._usual.divide([(stretch.key, stretch.host_s) for stretch in interval.stretches], device_s)
        for stretch, times in zip(interval.stretches, parts, strict=True):
            self._file(stretch, times)

    def _file(self, stretch: _Stretch, times: Times) -> None:
        missing = len(self._recorder.tree.nodes) - len(self._rows[0])
        for row, seconds in zip(self._rows, times, strict=True):
            if missing:
                row += [0.0] * missing
            row[stretch.key[0]] += seconds
        if isinstance(stretch.then, Span):
            self._end_span(stretch.then, stretch.rate)
        elif stretch.then is not None:
            for row in self._rows:
                stretch.then(row)

    def _end_span(self, span: Span, rate: float) -> None:
        (row, *exposure), self._rows = self._rows, ([], [], [])
        timings = self._step_timings + self._other_timings
        self._step_timings, self._other_timings = [], []
        if not (span.warmup or span.captured):
            self.exposure = Exposure(*map(plus, self.exposure, exposure))
            self._usual.learn(timings, rate)
            self._usual.note_span(row, span.step is not None)
            self._looks.is_in_doubt = self._usual.doubt.is_too_much
        with self._recorder.lock:
            self._ledger.add(span, row)
