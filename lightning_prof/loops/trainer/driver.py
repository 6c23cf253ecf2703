"""Drives a run from the actions that a Trainer reports to its profiler."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

from lightning_prof._origins import is_a
from lightning_prof._patches import Patches, between
from lightning_prof._phases import STAGE_PHASE
from lightning_prof._report import Report
from lightning_prof.engine import run as engine
from lightning_prof.engine.head_start import HeadStart
from lightning_prof.engine.options import Options
from lightning_prof.engine.plan import detects_envs
from lightning_prof.engine.run import Run
from lightning_prof.loops.trainer.hooks import phase_of_hook, steps_fetch_their_own_batches
from lightning_prof.loops.trainer.loop import TrainerLoop
from lightning_prof.loops.trainer.prefetch import starting_at_a_rollout
from lightning_prof.loops.trainer.profiler import ActionProfiler, Context, DelegatingProfiler
from lightning_prof.loops.trainer.wrapping import wrap_trainer
from lightning_prof.recording.marks import Mark, automatic_phase, phase
from lightning_prof.recording.recorder import Recorder
from lightning_prof.report.schema import Status

_HOOK_PREFIX = {"fit": "on_train", "validate": "on_validation", "test": "on_test", "predict": "on_predict"}
_FETCHES = {
    "train_dataloader_next": "gradient",
    "val_next": "validation",
    "test_next": "test",
    "predict_next": "predict",
}
_BARE_ACTIONS = {"run_training_batch": "gradient", "optimizer_step": "gradient/optimizer"}
_SET_UP_HOOKS = ("setup", "configure_model", "on_fit_start")
_ENTRY_FUNCTIONS = frozenset(("_fit_impl", "_validate_impl", "_test_impl", "_predict_impl"))
_UNTIMED = nullcontext()


class _Calls:
    """A context made of two callables."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, on_enter: Callable[[], object], on_exit: Callable[..., object]) -> None:
        self.__enter__, self.__exit__ = on_enter, on_exit


def _preceded(context: Context, first: Callable[[], object]) -> Context:
    def on_enter() -> None:
        first()
        context.__enter__()

    return cast(Context, _Calls(first if context is _UNTIMED else on_enter, context.__exit__))


def _steps_of_a_call(trainer: Any) -> list[tuple[object, str]]:
    """The methods that follow the callbacks' `setup`, apart from hooks."""
    restoring = ("_restore_modules_and_callbacks", "restore_training_state")
    return [
        (trainer.strategy, "setup"),
        *((trainer._checkpoint_connector, name) for name in restoring),
        (trainer, "_run_stage"),
    ]


