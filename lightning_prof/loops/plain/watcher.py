"""Watches an unmodified script, and starts a run when it begins to train."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof.engine import run as engine
from lightning_prof.engine.head_start import HeadStart
from lightning_prof.engine.options import LOG_EVERY_N_STEPS, Options
from lightning_prof.engine.plan import detects_envs
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS
from lightning_prof.hooks.events import following
from lightning_prof.hooks.installer import installed
from lightning_prof.hooks.torch import LOOP_HOOKS
from lightning_prof.loops.plain.driver import PlainDriver
from lightning_prof.loops.plain.loop import PlainLoop
from lightning_prof.recording.frames import Opener
from lightning_prof.recording.marks import this_thread
from lightning_prof.recording.recorder import Recorder

_JOB = "starting the profiler"


class Watcher(Recorder):
    """Until training begins it is the thread's recorder, so that it hears the script's marks as well as torch's calls.

    Training begins at the first backward pass or, once there is an optimizer, at the first fetch, mark or call of an
    environment. What comes before that is start-up: by then the model is on its device, and a first look at the data
    is over.
    """

    def __init__(self, requested: Sequence[Options], began: float, apply_marks: Callable[[], None]) -> None:
        super().__init__(engine.clock, Guard(is_silent=True))
        self.driver: PlainDriver | None = None
        self._requested, self._apply_marks = requested, apply_marks
        self._head_start = HeadStart(began, requested)
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._faults = Guard()
        self._undo = ExitStack()
        self._undo.callback(self._head_start.sampler.stop)
        self._undo.enter_context(following(self, self))
        hooks = (*LOOP_HOOKS, *ENVIRONMENT_HOOKS) if detects_envs(requested) else LOOP_HOOKS
        self._undo.enter_context(installed(hooks, Guard(is_silent=True)))  # the run will warn of any that fail
        self._outer, this_thread.recorder = this_thread.recorder, self
        self.listeners = self._outer.listeners if self._outer else ()

    def in_run(self) -> Recorder:
        return driver.run.timeline.recorder if self._optimizers and (driver := self._start()) else self

    def enter(self, opener: Opener) -> None:
        Recorder.enter(self.in_run(), opener)

    def takes_marks(self) -> bool:
        return False

    def on_event(self, event: str, *args: Any) -> None:
        if event == "optimizer_made":
            self._optimizers[id(args[0])] = args[0]
            self._faults.call("--mark", self._apply_marks)
        fetches = bool(self._optimizers) and event in ("iter_begins", "fetch_begins")
        if (fetches or event in ("backward_begins", "update_begins")) and (driver := self._start()) is not None:
            driver.on_event(event, *args)

    def _start(self) -> PlainDriver | None:
        if _JOB not in self._faults.warnings:
            self._faults.call("--mark", self._apply_marks)
            self._faults.call(_JOB, self._make_driver)
        return self.driver

    def _make_driver(self) -> None:
        loop = PlainLoop([], list(self._optimizers.values()), None, LOG_EVERY_N_STEPS)
        self.driver = PlainDriver(loop, self._requested, self._head_start, is_script=True)

    def close(self, error: BaseException | None, keep: bool) -> bool:
        """Finish the run, or without `keep` drop it. Return whether it took a step."""
        with self._undo:
            if self.driver is not None and keep:
                self.driver.finish(error)
            elif self.driver is not None:
                self.driver.discard()
        if this_thread.recorder is self:
            this_thread.recorder = self._outer
        return self.driver is not None and self.driver.run.timeline.steps_done > 0
