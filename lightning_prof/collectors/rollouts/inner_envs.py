"""Spares the environments inside a vector the hook on their `step`."""

import os
import threading
import weakref
from typing import Any

from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS, SINGLE_STEP_HOOKS, is_single
from lightning_prof.hooks.installer import put_back, take_off


class InnerEnvs:
    """Only the vector's own step counts, but the hooks inside it add 8% to a step of CartPoles.

    So they come off while the program uses no single environment. One that it goes on to use is reset before its first
    step, and that puts them back.
    """

    def __init__(self) -> None:
        self._singles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their ids
        self._has_actors = self._are_unhooked = False
        self._process = os.getpid()
        self._lock = threading.RLock()

    def note_env(self, env: object) -> None:
        """The training thread is about to call it."""
        if is_single(env):
            self._singles[id(env)] = env
            self.hook()

    def note_actor(self) -> None:
        """Another thread is about to call an environment."""
        if not self._has_actors and self._process == os.getpid():  # a forked worker may find the locks held
            self._has_actors = True
            self.hook()

    def unhook_if_unneeded(self) -> None:
        with self._lock:
            if not (self._are_unhooked or self._singles or self._has_actors):
                self._are_unhooked = True
                take_off(SINGLE_STEP_HOOKS, ENVIRONMENT_HOOKS)

    def hook(self) -> None:
        with self._lock:
            if self._are_unhooked:
                self._are_unhooked = False
                put_back(SINGLE_STEP_HOOKS)