def only_tunes(trainer: Any) -> bool:
    """`Tuner` calls `fit` with a finder that ends it before training. That must not replace the last report."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def head_start_for(callbacks: Sequence[Options]) -> HeadStart:
    return HeadStart(engine.clock(), callbacks, _ENTRY_FUNCTIONS)


class TrainerDriver:
    """One `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, trainer: Any, callbacks: Sequence[Options], head_start: HeadStart) -> None:
        if isinstance(trainer.profiler, ActionProfiler):  # this stage was started from inside another
            trainer.profiler.driver.abandon()
        self._trainer, self._callbacks = trainer, callbacks
        self._loop = TrainerLoop(trainer)
        self._stage = self._loop.stage
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._steps_fetch = self._closed = False
        self._patches = Patches()
        self.run = Run(self._loop, callbacks, head_start)
        self._timeline = self.run.timeline
        kind = ActionProfiler if type(trainer.profiler).__name__ == "PassThroughProfiler" else DelegatingProfiler
        self._profiler = trainer.profiler = kind(self, trainer.profiler, self._classify)
        # Lightning's `on_exception` never fires in a child process, nor after another callback's has raised.
        for owner, name in _steps_of_a_call(trainer):
            self._patches.wrap(owner, name, self._ending_on_error)
        if self._stage == "fit":
            early = starting_at_a_rollout(self._may_start, self._start, detects_envs(callbacks))
            self._patches.wrap(trainer.fit_loop, "setup_data", early)
        self.run.claim_folder()
        self.run.set_up()
        self.run.save_running()

    # The run's life

    def _may_start(self) -> bool:
        return self._is_our_loop() and not self.run.has_started

    def _start(self) -> Recorder:
        run, timeline = self.run, self._timeline
        self._steps_fetch = steps_fetch_their_own_batches(self._trainer)
        job = "timing loggers, loaders and epochs"
        run.guard.call(job, wrap_trainer, self._trainer, self._stage, timeline, self._patches)
        if self._stage == "fit" and any(is_a(logger, "WandbLogger") for logger in self._trainer.loggers):
            self._patches.wrap(self._trainer._logger_connector, "update_train_step_metrics", between(self._join_row))
        self._loop.note_start()
        run.start()
        if self._stage != "fit":
            timeline.recorder.enter(automatic_phase(STAGE_PHASE[self._stage]))
            timeline.begin_epoch(0)
        return timeline.recorder

    def finish(self, error: BaseException | None, status: Status | None = None) -> None:
        self._patches.undo()
        self._profiler.contexts.clear()
        if self.run.finish(error, status) and self.run.report is not None:
            report, launcher = Report(**vars(self.run.report)), self._trainer.strategy.launcher
            for callback in self._callbacks:
                callback._receive(report, is_a(launcher, "_MultiProcessingLauncher") and self._trainer.local_rank == 0)

    def fail(self, error: BaseException) -> None:
        self.finish(error)
        self.close()

    def _ending_on_error(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                self.fail(error)
                raise

        return wrapped

    def _end_on_error(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)

    def abandon(self) -> None:
        """End a run whose Trainer has gone on to another stage."""
        self.finish(None, "finished" if self._timeline.epoch is None else "interrupted")
        self.close()

    def close(self) -> None:
        """Give the Trainer its own profiler back, and print the report, now that the progress bar is gone."""
        self.finish(None, "finished")
        if self._trainer.profiler is self._profiler:
            self._trainer.profiler = self._profiler.replaced
        if not self._closed:
            self._closed = True
            self.run.show()

    # Actions

    def _classify(self, action_name: str) -> Context:
        kind, _, rest = action_name.partition("]")
        owner, _, hook = rest.rpartition(".")  # a callback's state key may hold dots
        if kind == "[LightningModule" and hook == "teardown":
            return _preceded(_UNTIMED, self.close)
        if hook == f"{_HOOK_PREFIX[self._stage]}_start" and self._may_start():
            self._start()
        if hook in _SET_UP_HOOKS and not self.run.has_started:
            return cast(Context, _Calls(_UNTIMED.__enter__, self._end_on_error))
        if not self._timeline.recording or action_name == "save_checkpoint":
            return _UNTIMED
        if action_name == "run_training_epoch":
            context = cast(Context, _Calls(_UNTIMED.__enter__, self._batches_ended))
        elif action_name in _BARE_ACTIONS:
            context = self._timing(automatic_phase(_BARE_ACTIONS[action_name]))
        elif kind.startswith("[") and hook:
            context = self._classify_hook(kind[1:], owner, hook)
        else:  # the user's own `trainer.profiler.profile("name")`
            return phase(action_name) if action_name.strip("/ ") else _UNTIMED
        self._profiler.contexts[action_name] = context
        return context

    def _classify_hook(self, kind: str, owner: str, hook: str) -> Context:
        prefix, begin_step = _HOOK_PREFIX[self._stage], self._timeline.begin_step
        if hook in _FETCHES:
            fetch = self._timing(automatic_phase(f"{_FETCHES[hook]}/data"))
            return _preceded(fetch, begin_step) if _FETCHES[hook] == STAGE_PHASE[self._stage] else fetch
        if kind == "Strategy" and hook == f"{prefix}_end":  # the last hook of the loop
            return _preceded(_UNTIMED, lambda: self.finish(None) if self._is_our_loop() else None)
        context = self._timing(phase_of_hook(self._trainer, self._stage, kind, owner, hook))
        if hook == f"{prefix}_batch_start" and self._steps_fetch:
            return _preceded(context, begin_step)  # the fetch comes later, inside the step
        if hook == "on_train_batch_end":  # a hook of our own here would cost more than all the rest of this
            return _preceded(context, self._train_batch_done)
        return context

    def _timing(self, mark: Mark | None) -> Context:
        """The Trainer's actions all come on its own thread, so they go straight to the recorder."""
        if mark is None:
            return _UNTIMED
        recorder = self._timeline.recorder
        return cast(Context, _Calls(partial(recorder.enter, mark), partial(recorder.leave, mark)))

    def _is_our_loop(self) -> bool:
        """False while a learning-rate or batch-size finder runs a loop of its own, with the callbacks set aside."""
        return self._callbacks[0] in self._trainer.callbacks

    def _train_batch_done(self) -> None:
        if self._timeline.span.step is not None:  # each callback's hook comes here
            return
        trainer, loop = self._trainer, self._epoch_loop
        batch = trainer.fit_loop._data_fetcher._batch if self._steps_fetch else loop._results.batch
        step, every = loop._batches_that_stepped, trainer.log_every_n_steps
        self._timeline.batch_done(batch, step)
        # As Lightning decides whether to write to the loggers.
        if every and ((step + 1) % every == 0 or trainer.should_stop) and not self._is_accumulating():
            self.run.metrics.write_after_step()

    def _join_row(self) -> None:
        """End the step just before Lightning writes its row, so that W&B gets our metrics in that row."""
        if self.run.metrics.is_due:
            self._timeline.end_step()

    def evaluation_batch_done(self, batch: Any) -> None:
        if self._stage != "fit" and self._timeline.recording:
            self._timeline.batch_done(batch)

    def _is_accumulating(self) -> bool:
        return bool(self._trainer.lightning_module.automatic_optimization and self._epoch_loop._should_accumulate())

    def _batches_ended(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self._timeline.recording:
            self._timeline.end_step()
