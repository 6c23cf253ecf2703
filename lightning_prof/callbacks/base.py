"""What all of the profiler's callbacks have in common."""

import copy
import weakref
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer

from lightning_prof._errors import Guard, InputError
from lightning_prof._report import Report
from lightning_prof._switches import switch
from lightning_prof.engine.head_start import HeadStart
from lightning_prof.engine.options import Kind, Options
from lightning_prof.engine.plan import without_second_set
from lightning_prof.loops.trainer.before_setup import fail_before_setup, set_earlier_run_aside
from lightning_prof.loops.trainer.driver import TrainerDriver, head_start_for, only_tunes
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
        self._head_start: HeadStart | None = None
        self._handoff = Handoff()
        # Lightning skips a hook that is None; even an empty one costs microseconds on every step.
        unused = (hook for hook in _UNUSED_STEP_HOOKS if getattr(type(self), hook) is getattr(Callback, hook))
        vars(self).update(dict.fromkeys(unused))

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
        if name == "log" and (trainer := getattr(getattr(value, "__self__", None), "_trainer", None)) is not None:
            self._drop_head_start()
            if ours := self._led_by_this(trainer):
                self._head_start = head_start_for(ours)
                quiet = Guard(is_silent=True)  # the run itself will say what is wrong with its folder
                quiet.call("moving the earlier run", set_earlier_run_aside, trainer, ours, quiet)

    def _led_by_this(self, trainer: Any) -> list["ProfilerCallback"]:
        """The callbacks of the run, if there is to be one and this callback is their first."""
        ours = without_second_set([one for one in trainer.callbacks if isinstance(one, ProfilerCallback)])
        return ours if ours[:1] == [self] and switch("LIGHTNING_PROF") is not False and not only_tunes(trainer) else []

    def _drop_head_start(self) -> None:
        head_start, self._head_start = self._head_start, None
        if head_start is not None:
            head_start.sampler.stop()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._driver = None
        given: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        kept = without_second_set([one for one in given if isinstance(one, ProfilerCallback)])
        trainer.callbacks = [one for one in given if one in kept or not isinstance(one, ProfilerCallback)]  # type: ignore[attr-defined]
        if ours := self._led_by_this(trainer):
            head_start, self._head_start = self._head_start or head_start_for(ours), None
            with head_start.stopped_on_error():
                self._driver = weakref.ref(TrainerDriver(trainer, ours, head_start))
        self._drop_head_start()

    def _on_evaluation_batch_end(
        self, trainer: Trainer, pl_module: object, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if driver := self._driver and self._driver():
            driver.evaluation_batch_done(batch)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        head_start = self._head_start
        if head_start is not None:  # the call has begun, and `setup` has not been reached
            ours = self._led_by_this(trainer)
            head_start.guard.call("saving the report", fail_before_setup, trainer, ours, head_start, exception)
        self._drop_head_start()
        if driver := self._driver and self._driver():
            driver.fail(exception)

    def __copy__(self) -> "ProfilerCallback":
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _handoff=copy.copy(self._handoff))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # `log` and `log_dict` are the module's, set by the Trainer: they would drag the whole model into a copy.
        kept = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return {**kept, "_driver": None, "_head_start": None}
