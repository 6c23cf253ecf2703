"""What all of the profiler's callbacks have in common."""

import copy
import weakref
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer

from lightning_prof._errors import InputError
from lightning_prof._report import Report
from lightning_prof._switches import switch
from lightning_prof.engine.options import Kind, Options
from lightning_prof.engine.plan import without_second_set
from lightning_prof.loops.trainer.driver import TrainerDriver, only_tunes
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

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._driver = None
        given: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        ours = without_second_set([one for one in given if isinstance(one, ProfilerCallback)])
        trainer.callbacks = [one for one in given if one in ours or not isinstance(one, ProfilerCallback)]  # type: ignore[attr-defined]
        if self is ours[0] and switch("LIGHTNING_PROF") is not False and not only_tunes(trainer):
            self._driver = weakref.ref(TrainerDriver(trainer, ours))

    def _on_evaluation_batch_end(
        self, trainer: Trainer, pl_module: object, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if driver := self._driver and self._driver():
            driver.evaluation_batch_done(batch)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if driver := self._driver and self._driver():
            driver.fail(exception)

    def __copy__(self) -> "ProfilerCallback":
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _handoff=copy.copy(self._handoff))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # `log` and `log_dict` are the module's, set by the Trainer: they would drag the whole model into a copy.
        kept = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return {**kept, "_driver": None}
