"""What all of the profiler's callbacks have in common."""

import copy
import weakref
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer

from lightning_prof._errors import Guard, InputError
from lightning_prof._report import Report
from lightning_prof._switches import switch
from lightning_prof.engine.config import Kind, Options, without_second_set
from lightning_prof.engine.standby import Standby
from lightning_prof.loops.trainer.before_setup import fail_before_setup, set_earlier_run_aside
from lightning_prof.loops.trainer.driver import TrainerDriver, only_tunes, standby_for
from lightning_prof.loops.trainer.handoff import Handoff
from lightning_prof.loops.trainer.namespaces import Callback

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


class ProfilerCallback(Options, Callback):
    """The first of these in a Trainer starts one run for all, and passes the Trainer's hooks on to it."""

    def __init__(self, kind: Kind, **options: Any) -> None:
        super().__init__(kind, type(self).__name__, **options)
        self._driver: weakref.ref[TrainerDriver] | None = None  # the Trainer keeps it, for as long as it runs
        self._standby: Standby | None = None
        self._handoff = Handoff()
        # Lightning skips a hook that is None; even an empty one costs microseconds on every step.
        for hook in _UNUSED_STEP_HOOKS:
            if getattr(type(self), hook) is getattr(Callback, hook):
                vars(self)[hook] = None

    @property
    def report(self) -> Report | None:
        """The report of the latest run, or None before one has ended."""
        return self._handoff.receive()

    def _receive(self, report: Report, to_parent: bool) -> None:
        self._handoff.send(report, to_parent)

    def profile(self, action_name: str) -> NoReturn:
        """Lightning calls this only on what was given as `Trainer(profiler=)`."""
        name = type(self).__name__
        raise InputError(f"{name} is a callback. Pass it as Trainer(callbacks=[{name}()]), not as profiler=.")

    def __setattr__(self, name: str, value: Any) -> None:
        """The Trainer sets `log` on each callback. That is the only sign of its call before `prepare_data` runs."""
        super().__setattr__(name, value)
        if name != "log":
            return
        trainer = getattr(getattr(value, "__self__", None), "_trainer", None)
        if trainer is None:
            return
        self._cancel_standby()
        ours = self._led_by_this(trainer)
        if ours:
            self._standby = standby_for(ours)
            quiet = Guard(is_silent=True)  # the run itself will say what is wrong with its folder
            quiet.call("moving the earlier run", set_earlier_run_aside, trainer, ours, quiet)

    def _led_by_this(self, trainer: Any) -> list["ProfilerCallback"]:
        """The callbacks of the run, if there is to be one and this callback is their first."""
        ours = _callbacks_to_keep(trainer)
        if ours[:1] != [self] or switch("LIGHTNING_PROF") is False or only_tunes(trainer):
            return []
        return ours

    def _cancel_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.cancel()

    def _running_driver(self) -> TrainerDriver | None:
        return None if self._driver is None else self._driver()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._driver = None
        _drop_second_set(trainer)
        ours = self._led_by_this(trainer)
        if not ours:
            self._cancel_standby()
            return
        standby, self._standby = self._standby or standby_for(ours), None
        driver = standby.make_run(lambda: TrainerDriver(trainer, ours, standby))
        if driver is not None:
            self._driver = weakref.ref(driver)
            driver.open()

    def _on_evaluation_batch_end(
        self, trainer: Trainer, pl_module: object, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        driver = self._running_driver()
        if driver is not None:
            driver.evaluation_batch_done(batch)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        standby = self._standby
        if standby is not None:  # the call has begun, and `setup` has not been reached
            ours = self._led_by_this(trainer)
            standby.guard.call("saving the report", fail_before_setup, trainer, ours, standby, exception)
        self._cancel_standby()
        driver = self._running_driver()
        if driver is not None:
            driver.fail(exception)

    def __copy__(self) -> "ProfilerCallback":
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _handoff=copy.copy(self._handoff))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # `log` and `log_dict` are the module's, set by the Trainer: they would drag the whole model into a copy.
        kept = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return {**kept, "_driver": None, "_standby": None}


def _callbacks_to_keep(trainer: Any) -> list[ProfilerCallback]:
    return without_second_set([callback for callback in trainer.callbacks if isinstance(callback, ProfilerCallback)])


def _drop_second_set(trainer: Any) -> None:
    kept = _callbacks_to_keep(trainer)
    trainer.callbacks = [
        callback for callback in trainer.callbacks if callback in kept or not isinstance(callback, ProfilerCallback)
    ]
