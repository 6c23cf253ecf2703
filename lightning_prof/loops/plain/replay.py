"""Runs a plain loop's first step again. There is no step function to call, so it repeats the calls of the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from lightning_prof._errors import ignoring_faults
from lightning_prof._origins import is_a
from lightning_prof._patches import Disposable
from lightning_prof.loops.plain.model import wrappers_of
from lightning_prof.recording.autograd_thread import is_in_backward
from lightning_prof.tensors.copies import copy_batch
from lightning_prof.tensors.dry_run import dry_run

_STEPS_WATCHED = 3
_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass
class _Call:
    module: nn.Module
    has_gradients: bool
    autocast: dict[str, torch.dtype]
    used_outputs: set[int] = field(default_factory=set)  # those that backward reached


def _ignore(*args: Any) -> None:
    pass


def _tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _callable_layers(module: nn.Module) -> Iterator[nn.Module]:
    """A loop may call a part of its model. Hooks inside a compiled part would be compiled too."""
    yield module
    if is_a(module, "OptimizedModule"):
        return
    for child in module.children():
        if not isinstance(child, torch.jit.ScriptModule):
            yield from _callable_layers(child)


class _Pass:
    """Its batch is the arguments of each call."""

    def __init__(self, calls: Sequence[_Call], copy: Callable[[Any], Any]) -> None:
        self._calls = [(call, copy(wrappers_of(call.module)[-1])) for call in calls]

    def step(self, batch: Any, on_backward: Callable[[], None] = _ignore) -> None:
        used: list[Tensor] = []
        for (call, module), arguments in zip(self._calls, batch, strict=True):
            with torch.set_grad_enabled(call.has_gradients):
                outputs = _tensors_in(self._run(call, module, *arguments))
            used += [outputs[index] for index in call.used_outputs]
        on_backward()
        torch.autograd.backward(used, [torch.ones_like(output) for output in used])

    def infer(self, batch: Any) -> None:
        with torch.no_grad():
            for (call, module), arguments in zip(self._calls, batch, strict=True):
                self._run(call, module.eval(), *arguments)

    def _run(self, call: _Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        with ExitStack() as stack:
            for device, dtype in call.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            return module(*args, **kwargs)


class PlainReplay:
    """`models` gives them as the loop calls them, wrappers included. Calls are noted only while `in_step`."""

    def __init__(self, models: Callable[[], Sequence[nn.Module]], in_step: Callable[[], bool]) -> None:
        self._models, self._in_step = models, in_step
        self._hooks = ExitStack()
        self._calls: list[_Call] = []
        self._arguments: list[Any] = []
        self._open: list[_Call | None] = []
        self._steps_watched = 0

    def why_not(self) -> str | None:
        layers = [layer for model in self._models() for layer in model.modules()]
        if any(is_a(layer, "FullyShardedDataParallel") or is_a(layer, "FSDPModule") for layer in layers):
            return "an extra pass cannot be made under FSDP"
        if self._steps_watched > _STEPS_WATCHED:
            return "no call of the model was seen outside compiled code"
        return None

    def watch(self) -> None:
        self._steps_watched += 1
        self._calls = []
        # A model that is copied or saved during this step must not take the profiler with it.
        before, after = Disposable(self._before), Disposable(self._after)
        if self.why_not() is not None:
            return
        for model in self._models():
            for layer in _callable_layers(model):
                self._hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                self._hooks.enter_context(layer.register_forward_hook(after, always_call=True))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling():
            return
        is_outermost, call = not self._open, None
        # Activation checkpointing calls layers during backward, and the extra pass will do so by itself.
        if is_outermost and self._in_step() and not is_in_backward():
            enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
            autocast = {device: torch.get_autocast_dtype(device) for device in enabled}
            with ignoring_faults():  # arguments that cannot be copied leave the call unseen
                self._arguments.append(copy_batch((args, kwargs)))
                call = _Call(module, torch.is_grad_enabled(), autocast)
                self._calls.append(call)
        self._open.append(call)

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if is_dynamo_compiling() or not self._open:
            return
        call = self._open.pop()
        if call is None:
            return
        for index, tensor in enumerate(_tensors_in(output)):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(lambda index, _: call.used_outputs.add(index), index))

    def take_batch(self, done: Any) -> Any:
        self._hooks.close()
        arguments, self._arguments = self._arguments, []
        return arguments or None

    @contextmanager
    def extra_pass(self) -> Iterator[_Pass]:
        with dry_run(nn.ModuleList(wrappers_of(model)[-1] for model in self._models())) as dry:
            yield _Pass(self._calls, dry.copy)
