"""Profiles an unmodified script. It is watched as a plain loop, until a Trainer or a `profile()` of its own takes over.

Nothing here imports torch before the script does, since the script may first set variables that torch reads.
"""

import atexit
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof._imports import own_imports
from lightning_prof._origins import is_a
from lightning_prof._patches import around
from lightning_prof._switches import switch
from lightning_prof.engine import history
from lightning_prof.engine.config import Options, without_second_set
from lightning_prof.hooks.commands import NEW_PROCESSES, TRAINER_CALLS
from lightning_prof.hooks.installer import bound, calling, installed, on_import, wrapping
from lightning_prof.loops.command_options import CommandOptions, is_under_a_command
from lightning_prof.loops.named_marks import NamedMarks
from lightning_prof.loops.start_up import StartUp

_Loan = tuple[Any, list[Any]]  # a Trainer, and the callbacks that it has for one call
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
        self._trainer_hooks: ExitStack | None = None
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

    def follow_trainers(self) -> None:
        """A Trainer has the command's callbacks only during a call, since scripts index `trainer.callbacks`."""
        if self._trainer_hooks is None:
            self._trainer_hooks = ExitStack()
            lending = wrapping(lambda call: around(call, self._lend_callbacks, _take_callbacks_back))
            self._trainer_hooks.enter_context(installed(bound(TRAINER_CALLS, lending), self._guard))

    def _lend_callbacks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Loan | None:
        trainer = args[0]
        if switch("LIGHTNING_PROF") is False or any(map(_is_a_commands, trainer.callbacks)):  # a call inside a call
            return None
        lent = self._options.requested(as_callbacks=True)
        others = [callback for callback in trainer.callbacks if not is_a(callback, "Checkpoint")]
        trainer.callbacks = [*trainer.callbacks]
        trainer.callbacks[len(others) : len(others)] = lent  # Lightning keeps checkpoints last
        return trainer, lent

    def finish(self, error: BaseException | None) -> None:
        if self.process == os.getpid():
            self._stop_watching(error, keep=True)
            self._marks.undo()
            if self._trainer_hooks is not None:
                self._trainer_hooks.close()
            start_up, self._start_up = self._start_up, None
            if start_up is not None:
                self._guard.call(_FOLDER_JOB, start_up.end, error)

    def _stop_watching(self, error: BaseException | None, keep: bool) -> None:
        watcher, self._watcher, self._wants_watcher = self._watcher, None, False
        self._hooks.close()
        if watcher is not None:
            self.was_profiled |= watcher.close(error, keep)


def _is_a_commands(callback: object) -> bool:
    return isinstance(callback, Options) and callback._is_automatic


def _take_callbacks_back(loan: _Loan | None, result: Any, error: BaseException | None) -> None:
    if loan is not None:
        trainer, lent = loan
        trainer.callbacks = [callback for callback in trainer.callbacks if id(callback) not in map(id, lent)]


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
        # The script that the command runs may have started this one, and may read its output.
        history.of_this_process.prints_to_stderr = is_under_a_command() and not multiprocessing.parent_process()
        atexit.register(lambda: script.finish(getattr(sys, "last_value", None)))
    return _current


def watch_from_here() -> None:
    """For a process that no command has wrapped. Its run ends as the process does."""
    if _current is None:
        _joined().watch()


def take_over() -> list[Any]:
    """Stop watching, as `profile()` makes its own run, and return the options that the command adds to it."""
    if not switch("LIGHTNING_PROF"):
        return []
    if _current is not None or is_under_a_command():
        _joined().hand_over()
    return CommandOptions.from_environment().requested(as_callbacks=False)


def callbacks_of_a_new_trainer() -> list[Any]:
    """Stop watching, as a Trainer makes its own runs, and return the callbacks that it should keep."""
    if _current is not None or is_under_a_command():
        _joined().hand_over()
    if not is_under_a_command():  # the user has set LIGHTNING_PROF=1
        return CommandOptions().requested(as_callbacks=True)
    _joined().follow_trainers()
    return []
