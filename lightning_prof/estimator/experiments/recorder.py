"""Records the first step of a plain loop, without training and with next to no memory.

Only the loop's own calls are recorded. A call to a module is one event, so the module runs anew for each batch size.
"""

import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from lightning_prof._origins import is_a
from lightning_prof.estimator.tracing.batches import tensors_of
from lightning_prof.estimator.tracing.copies import copy_module
from lightning_prof.estimator.tracing.shapes import Shapes
from lightning_prof.estimator.tracing.weightless import Weightless
from lightning_prof.hooks import commands as hooks
from lightning_prof.hooks.installer import bound, calling, installed

_WRAPPERS = ("ParallelStandIn", "DataParallel", "OptimizedModule", "_FabricModule")
_MAX_ROUNDS = 16


class Stopped(BaseException):
    """Ends the script, past its `except Exception`."""


class ParallelStandIn(nn.Module):
    """Stands in for DDP or FSDP, whose memory comes from a formula."""

    no_sync = nullcontext
    on_wrap: Callable[[nn.Module], nn.Module]

    def __init__(self, module: nn.Module, *_: Any, **__: Any) -> None:
        super().__init__()
        self.module = type(self).on_wrap(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


@dataclass(eq=False)
class Slot:
    """One of the loop's variables."""


class Event(NamedTuple):
    action: Any  # a function, or "backward", "step", "zero_grad" or "free"
    arguments: Any
    results: tuple[Slot, ...] = ()
    has_gradients: bool = True
    autocast: torch.dtype | None = None


def parts_of(result: Any) -> list[Any]:
    """Its tensors, and objects that hold some, such as a distribution."""
    leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) or hasattr(leaf, "__dict__")]
    held = (item for leaf in leaves if not isinstance(leaf, Tensor) for item in tree_leaves(vars(leaf)))
    return [*leaves, *(item for item in held if isinstance(item, Tensor))]


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _reshaped(function: Any, numel: int, tensor: Tensor, *shape: Any) -> Any:
    """The loop has worked the first size out for its own batch."""
    first, *rest = tree_leaves([list(part) if isinstance(part, tuple) else part for part in shape])
    return function(tensor, first * tensor.numel() // numel if type(first) is int and first > 0 else first, *rest)


class StepRecorder(TorchFunctionMode):
    """It starts once there is an optimizer, and ends when each has stepped or the loop comes round again."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.optimizers: list[Optimizer] = []
        self.given: dict[Slot, Any] = {}  # what the step did not make: modules, parameters and the batch
        self.weightless = Weightless(Shapes())
        self._slots: dict[int, Slot] = {}
        self._backwards: set[Any] = set()
        self._rounds = 0
        self._thread, self._is_inside = threading.get_ident(), False

    @contextmanager
    def recording(self) -> Iterator[None]:
        def optimizer_made(make: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            self.optimizers.append(optimizer)

        def zeroed(_zero: Any, owner: Any, *_: Any, **__: Any) -> None:
            self.events += [
                Event("zero_grad", one) for one in self.optimizers if one is owner or isinstance(owner, nn.Module)
            ]

        watching = bound(hooks.NEW_OPTIMIZER, calling(optimizer_made))
        watching += bound(hooks.ZERO_GRAD, calling(zeroed))
        watching += bound(hooks.MODULE_CALL, calling(self._module_called))
        with installed(watching), register_optimizer_step_post_hook(self._stepped), self:
            yield

    def _is_listening(self) -> bool:
        return bool(self.optimizers) and not self._is_inside and threading.get_ident() == self._thread

    def _is_made(self, value: Any) -> bool:
        return id(value) in self._slots and self._slots[id(value)] not in self.given

    def _module_called(self, call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self._is_listening() or any(is_a(module, name) for name in _WRAPPERS):
            return call(module, *args, **kwargs)
        weights = list(module.parameters())
        if not weights and not any(map(self._is_made, tree_leaves((args, kwargs)))):  # such as a dataset's transform
            return call(module, *args, **kwargs)

        def run(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_meta = any(weight.is_meta for weight in weights)
            return call(copy_module(module, self.weightless, None, ()) if is_meta else module, *args, **kwargs)

        # Lazy layers make their weights in their first call, which therefore needs values.
        return self._record(_call_module, run, (module, *args), kwargs, any(map(nn.parameter.is_lazy, weights)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_listening():
            return func(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward):
            return self._backward(args, kwargs)
        inputs = tree_leaves((args, kwargs))
        is_weight = torch.is_grad_enabled() and any(isinstance(one, nn.Parameter) for one in inputs)
        if not (any(map(self._is_made, inputs)) or (is_weight and self._slots and func.__name__ != "__get__")):
            return func(*args, **kwargs)
        is_reshape = func in (Tensor.view, Tensor.reshape) and len(args) > 1 and args[0].numel()
        return self._record(partial(_reshaped, func, args[0].numel()) if is_reshape else func, func, args, kwargs)

    def _slotted(self, value: Any) -> Any:
        """An argument that the step had no part in, such as a list of images, is kept whole as part of the batch."""
        if id(value) not in self._slots:
            leaves = tree_leaves(value)
            is_mixed = any(id(leaf) in self._slots or isinstance(leaf, nn.Parameter) for leaf in leaves)
            if is_mixed and leaves[0] is not value:
                return tree_map(self._slotted, value)
            if not (isinstance(value, nn.Module | Tensor) or tensors_of(value)):
                return value
            self._slots[id(value)] = slot = Slot()
            self.given[slot] = value
        return self._slots[id(value)]

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> Any:
        return [self._slotted(arg) for arg in args], {name: self._slotted(arg) for name, arg in kwargs.items()}

    def _run(self, call: Callable[[], Any], is_lazy: bool) -> Any:
        # Autograd saves aliases, so that a tensor's own end shows when the loop lets go of it.
        aliases = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        try:
            with nullcontext() if is_lazy else self.weightless, aliases:
                return call()
        except Exception:
            if self.weightless.is_real:
                raise
        self.weightless = Weightless(Shapes(), "real")
        return self._run(call, is_lazy)

    def _record(self, action: Any, run: Any, args: Any, kwargs: Any, is_lazy: bool = False) -> Any:
        self._is_inside = True
        try:
            arguments = self._arguments(args, kwargs)
            result = self._run(partial(run, *args, **kwargs), is_lazy)
            parts = [args[0]] if run is Tensor.__setitem__ else parts_of(result)
        finally:
            self._is_inside = False
        for part in parts:
            if id(part) not in self._slots:
                self._slots[id(part)] = Slot()
                weakref.finalize(part, self._freed, id(part)).atexit = False
        if parts:
            autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
            results = tuple(self._slots[id(part)] for part in parts)
            self.events.append(Event(action, arguments, results, torch.is_grad_enabled(), autocast))
        return result

    def _freed(self, key: int) -> None:
        self.events.append(Event("free", self._slots.pop(key)))

    def _backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        place = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        if place in self._backwards:
            self._rounds += 1
            if self._rounds == _MAX_ROUNDS or not any(event.action == "step" for event in self.events):
                raise Stopped
            # An optimizer steps only now and then, as a GAN's generator may, so this round takes the last one's place.
            self.events = [event for event in self.events if event.action not in ("backward", "step")]
            self._backwards.clear()
        self._backwards.add(place)
        self.events.append(Event("backward", self._arguments(args[:1], kwargs)))

    def _stepped(self, optimizer: Optimizer, *_: Any) -> None:
        if self._backwards and optimizer in self.optimizers:
            self.events.append(Event("step", optimizer))
            if {event.arguments for event in self.events if event.action == "step"} == set(self.optimizers):
                raise Stopped
