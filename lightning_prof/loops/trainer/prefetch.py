"""Starts a Trainer's run early, for a rollout that comes before `on_train_start`.

Lightning fetches the first batch of a loader with no length while it sets the loader up. A dataset that plays episodes
has then made its whole first rollout.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof._patches import Decorator
from lightning_prof._phases import top_of
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS
from lightning_prof.hooks.installer import installed
from lightning_prof.recording.frames import Opener
from lightning_prof.recording.marks import automatic_phase, this_thread
from lightning_prof.recording.recorder import Recorder


class _Standby(Recorder):
    """It is the thread's recorder until a rollout is marked, an environment is called or something is counted."""

    def __init__(self, start: Callable[[], Recorder], until_set_up: ExitStack) -> None:
        super().__init__(time.perf_counter, Guard(is_silent=True))
        self._start, self._until_set_up, self._outer = start, until_set_up, this_thread.recorder
        self.listeners = self._outer.listeners if self._outer else ()

    def in_run(self) -> Recorder:
        self.step_aside()
        recorder = self._start()
        self._until_set_up.enter_context(automatic_phase("gradient/data/start"))
        return recorder

    def enter(self, opener: Opener) -> None:
        if top_of(opener.name) == "rollout":
            self.in_run().enter(opener)
        else:
            super().enter(opener)

    def step_aside(self) -> None:
        if this_thread.recorder is self:
            this_thread.recorder = self._outer


def starting_at_a_rollout(may_start: Callable[[], bool], start: Callable[[], Recorder], sees_envs: bool) -> Decorator:
    def decorate(set_up_data: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not may_start():
                return set_up_data(*args, **kwargs)
            with ExitStack() as stack:
                standby = this_thread.recorder = _Standby(start, stack)
                stack.callback(standby.step_aside)
                if sees_envs:
                    stack.enter_context(installed(ENVIRONMENT_HOOKS, Guard(is_silent=True)))
                return set_up_data(*args, **kwargs)

        return wrapped

    return decorate
