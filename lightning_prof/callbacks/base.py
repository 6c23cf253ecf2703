"""What all of the profiler's callbacks have in common."""

import copy
import os
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_prof._errors import InputError
from lightning_prof._report import Report
from lightning_prof._switches import switch
from lightning_prof.callbacks.handoff import Handoff
from lightning_prof.callbacks.options import SharedOptions, check_count, check_flags, require
from lightning_prof.callbacks.probe import session_of
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool

_UNUSED_STEP_HOOKS = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_validation_batch_start",
    "on_test_batch_start",
    "on_predict_batch_start",
)


class ProfilerCallback(Callback):
    """The first of these in a Trainer opens one session for all, and passes the Trainer's hooks on to it."""

    _one_of_a_kind = True
    _is_automatic = False  # added by `lightning-prof run` or LIGHTNING_PROF=1
    _experiment_config: dict[str, Any] | None = None  # set by the commands, for W&B

    def __init__(
        self, *, dirpath: str | Path | None = None, warmup_steps: int | None = None, sync_device: bool | None = None
    ) -> None:
        is_path = dirpath is None or (isinstance(dirpath, str | os.PathLike) and bool(os.fspath(dirpath)))
        require(self, "dirpath", dirpath, is_path, "a folder's path or URL")
        check_count(self, "warmup_steps", warmup_steps, 0, optional=True)
        if sync_device is not None:
            check_flags(self, sync_device=sync_device)
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.warmup_steps = warmup_steps
        self.sync_device = sync_device
        self._session: Session | None = None
        self._handoff = Handoff()

    @property
    def report(self) -> Report | None:
        """The report of the latest run, or None before one has ended."""
        return self._handoff.receive()

    def profile(self, action_name: str) -> NoReturn:
        """Lightning calls this only on what was given as `Trainer(profiler=)`."""
        name = type(self).__name__
        raise InputError(f"{name} is a callback. Pass it as Trainer(callbacks=[{name}()]), not as profiler=.")

    def _parts(self) -> list["ProfilerCallback"]:
        """The callbacks that this one stands for, unless one of their kind is given beside it."""
        return []

    def _tools(self, session: Session) -> list[Tool]:
        return []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._session = None
        ours = _without_second_set(trainer)
        if self is not ours[0] or switch("LIGHTNING_PROF") is False:
            return
        if (earlier := session_of(trainer)) is not None:  # a stage was started from inside another
            earlier.abandon()
        session = Session(trainer, SharedOptions.agreed_by(ours), ours)
        session.open([tool for callback in _active(ours, session) for tool in callback._tools(session)])
        self._session = session

    def _on_evaluation_batch_end(self, trainer: Trainer, pl_module: object, outputs: Any, batch: Any, *_: Any) -> None:
        if self._session is not None and self._session.stage != "fit":
            self._session.batch_done(batch)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end  # type: ignore[assignment]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (session := self._session) is not None:
            session.finish(exception)
            session.close()

    def __copy__(self) -> "ProfilerCallback":
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _handoff=copy.copy(self._handoff))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # `log` and `log_dict` are the module's, set by the Trainer: they would drag the whole model into a copy.
        kept = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return {**kept, "_session": None}


# Lightning skips a hook that is None; even an empty one costs microseconds on every step.
for _hook in _UNUSED_STEP_HOOKS:
    setattr(ProfilerCallback, _hook, None)


def _without_second_set(trainer: Any) -> list[ProfilerCallback]:
    """Take out automatic callbacks of a kind that the script has itself, and return the profiler's that remain."""
    ours = [callback for callback in trainer.callbacks if isinstance(callback, ProfilerCallback)]
    given = [callback for callback in ours if not callback._is_automatic]
    for automatic in (callback for callback in ours if callback._is_automatic):
        for callback in given if automatic.dirpath else ():
            callback.dirpath = automatic.dirpath  # the command line wins
        if any(isinstance(callback, type(automatic)) for callback in given):
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not automatic]
    return [callback for callback in ours if callback in trainer.callbacks]


def _active(given: list[ProfilerCallback], session: Session) -> list[ProfilerCallback]:
    """The callbacks that take part: those given, and the suite's own where none of that kind is given."""
    active: list[ProfilerCallback] = []
    for callback in dict.fromkeys(given):
        if callback._one_of_a_kind and any(type(other) is type(callback) for other in active):
            kind = type(callback).__name__
            session.guard.warn(f"two of {kind}", f"the Trainer has two {kind} callbacks. Only the first is used.")
        else:
            active.append(callback)
    parts = [part for callback in active for part in callback._parts()]
    return [part for part in parts if not any(isinstance(other, type(part)) for other in active)] + active
