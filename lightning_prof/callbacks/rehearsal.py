"""Runs one more step, on a stand-in for the module, so that measuring it changes nothing in training.

The stand-in shares the weights' memory, and writes to that memory are dropped. All else that the step touches is a
copy: buffers, metrics, lists, generators, the batch. Its optimizers do not update, and it logs nowhere.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from lightning_prof.callbacks.probe import is_a
from lightning_prof.tensors.dry_run import dry_run

if TYPE_CHECKING:
    from lightning_prof.callbacks.session import Session

STEP_METHOD = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


class _IdleOptimizer(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        return None if closure is None else closure()

    def toggle_model(self, sync_grad: bool = True) -> nullcontext[None]:
        return nullcontext()

    @property
    def optimizer(self) -> "_IdleOptimizer":
        return self


class _TrainerView:
    """Reads from the Trainer, and keeps what is set on it to itself."""

    def __init__(self, trainer: Any) -> None:
        self._real = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class Rehearsal:
    """Call `step` or `infer` inside `with rehearse(session) as rehearsal`."""

    def __init__(self, session: "Session", stack: ExitStack) -> None:
        self._session = session
        self.on_backward: Callable[[], None] = lambda: None
        trainer = session.trainer
        view: Any = _TrainerView(trainer)
        idle = view.optimizers = [_IdleOptimizer([{"params": []}], {}) for _ in trainer.optimizers]
        pairs = list(zip(trainer.optimizers, idle, strict=True))
        dry = stack.enter_context(dry_run(session.module, [(trainer, view), *pairs]))
        for real, substitute in pairs:
            substitute.param_groups = [{**group, "params": dry.copy(group["params"])} for group in real.param_groups]
        self.module = view.lightning_module = dry.module
        view.logger = DummyLogger() if trainer.loggers else None
        view.loggers = [view.logger] if trainer.loggers else []
        vars(self.module).update(
            dict.fromkeys(("log", "log_dict", "print", "clip_gradients"), _nothing),
            _trainer=view,
            manual_backward=self._backward,
            optimizers=lambda *_, **__: idle[0] if len(idle) == 1 else idle,
            lr_schedulers=lambda: dry.copy(session.module.lr_schedulers()),
        )

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.on_backward()
        with torch.autocast(loss.device.type, enabled=False):
            self.module.backward(loss, *args, **kwargs)

    def step(self, batch: Any) -> None:
        """The stage's step: in `fit`, forward and backward."""
        training = self._session.stage == "fit"
        with torch.enable_grad() if training else nullcontext():
            output = self._call(STEP_METHOD[self._session.stage], batch)
            loss = output.get("loss") if isinstance(output, dict) else output
            if training and self.module.automatic_optimization and loss is not None:
                self._backward(loss)

    def infer(self, batch: Any, method: str) -> None:
        """One of the step methods, in eval mode with no gradients."""
        self.module.eval()
        self.module.manual_backward = _nothing
        with torch.no_grad():
            self._call(method, batch)

    def _call(self, method_name: str, batch: Any) -> Any:
        method = getattr(self.module, method_name)
        parameters = inspect.signature(method).parameters
        arguments = [iter([(batch, 0, 0)])] if "dataloader_iter" in parameters else [batch, 0, 0][: len(parameters)]
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
            arguments = [batch, 0]
        with self._session.trainer.precision_plugin.train_step_context():
            return method(*arguments)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def why_no_rehearsal(session: "Session") -> str | None:
    for strategy in ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy"):
        if is_a(session.trainer.strategy, strategy):
            return f"an extra pass cannot be made under {strategy}"
    return None


@contextmanager
def rehearse(session: "Session") -> Iterator[Rehearsal]:
    with ExitStack() as stack:
        session.tools.tell("extra_pass_begins")
        stack.callback(session.tools.tell, "extra_pass_ended")
        yield Rehearsal(session, stack)
