"""Turns a Trainer's actions into phases, steps and epochs.

All that depends on Lightning's action names or private fields is in this module. It tells classes by name, never by
`isinstance`, so that a `pytorch_lightning` Trainer works like a `lightning.pytorch` one.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from torch.compiler import is_dynamo_compiling

from lightning_prof._patches import Decorator, Patches, between
from lightning_prof._phases import STAGE_PHASE, TRANSFER_HOOKS, top_of
from lightning_prof.callbacks.stand_in import Context, DelegatingStandIn, StandIn
from lightning_prof.recording.marks import Mark, clean_name, phase
from lightning_prof.recording.tree import Node

if TYPE_CHECKING:
    from lightning_prof.callbacks.session import Session

_HOOK_PREFIX = {"fit": "on_train", "validate": "on_validation", "test": "on_test", "predict": "on_predict"}
_FETCHES = {
    "train_dataloader_next": "gradient",
    "val_next": "validation",
    "test_next": "test",
    "predict_next": "predict",
}
_BARE_ACTIONS = {
    "run_training_batch": "gradient",
    "optimizer_step": "gradient/optimizer",
    "save_checkpoint": "checkpoint",
}
_STRATEGY_HOOKS = {
    "training_step": "gradient/forward",
    "backward": "gradient/backward",
    "validation_step": "validation/forward",
    "test_step": "test/forward",
    "predict_step": "predict/forward",
}
_MODULE_HOOKS = {
    "optimizer_step": "gradient/optimizer",
    "optimizer_zero_grad": "gradient/zero_grad",
    "lr_scheduler_step": "gradient/scheduler",
}
_PART_OF_ANOTHER_PHASE = ("on_save_checkpoint", "state_dict", "transfer_batch_to_device")
_LIGHTNING_DEFAULTS = (".callbacks.callback", ".core.hooks", ".core.module", ".core.datamodule")
_COLLECTIVES = ("barrier", "broadcast", "all_gather", "reduce_boolean_decision")


def is_a(instance: object, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(instance).__mro__)


def session_of(trainer: Any) -> "Session | None":
    return trainer.profiler.session if isinstance(trainer.profiler, StandIn) else None


def _automatic(path: str) -> Mark:
    return Mark(clean_name(path), automatic=True)


class _Calls:
    """A context made of two callables, with no Python call of its own: a step enters twenty."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, on_enter: Callable[[], object], on_exit: Callable[..., object]) -> None:
        self.__enter__, self.__exit__ = on_enter, on_exit


def _calling(on_enter: Callable[[], object] = "".format, on_exit: Callable[..., object] = "".format) -> Context:
    """The default is written in C, ignores its arguments and returns a false value."""
    return cast(Context, _Calls(on_enter, on_exit))


_UNTIMED = _calling()


def _preceded(context: Context, first: Callable[[], object]) -> Context:
    enter = context.__enter__

    def on_enter() -> None:
        first()
        enter()

    return _calling(first if context is _UNTIMED else on_enter, context.__exit__)


class _Transfer(Mark):
    """A batch transfer, which has one action name in every loop."""

    __slots__ = ("_in_validation",)

    def __init__(self, stage: str, child: str = "") -> None:
        super().__init__(clean_name(f"{STAGE_PHASE[stage]}/transfer/{child}"), automatic=True)
        self._in_validation = clean_name(f"validation/transfer/{child}")

    def name_inside(self, node: Node) -> str:
        return self._in_validation if top_of(node.path) == "validation" else self.name


