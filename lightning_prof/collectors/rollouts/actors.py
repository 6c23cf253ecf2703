"""Files the training thread's waits for an actor, in another thread or process, under `rollout/wait`."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from lightning_prof._errors import Guard
from lightning_prof._patches import inside
from lightning_prof._phases import ACTOR_WAIT, top_of
from lightning_prof.collectors.purposes import Purposes
from lightning_prof.hooks.environments import has_environments
from lightning_prof.hooks.installer import Hook, bound, installed, wrapping
from lightning_prof.hooks.python import PROCESS_WAITS, THREAD_WAITS
from lightning_prof.recording.marks import Mark, automatic_phase, this_thread
from lightning_prof.recording.recorder import Recorder
from lightning_prof.sampler.stacks import read_stack

_WAIT = automatic_phase(ACTOR_WAIT)
# A wait in any other phase, such as a checkpoint, is that phase's own.
_MAY_WAIT_FOR_AN_ACTOR = ("other", "rollout", "gradient", "gradient/forward", "gradient/data", "gradient/data/start")
# By a function on the stack: a loader's waits for its workers, a call of a manager's object, and writing.
_OTHER_WAITS = re.compile(
    r"^(_try_get_data|_shutdown_workers|_callmethod)$|(^|_)(save|checkpoint|log|write|upload)(_|$)"
)


class ActorWatch:
    """A thread is an actor once it steps an environment.

    What another process does cannot be seen. It is taken for an actor if the program has imported environments.
    """

    def __init__(self, recorder: Recorder, guard: Guard, purposes: Purposes, may_file: Callable[[], bool]) -> None:
        self._recorder, self._guard, self._purposes, self._may_file = recorder, guard, purposes, may_file
        self._training_thread, self._process = threading.get_ident(), os.getpid()
        self._other_thread = threading.local()
        self._hooks = ExitStack()
        self._awaits_a_thread = False
        self._hooking = threading.Lock()  # an actor's first step may come just as the run ends

    def start(self) -> None:
        self._awaits_a_thread = True
        if has_environments():
            self._time(PROCESS_WAITS)

    def stop(self) -> None:
        with self._hooking:
            self._awaits_a_thread = False
            self._hooks.close()

    def collects_on_this_thread(self) -> bool:
        """Whether the step that another thread has just taken is an actor's, and not an evaluation's."""
        thread = self._other_thread
        if not hasattr(thread, "evaluates"):  # reading the training thread's stack is too dear for every step
            thread.evaluates = self._purposes.waits_in_an_evaluation(self._training_thread)
        if thread.evaluates or self._purposes.is_evaluation():
            return False
        if self._awaits_a_thread and self._process == os.getpid():
            with self._hooking:
                if self._awaits_a_thread:
                    self._awaits_a_thread = False
                    self._time(THREAD_WAITS)
        return True

    def _time(self, waits: Sequence[Hook]) -> None:
        waiting = wrapping(partial(inside, context=self._mark_of_this_wait))
        self._hooks.enter_context(installed(bound(waits, waiting), self._guard))

    def _mark_of_this_wait(self) -> Mark | None:
        if this_thread.recorder is not self._recorder or not self._may_file():
            return None
        path = self._recorder.current.path
        if path not in _MAY_WAIT_FOR_AN_ACTOR and top_of(path) != "hooks":
            return None
        stack = read_stack(self._training_thread)
        if any(_OTHER_WAITS.search(code.co_name) for code in stack.codes) or self._purposes.is_evaluation():
            return None
        return _WAIT
