"""Profiles an unmodified script. It is watched as a plain loop, until a Trainer or a `profile()` of its own takes over.

Nothing here imports torch before the script does, since the script may first set variables that torch reads.
"""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof._imports import own_imports
from lightning_prof._switches import switch
from lightning_prof.engine.config import without_second_set
from lightning_prof.hooks.commands import NEW_PROCESSES
from lightning_prof.hooks.installer import bound, calling, installed, on_import
from lightning_prof.loops.command_options import CommandOptions
from lightning_prof.loops.named_marks import NamedMarks
from lightning_prof.loops.start_up import StartUp

_FOLDER_JOB = "keeping the report's folder up to date"


class WatchedScript:
    def __init__(self, began: float | None = None, file: str | None = None) -> None:
        """`file` is the script's, in the process that a command has started it in."""
        self.was_profiled = False
        self.process = os.getpid()
        self._options = CommandOptions.from_environment()
        self._marks = NamedMarks(self._options.marks)
        self._began = time.perf_counter() if began is None else began
        self._hooks = ExitStack()
        self._watcher: Any = None
        self._wants_watcher = True
        self._start_up = None if file is None else StartUp(file, self._options.dirpath)
        self._guard = Guard()

    def watch(self) -> None:
        if self._start_up is not None:
            self._guard.call(_FOLDER_JOB, self._start_up.set_earlier_run_aside)
        self._marks.apply()
        on_import("torch", partial(self._guard.call, "watching the script", self._torch_imported))

    def _torch_imported(self, torch: Any) -> None:
        if not self._wants_watcher:
            return
        with own_imports():
            from lightning_prof.loops.plain.watcher import Watcher

        requested = without_second_set(self._options.requested(as_callbacks=False))
        self._watcher = Watcher(requested, self._began, self._marks.apply)
        self._hooks.enter_context(installed(bound(NEW_PROCESSES, calling(self._start_processes)), self._guard))

    def _start_processes(self, start: Callable[..., Any], fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.was_profiled = True  # each child speaks for itself
        return start(partial(_run_child, fn), *args, **kwargs)

    def hand_over(self) -> None:
        self._marks.apply()
        self.was_profiled = True
        self._stop_watching(None, keep=False)

    def finish(self, error: BaseException | None) -> None:
        if self.process == os.getpid():
            self._stop_watching(error, keep=True)
            self._marks.undo()
            start_up, self._start_up = self._start_up, None
            if start_up is not None:
                self._guard.call(_FOLDER_JOB, start_up.end, error)

    def _stop_watching(self, error: BaseException | None, keep: bool) -> None:
        watcher, self._watcher, self._wants_watcher = self._watcher, None, False
        self._hooks.close()
        if watcher is not None:
            self.was_profiled |= watcher.close(error, keep)


_current: WatchedScript | None = None


@contextmanager
def profiled(began: float | None = None, file: str | None = None) -> Iterator[WatchedScript]:
    """Profile what this process runs inside the block."""
    global _current
    script = _current = WatchedScript(began, file)
    script.watch()
    try:
        yield script
    except BaseException as error:
        script.finish(error)
        raise
    finally:
        script.finish(None)
        _current = None


def _run_child(function: Callable[..., Any], *args: Any) -> Any:
    if _current is not None:  # a forked child has its parent's
        _current._stop_watching(None, keep=False)
    with profiled():
        return function(*args)


def _joined() -> WatchedScript:
    """A rank that Lightning starts runs the script without the command, and joins in when it is first heard from."""
    global _current
    if _current is None:
        script = _current = WatchedScript()
        atexit.register(lambda: script.finish(getattr(sys, "last_value", None)))
    return _current


def watch_from_here() -> None:
    """For a process that no command has wrapped. Its run ends as the process does."""
    if _current is None:
        _joined().watch()


def take_over(as_callbacks: bool = False) -> list[Any]:
    """Stop watching, as a Trainer or `profile()` makes its own runs, and return what the command adds to those."""
    if not switch("LIGHTNING_PROF"):
        return []
    options = CommandOptions.from_environment()
    if _current is not None or options.marks:
        _joined().hand_over()
    return options.requested(as_callbacks)
