"""Finds the line where an overdue step is, and where a run hangs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress

from lightning_prof._phases import OWN_WORK
from lightning_prof.collectors.base import Collector
from lightning_prof.collectors.stacks import StackSampler
from lightning_prof.recording.distribution import Distribution
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Hang

HANG_AFTER_S = 5.0
_HANG_AFTER_STEPS = 10
LOOK_EVERY_S = 0.1
_LOOK_AT_QUICK_STEPS_EVERY_S = 0.4  # each look holds the training thread up, which steps under 10 ms would notice
_QUICK_STEP_S = 0.01
_LOOK_AT_OVERDUE_STEP_EVERY_S = 0.01
_SOONEST_OVERDUE_S = 0.05
_MAX_PLACES = 32
_MAX_STACK = 30


@dataclass
class StallWatch(Collector):
    job = "watching for stalls"

    timeline: Timeline
    stacks: StackSampler
    logger_step: Callable[[], int | None]
    _usual_s: float = 0.0
    _overdue_s: float = _SOONEST_OVERDUE_S
    _is_overdue: bool = False
    _next_lesson: int = 0
    _step_times: Distribution = field(default_factory=Distribution)

    def pause_s(self) -> float:
        """How long until the next look. A stall that was missed shortens it, so that the next is seen."""
        if self._is_overdue:
            return _LOOK_AT_OVERDUE_STEP_EVERY_S
        is_calm = 0 < self._usual_s < _QUICK_STEP_S and self._step_times.max < self._overdue_s
        return _LOOK_AT_QUICK_STEPS_EVERY_S if is_calm else LOOK_EVERY_S

    def in_background(self) -> None:
        self._learn_usual_step()
        self._is_overdue = self._look_at_step()

    def _learn_usual_step(self) -> None:
        recorder = self.timeline.recorder
        if self.timeline.steps_done < self._next_lesson:
            return
        with recorder.lock:
            times = self._step_times = recorder.ledger.step_times
            self._next_lesson = self.timeline.steps_done + min(times.count + 1, 4096)
            if times.count >= 4:
                [self._usual_s] = times.percentiles(50)
                # Halfway to a stall, so that the shortest stall is still seen.
                self._overdue_s = (self._usual_s + times.stall_threshold()) / 2

    def _look_at_step(self) -> bool:
        """Note where the training thread is, if its step is overdue."""
        timeline, recorder = self.timeline, self.timeline.recorder
        span, in_step = timeline.span, recorder.tree.in_step
        if not timeline.in_step or span.warmup or span.captured or not in_step[recorder.current.index]:
            return False
        if sum(compress(recorder.open_row()[0], in_step)) < self._overdue_s:
            return False
        frame = recorder.frame
        place = self.stacks.users_place(self.stacks.stack())
        if span is timeline.span and frame is recorder.frame:
            places = span.places = span.places or {}
            key = (frame.index, None if place is None else (place.file, place.line, place.function))
            if key in places or len(places) < _MAX_PLACES:
                places[key] = places.get(key, 0) + 1
        return True

    def seconds_stuck(self) -> float | None:
        """The time since the last phase boundary, if it is long enough to be a hang."""
        recorder = self.timeline.recorder
        last, path = recorder.last, recorder.current.path
        seconds = recorder.clock() - last
        is_long = seconds > max(HANG_AFTER_S, _HANG_AFTER_STEPS * self._usual_s)
        return seconds if is_long and path != OWN_WORK and self.timeline.recording else None

    def describe(self, report: Report) -> None:
        if (seconds := self.seconds_stuck()) is not None:
            stack = self.stacks.stack()
            place = self.stacks.users_place(stack) or next(iter(stack), None)
            step, logger_step = self.timeline.open_step(self.logger_step())
            path = self.timeline.recorder.current.path
            report.hang = Hang(seconds, path, step, logger_step, place, stack[:_MAX_STACK])
