"""Watches an unmodified script, and starts a run when it begins to train."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof.collectors.generation import GENERATION_HOOKS
from lightning_prof.engine.config import LOG_EVERY_N_STEPS, Options, detects_envs
from lightning_prof.engine.standby import START_JOB, Standby
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS
from lightning_prof.hooks.events import following
from lightning_prof.hooks.installer import installed
from lightning_prof.hooks.table import PLAIN_LOOP_HOOKS
from lightning_prof.loops.plain.driver import PlainDriver
from lightning_prof.loops.plain.loop import PlainLoop
from lightning_prof.recording.recorder import Recorder


class Watcher:
    """Hears the script's marks and its calls to torch, until training begins.

    That is at the first backward pass or, once there is an optimizer, at the first fetch, mark or call of an
    environment. What comes before is start-up: by then the model is on its device, and a first look at the data is
    over.
    """

    def __init__(self, requested: Sequence[Options], began: float, apply_marks: Callable[[], None]) -> None:
        self.driver: PlainDriver | None = None
        self._requested, self._apply_marks = requested, apply_marks
        self._standby = Standby(began, requested)
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._faults = Guard()
        self._undo = ExitStack()
        self._undo.callback(self._standby.cancel)
        self._undo.enter_context(following(self._standby, self))
        hooks = [*PLAIN_LOOP_HOOKS, *GENERATION_HOOKS]
        if detects_envs(requested):
            hooks += ENVIRONMENT_HOOKS
        self._undo.enter_context(installed(hooks, Guard(is_silent=True)))  # the run will warn of any that fail
        self._standby.listen_until(self._start_at_a_mark)

    def _start_at_a_mark(self, name: str | None) -> Recorder | None:
        driver = self._start() if self._optimizers else None
        return None if driver is None else driver.run.timeline.recorder

    def takes_marks(self) -> bool:
        return False

    def on_event(self, event: str, *args: Any) -> None:
        if event == "optimizer_made":
            self._optimizers[id(args[0])] = args[0]
            self._faults.call("--mark", self._apply_marks)
        is_fetch = event in ("iter_begins", "fetch_begins")
        if event in ("backward_begins", "update_begins") or (is_fetch and self._optimizers):
            driver = self._start()
            if driver is not None:
                driver.on_event(event, *args)

    def _start(self) -> PlainDriver | None:
        if START_JOB not in self._faults.warnings:
            self._faults.call("--mark", self._apply_marks)
            self._faults.call(START_JOB, self._make_driver)
        return self.driver

    def _make_driver(self) -> None:
        loop = PlainLoop([], list(self._optimizers.values()), None, LOG_EVERY_N_STEPS)
        self.driver = PlainDriver(loop, self._requested, self._standby, is_script=True)

    def close(self, error: BaseException | None, keep: bool) -> bool:
        """Finish the run, or without `keep` drop it. Return whether it took a step."""
        with self._undo:
            if self.driver is None:
                return False
            if keep:
                self.driver.finish(error)
            else:
                self.driver.discard()
        return self.driver.run.timeline.steps_done > 0