class Probe:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self._trainer = session.trainer
        self.user_profiler = self._trainer.profiler
        kind = StandIn if type(self.user_profiler).__name__ == "PassThroughProfiler" else DelegatingStandIn
        self._stand_in = kind(session, self.user_profiler, self._classify)
        self._patches = Patches()
        self._steps_fetch = False
        self._epoch_loop = self._trainer.fit_loop.epoch_loop

    # Installing

    def install(self) -> None:
        self._trainer.profiler = self._stand_in

    def remove(self) -> None:
        if self._trainer.profiler is self._stand_in:
            self._trainer.profiler = self.user_profiler

    def wrap_methods(self) -> None:
        """Time what no action covers."""
        trainer, session, wrap = self._trainer, self.session, self._patches.wrap
        self._steps_fetch = self.steps_fetch_their_own_batches()
        for logger in trainer.loggers:
            for name in ("log_metrics", "save"):
                wrap(logger, name, _automatic(f"logging/{type(logger).__name__}"))
        if trainer.world_size > 1:
            for name in _COLLECTIVES:
                wrap(trainer.strategy, name, self._as_rank_wait)
            # `self.log` remembers `strategy.reduce` and refuses a different one later, so wrap what that calls.
            for home in {sys.modules[kind.__module__] for kind in type(trainer.strategy).__mro__}:
                wrap(home, "_sync_ddp_if_available", self._as_rank_wait)
            wrap(self._epoch_loop, "_broadcast_sigterm_tensor", _automatic("rank_wait"))
        if session.stage != "fit":
            wrap(trainer._active_loop, "on_run_end", between(session.end_step))
            if session.stage != "predict":
                wrap(trainer._results, "_get_cache", _timing_reductions(f"{STAGE_PHASE[session.stage]}/metrics"))
            return
        wrap(self._epoch_loop._results, "_get_cache", _timing_reductions("logging/metrics"))
        wrap(self._epoch_loop.val_loop._results, "_get_cache", _timing_reductions("validation/metrics"))
        wrap(trainer.fit_loop, "on_advance_start", between(lambda: session.begin_epoch(trainer.current_epoch)))
        wrap(trainer.fit_loop, "on_advance_end", between(after=lambda: session.end_epoch(self._epoch_is_complete())))
        wrap(self._epoch_loop, "on_run_start", _automatic("gradient/data/start"))
        if trainer.reload_dataloaders_every_n_epochs:
            wrap(trainer.fit_loop, "setup_data", _automatic("gradient/data/reload"))
        wrap(self._epoch_loop.val_loop, "reset", _automatic("validation/data/start"))
        wrap(self._epoch_loop.val_loop, "run", _automatic("validation"))
        wrap(self._epoch_loop.val_loop, "run", between(session.end_step))
        if not trainer.lightning_module.automatic_optimization:
            wrap(trainer.strategy, "backward", _automatic("gradient/backward"))
            wrap(trainer.precision_plugin, "clip_gradients", _automatic("gradient/clip"))
            for optimizer in trainer.strategy._lightning_optimizers:
                wrap(optimizer, "zero_grad", _automatic("gradient/zero_grad"))

    def unwrap_methods(self) -> None:
        self._patches.undo()
        self._stand_in.contexts.clear()

    def _as_rank_wait(self, function: Callable[..., Any]) -> Callable[..., Any]:
        waiting = _automatic("rank_wait")(function)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            # Waiting for rank 0 to write a checkpoint is the checkpoint's cost.
            saving = not is_dynamo_compiling() and top_of(self.session.recorder.current.path) == "checkpoint"
            return (function if saving else waiting)(*args, **kwargs)

        return wrapped

    # Naming actions

    def _classify(self, action_name: str) -> Context:
        session = self.session
        kind, _, rest = action_name.partition("]")
        owner, _, hook = rest.rpartition(".")  # a callback's state key may hold dots
        if kind == "[LightningModule" and hook == "teardown":
            return _calling(session.close)
        if hook == f"{_HOOK_PREFIX[session.stage]}_start" and self._is_our_loop():
            session.start()
        if not session.recording:
            return _UNTIMED
        if action_name == "run_training_epoch":
            context = _calling(on_exit=self._batches_ended)
        elif action_name in _BARE_ACTIONS:
            context = _automatic(_BARE_ACTIONS[action_name])
        elif kind.startswith("[") and hook:
            context = self._classify_hook(kind[1:], owner, hook)
        else:  # the user's own `trainer.profiler.profile("name")`
            return phase(action_name) if action_name.strip("/ ") else _UNTIMED
        self._stand_in.contexts[action_name] = context
        return context

    def _is_our_loop(self) -> bool:
        """False while a learning-rate or batch-size finder runs a loop of its own, with the callbacks set aside."""
        return self.session.callbacks[0] in self._trainer.callbacks

    def _classify_hook(self, kind: str, owner: str, hook: str) -> Context:
        session, prefix = self.session, _HOOK_PREFIX[self.session.stage]
        if hook in _FETCHES:
            fetch = _automatic(f"{_FETCHES[hook]}/data")
            return _preceded(fetch, session.begin_step) if _FETCHES[hook] == STAGE_PHASE[session.stage] else fetch
        if kind == "Strategy" and hook == f"{prefix}_end":  # the last hook of the loop
            return _calling(lambda: session.finish(None) if self._is_our_loop() else None)
        context = self._phase_of_hook(kind, owner, hook)
        if hook == f"{prefix}_batch_start" and self.steps_fetch_their_own_batches():
            return _preceded(context, session.begin_step)  # the fetch comes later, inside the step
        if hook == "on_train_batch_end":  # a hook of our own here would cost more than all the rest of this
            return _preceded(context, self._train_batch_done)
        return context

    def _train_batch_done(self) -> None:
        if self.session.span.step is not None:  # each callback's hook comes here
            return
        trainer, loop = self._trainer, self._epoch_loop
        batch = trainer.fit_loop._data_fetcher._batch if self._steps_fetch else loop._results.batch
        step, every = loop._batches_that_stepped, trainer.log_every_n_steps
        # As Lightning decides whether to write to the loggers.
        logs = every and ((step + 1) % every == 0 or trainer.should_stop) and not self._is_accumulating()
        self.session.batch_done(batch, step, bool(logs))

    def _is_accumulating(self) -> bool:
        return bool(self._trainer.lightning_module.automatic_optimization and self._epoch_loop._should_accumulate())

    def _batches_ended(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.session.end_step()

    def _phase_of_hook(self, kind: str, owner: str, hook: str) -> Context:
        trainer = self._trainer
        if kind == "Strategy":
            if hook == "batch_to_device":
                return _Transfer(self.session.stage)
            return _automatic(_STRATEGY_HOOKS[hook]) if hook in _STRATEGY_HOOKS else _UNTIMED
        if hook in _PART_OF_ANOTHER_PHASE:
            return _UNTIMED
        if kind == "Callback":
            owners = [one for one in trainer.callbacks if one.state_key == owner and one not in self.session.callbacks]
        else:
            owners = [trainer.datamodule if kind == "LightningDataModule" else trainer.lightning_module]
        owners = [one for one in owners if _overrides(one, hook)]
        if kind == "LightningModule" and hook in _MODULE_HOOKS:
            return _automatic(_MODULE_HOOKS[hook])
        if hook == "configure_gradient_clipping":
            return _automatic("gradient/clip") if owners or trainer.gradient_clip_val else _UNTIMED
        if not owners:
            return _UNTIMED
        if hook in TRANSFER_HOOKS:
            return _Transfer(self.session.stage, hook)
        if is_a(owners[0], "ProgressBar"):
            return _automatic("logging/progress_bar")
        return _automatic(f"hooks/{type(owners[0]).__name__}.{hook}")

    # What the Trainer knows

    def logger_step(self) -> int | None:
        return int(self._epoch_loop._batches_that_stepped) if self.session.stage == "fit" else None

    def optimizer_steps(self) -> int:
        return int(self._trainer.global_step)

    def _epoch_is_complete(self) -> bool:
        return bool(self._epoch_loop._num_ready_batches_reached())

    def loaders(self) -> list[Any]:
        """The loaders of this stage."""
        return _loaders_of(self._trainer._active_loop)

    def validation_loaders(self) -> list[Any]:
        return _loaders_of(self._epoch_loop.val_loop) if self.session.stage == "fit" else []

    def steps_fetch_their_own_batches(self) -> bool:
        """Whether the step method takes `dataloader_iter`."""
        return is_a(self._trainer._active_loop._data_fetcher, "_DataLoaderIterDataFetcher")

    def module_overrides(self, hook: str) -> bool:
        return _overrides(self._trainer.lightning_module, hook)

    def runs_in_child_process(self) -> bool:
        return is_a(self._trainer.strategy.launcher, "_MultiProcessingLauncher")


def _loaders_of(loop: Any) -> list[Any]:
    combined = getattr(loop, "_combined_loader", None)
    return list(combined.flattened) if combined is not None else []


def _timing_reductions(path: str) -> Decorator:
    """Times `compute` of what `self.log` holds, which runs in whichever hook first reads an epoch's metrics."""

    def decorate(read: Callable[..., Any]) -> Callable[..., Any]:
        timed = _automatic(path)(read)

        def wrapped(metric: Any, on_step: bool) -> Any:
            computes = not on_step and metric.meta.on_epoch and metric._computed is None
            return (timed if computes else read)(metric, on_step)

        return wrapped

    return decorate


def _overrides(owner: object, hook: str) -> bool:
    home = getattr(getattr(owner, hook, None), "__module__", None) or ""
    return not (home.startswith(("lightning.", "pytorch_lightning.")) and home.endswith(_LIGHTNING_DEFAULTS))
