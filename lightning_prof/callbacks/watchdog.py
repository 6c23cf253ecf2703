"""A thread that saves the report while the run goes on, and finds the line where an overdue step is."""

import os
import sys
import sysconfig
import threading
from itertools import compress
from types import FrameType
from typing import TYPE_CHECKING

import lightning_prof
from lightning_prof._phases import OWN_WORK
from lightning_prof.callbacks.tool import Tool
from lightning_prof.recording.distribution import Distribution
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Hang, Place

if TYPE_CHECKING:
    from lightning_prof.callbacks.session import Session

SAVE_EVERY_S = 60.0
HANG_AFTER_S = 5.0
_HANG_AFTER_STEPS = 10
_LOOK_EVERY_S = 0.1
_LOOK_AT_QUICK_STEPS_EVERY_S = 0.4  # each look holds the training thread up, which steps under 10 ms would notice
_QUICK_STEP_S = 0.01
_LOOK_AT_OVERDUE_STEP_EVERY_S = 0.01
_SOONEST_OVERDUE_S = 0.05
_MAX_PLACES = 32
_MAX_STACK = 30
_LIBRARIES = (
    os.path.join(sysconfig.get_path("stdlib"), ""),
    os.path.join(os.path.dirname(lightning_prof.__file__), ""),
    "<frozen",
    "<string>",
)


class Watchdog(Tool):
    job = "watching for stalls"

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._trainer_thread = threading.get_ident()
        self._users_package = _package_of(session.module)
        self._hang: Hang | None = None
        self._usual_s = 0.0
        self._overdue_s = _SOONEST_OVERDUE_S
        self._next_lesson = 0
        self._step_times = Distribution()
        self._saved_at = 0.0

    def start(self) -> None:
        self._saved_at = self.session.clock()
        arguments = (self.job, self._watch)
        thread = threading.Thread(target=self.session.guard.call, args=arguments, name="lightning_prof", daemon=True)
        thread.start()
        self._thread = thread

    def stop(self, error: BaseException | None) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(timeout=SAVE_EVERY_S)
        self._hang = None

    def describe(self, report: Report) -> None:
        report.hang = self._hang

    def _watch(self) -> None:
        pause = _LOOK_EVERY_S
        while not self._stopping.wait(pause):
            self._learn_usual_step()
            pause = _LOOK_AT_OVERDUE_STEP_EVERY_S if self._look_at_step() else self._usual_pause()
            self._save_if_due()
            self.session.tools.tell("in_background")

    def _usual_pause(self) -> float:
        """A stall that is missed shortens the pause, so the next is seen."""
        is_calm = 0 < self._usual_s < _QUICK_STEP_S and self._step_times.max < self._overdue_s
        return _LOOK_AT_QUICK_STEPS_EVERY_S if is_calm else _LOOK_EVERY_S

    def _learn_usual_step(self) -> None:
        recorder = self.session.recorder
        if self.session.steps_done < self._next_lesson:
            return
        with recorder.lock:
            times = self._step_times = recorder.ledger.step_times
            self._next_lesson = self.session.steps_done + min(times.count + 1, 4096)
            if times.count >= 4:
                [self._usual_s] = times.percentiles(50)
                # Halfway to a stall, so that the shortest stall is still seen.
                self._overdue_s = (self._usual_s + times.stall_threshold()) / 2

    def _look_at_step(self) -> bool:
        """Note where the training thread is, if its step is overdue."""
        session, recorder = self.session, self.session.recorder
        span, in_step = session.span, recorder.tree.in_step
        if not session.in_step or span.warmup or span.captured or not in_step[recorder.current.index]:
            return False
        if sum(compress(recorder.open_row()[0], in_step)) < self._overdue_s:
            return False
        frame = recorder.frame
        place = self._users_place(self._stack())
        if span is session.span and frame is recorder.frame:
            places = span.places = span.places or {}
            key = (frame.index, None if place is None else (place.file, place.line, place.function))
            if key in places or len(places) < _MAX_PLACES:
                places[key] = places.get(key, 0) + 1
        return True

    def _save_if_due(self) -> None:
        session, recorder = self.session, self.session.recorder
        last, path = recorder.last, recorder.current.path
        now = session.clock()
        hanging = now - last > max(HANG_AFTER_S, _HANG_AFTER_STEPS * self._usual_s) and path != OWN_WORK
        # A hang is saved when it starts and ends, and in between at ever longer intervals.
        interval = min(SAVE_EVERY_S, (now - last) / 2) if hanging else SAVE_EVERY_S
        if now - self._saved_at < interval and hanging == (self._hang is not None):
            return
        self._hang = None
        if hanging:
            stack = self._stack()
            step, logger_step = session.open_step()
            place = self._users_place(stack) or next(iter(stack), None)
            self._hang = Hang(now - last, path, step, logger_step, place, stack[:_MAX_STACK])
        self._saved_at = now
        if session.recording:
            session.output.save(session.snapshot("running"))

    def _stack(self) -> list[Place]:
        """The training thread's frames, innermost first."""
        frame: FrameType | None = sys._current_frames().get(self._trainer_thread)
        places = []
        while frame is not None:
            places.append(Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        return places

    def _users_place(self, stack: list[Place]) -> Place | None:
        """The innermost frame of the user's code inside the loop."""
        for place in stack:
            if place.function == "_call_and_handle_interrupt":  # further out there is only the call of `fit`
                break
            is_library = place.file.startswith(_LIBRARIES) or "-packages" + os.sep in place.file
            if not is_library or place.file.startswith(self._users_package):
                return place
        return None


def _package_of(instance: object) -> tuple[str, ...]:
    """The folder of the package that defines its class: the user's code, even where it is installed."""
    module = sys.modules.get(type(instance).__module__)
    file = getattr(module, "__file__", None)
    if file is None:
        return ()
    return (os.path.join(os.path.dirname(file), "") if getattr(module, "__package__", None) else file,)
