"""Runs a LightningModule's step once more, as a dry run. Its optimizers do not update, and it logs nowhere."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from lightning_prof._errors import Guard, ignoring_faults
from lightning_prof._origins import is_a
from lightning_prof._patches import Patches
from lightning_prof.hooks.installer import attach_to, bound, wrapping
from lightning_prof.hooks.lightning import STEP_METHODS
from lightning_prof.loops.trainer.hooks import overrides, steps_fetch_their_own_batches
from lightning_prof.tensors.copies import copy_batch
from lightning_prof.tensors.dry_run import DryRun, dry_run

_STEP_METHOD = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_SHARDING_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy")


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _IdleOptimizer(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        return None if closure is None else closure()

    def toggle_model(self, sync_grad: bool = True) -> nullcontext[None]:
        return nullcontext()

    @property
    def optimizer(self) -> "_IdleOptimizer":
        return self


class _TrainerView:
    """Reads from the Trainer, and keeps what is set on it to itself. What a step can change through it is a copy."""

    save_checkpoint = staticmethod(_nothing)
    _dry: DryRun

    def __init__(self, trainer: Any) -> None:
        self._real = trainer

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if name in ("datamodule", "train_dataloader"):
            return self._dry.copy_lazily(value)
        if name == "callbacks":
            return [self._dry.copy_lazily(callback) for callback in value]
        return self._dry.copy(value) if name in ("lr_scheduler_configs", "callback_metrics") else value


class _Pass:
    def __init__(self, module: Any, stage: str) -> None:
        self._module, self._stage = module, stage

    def step(self, batch: Any, on_backward: Callable[[], None] = _nothing) -> None:
        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            on_backward()
            with torch.autocast(loss.device.type, enabled=False):
                self._module.backward(loss, *args, **kwargs)

        self._module.manual_backward = backward
        training = self._stage == "fit"
        with torch.enable_grad() if training else nullcontext():
            output = self._call(_STEP_METHOD[self._stage], batch)
            loss = output.get("loss") if isinstance(output, dict) else output
            if training and self._module.automatic_optimization and loss is not None:
                backward(loss)

    def infer(self, batch: Any) -> None:
        self._module.eval()
        self._module.manual_backward = _nothing
        with torch.no_grad():
            for method in ("predict_step", "validation_step", "test_step"):
                if self._stage == "fit" and overrides(self._module, method):
                    with ignoring_faults():  # it may expect batches of another form
                        self._call(method, batch)
                        return
            self._call(_STEP_METHOD[self._stage], batch)

    def _call(self, method_name: str, batch: Any) -> Any:
        method = getattr(self._module, method_name)
        parameters = inspect.signature(method).parameters
        arguments = [iter([(batch, 0, 0)])] if "dataloader_iter" in parameters else [batch, 0, 0][: len(parameters)]
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
            arguments = [batch, 0]
        with self._module._trainer.precision_plugin.train_step_context():
            return method(*arguments)


class TrainerReplay:
    def __init__(self, trainer: Any, stage: str) -> None:
        self._trainer, self._stage = trainer, stage
        self._patches = Patches()
        self._batch: Any = None

    def why_not(self) -> str | None:
        strategy = next((name for name in _SHARDING_STRATEGIES if is_a(self._trainer.strategy, name)), None)
        return strategy and f"an extra pass cannot be made under {strategy}"

    def watch(self) -> None:
        if not steps_fetch_their_own_batches(self._trainer):
            step = [hook for hook in STEP_METHODS if hook.name.endswith(f".{_STEP_METHOD[self._stage]}")]
            attach_to(self._trainer, bound(step, wrapping(self._keeping_batch)), self._patches, Guard())

    def _keeping_batch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(strategy: object, batch: Any, *args: Any, **kwargs: Any) -> Any:
            if self._batch is None:
                with ignoring_faults():  # the pass copies the batch again, and then the fault is reported
                    self._batch = copy_batch(batch)
            return step(strategy, batch, *args, **kwargs)

        return wrapped

    def take_batch(self, done: Any) -> Any:
        self._patches.undo()
        batch, self._batch = self._batch, None
        return done if batch is None else batch

    @contextmanager
    def extra_pass(self) -> Iterator[_Pass]:
        trainer, module = self._trainer, self._trainer.lightning_module
        view: Any = _TrainerView(trainer)
        idle = view.optimizers = [_IdleOptimizer([{"params": []}], {}) for _ in trainer.optimizers]
        pairs = list(zip(trainer.optimizers, idle, strict=True))
        with dry_run(module, [(trainer, view), *pairs]) as dry:
            for real, substitute in pairs:
                substitute.param_groups = [
                    {**group, "params": dry.copy(group["params"])} for group in real.param_groups
                ]
            view._dry, view.lightning_module, view.model = dry, dry.module, dry.module
            view.logger = DummyLogger() if trainer.loggers else None
            view.loggers = [view.logger] if trainer.loggers else []
            vars(dry.module).update(
                dict.fromkeys(("log", "log_dict", "print", "clip_gradients"), _nothing),
                _trainer=view,
                optimizers=lambda *_, **__: idle[0] if len(idle) == 1 else idle,
                lr_schedulers=lambda: dry.copy(module.lr_schedulers()),
            )
            yield _Pass(dry.module, self._stage)
