"""Runs one more step, on a stand-in for the module, so that measuring it changes nothing in training.

The stand-in shares the weights' memory, and writes to that memory are dropped. All else that the step touches is a
copy: buffers, metrics, lists, generators, the batch. Its optimizers do not update, and it logs nowhere.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_prof.callbacks.patches import unwrapped
from lightning_prof.callbacks.probe import is_a
from lightning_prof.counting.copies import CopyTensorsWith

if TYPE_CHECKING:
    from lightning_prof.callbacks.session import Session

STEP_METHOD = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_COPIED_UP_TO_BYTES = 16 * 2**20


def _detached_copy(tensor: Tensor) -> Tensor:
    """Unlike `deepcopy`, this takes a tensor that holds a graph."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def copy_batch(batch: Any) -> Any:
    with CopyTensorsWith(_detached_copy):
        return copy.deepcopy(batch)


class _DropWrites(TorchDispatchMode):
    def __init__(self, storages: set[int]) -> None:
        TorchDispatchMode.__init__(self)
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            for index, argument in enumerate(func._schema.arguments):
                target = args[index] if index < len(args) else kwargs.get(argument.name)
                if (
                    argument.alias_info
                    and argument.alias_info.is_write
                    and any(map(self._is_shared, tree_leaves(target)))
                ):
                    return target if func._schema.returns else None
        return func(*args, **kwargs)

    def _is_shared(self, value: object) -> bool:
        return (
            isinstance(value, Tensor)
            and value.layout == torch.strided
            and value.untyped_storage()._cdata in self._storages
        )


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

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.shared: set[int] = set()
        self.on_backward: Callable[[], None] = lambda: None
        self._memo: dict[int, Any] = {}
        trainer, module = session.trainer, session.module
        for parameter in module.parameters():
            self.shared.add(parameter.untyped_storage()._cdata)
            plain = type(parameter) is nn.Parameter
            self._memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad) if plain else parameter
        self._view: Any = self._memo.setdefault(id(trainer), _TrainerView(trainer))
        self.module = self._stand_in_for(module)
        self._view.optimizers = [self._idle_copy_of(optimizer) for optimizer in trainer.optimizers]
        self._view.lightning_module = self.module
        self._view.logger = DummyLogger() if trainer.loggers else None
        self._view.loggers = [self._view.logger] if trainer.loggers else []
        self._fill_in(module)

    def _copy(self, value: Any) -> Any:
        value = unwrapped(value)
        value = getattr(value, "_torchdynamo_orig_callable", value) if inspect.isfunction(value) else value
        with CopyTensorsWith(self._copy_or_share):
            return copy.deepcopy(value, self._memo)

    def _copy_or_share(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.nbytes <= _COPIED_UP_TO_BYTES:
            return _detached_copy(tensor)
        self.shared.add(tensor.untyped_storage()._cdata)
        return tensor.data

    def _stand_in_for(self, module: nn.Module) -> Any:
        original: Any = type(module)

        def copy_on_first_use(stand_in: Any, name: str) -> Any:
            # Environments, datasets and replay buffers are slow or impossible to copy, and few steps touch them.
            if name in vars(module):
                return vars(stand_in).setdefault(name, self._copy(vars(module)[name]))
            return original.__getattr__(stand_in, name)

        kind = type(original)(original.__name__, (original,), {"__getattr__": copy_on_first_use})
        return self._memo.setdefault(id(module), object.__new__(kind))

    def _idle_copy_of(self, optimizer: Any) -> _IdleOptimizer:
        groups = [{**group, "params": self._copy(group["params"])} for group in optimizer.param_groups]
        self._memo[id(optimizer)] = idle = _IdleOptimizer(groups or [{"params": []}], {})
        return idle

    def _fill_in(self, module: nn.Module) -> None:
        attributes, optimizers = vars(self.module), self._view.optimizers
        attributes.update(
            _trainer=self._view,
            log=_nothing,
            log_dict=_nothing,
            print=_nothing,
            clip_gradients=_nothing,
            manual_backward=self._backward,
            optimizers=lambda *_, **__: optimizers[0] if len(optimizers) == 1 else optimizers,
            lr_schedulers=self._copied_schedulers,
        )
        torch_state = vars(nn.Module()).keys() - {"_compiled_call_impl"}
        for name, value in vars(module).items():
            hides_class_attribute = hasattr(type(module), name) and name != "_compiled_call_impl"
            if name not in attributes and (name in torch_state or hides_class_attribute):
                attributes[name] = self._copy(value)

    def _copied_schedulers(self) -> Any:
        return self._copy(self._session.module.lr_schedulers())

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
        stack.enter_context(isolate_rng())
        if session.device.kind not in ("cpu", "cuda"):
            stack.enter_context(torch.random.fork_rng(device_type=session.device.kind))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # A dispatch mode that met compiled code would turn `torch.compile` off for good.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_state_put_back(session.module))
        rehearsal = Rehearsal(session)
        stack.enter_context(_DropWrites(rehearsal.shared))
        try:
            yield rehearsal
        finally:
            rehearsal.module.zero_grad()  # the stand-in is in a reference cycle, and would keep them
            rehearsal._memo.clear()
            vars(rehearsal.module).clear()


@contextmanager
def _state_put_back(module: nn.Module) -> Iterator[None]:
    """For steps that reach the real layers through a closure. Stale CUDA-graph gradients are never read this way."""
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    small = (
        buffer for buffer in module.buffers() if buffer.layout == torch.strided and buffer.nbytes <= _COPIED_UP_TO_BYTES
    )
    buffers = [(buffer, buffer.detach().clone()) for buffer in small]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for buffer, before in buffers:
            if not torch.equal(buffer, before):  # an expanded buffer cannot be written, and has not changed
                buffer.data.copy_(before)
