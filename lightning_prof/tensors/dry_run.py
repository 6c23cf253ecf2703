"""Runs a module once more, on a copy, so that measuring it changes nothing in training.

The copy shares the weights' memory, and writes to that memory are dropped. All else that the pass touches is its own:
buffers, metrics, lists and generators. To touch something that cannot be copied raises an error.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_prof.tensors.copies import Copier, detached_copy
from lightning_prof.tensors.operators import traits
from lightning_prof.tensors.randomness import random_state_kept

_COPIED_UP_TO_BYTES = 16 * 2**20


class _SharedMemory(TorchDispatchMode):
    """Makes tensors that share their original's memory, and while it is active drops every write to that memory."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self._storages: set[int] = set()

    def share(self, tensor: Tensor) -> Tensor:
        self._storages.add(tensor.untyped_storage()._cdata)
        if type(tensor) is nn.Parameter:
            return nn.Parameter(tensor.data, tensor.requires_grad)
        return tensor if isinstance(tensor, nn.Parameter) else tensor.data  # a subclass cannot be rebuilt

    def share_if_large(self, tensor: Tensor) -> Tensor:
        is_large = tensor.layout == torch.strided and tensor.nbytes > _COPIED_UP_TO_BYTES
        return self.share(tensor) if is_large else detached_copy(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, traits(func)
        for tensor in () if kind.reshapes_in_place else kind.written(args, kwargs):
            if tensor.layout == torch.strided and tensor.untyped_storage()._cdata in self._storages:
                return tensor if func._schema.returns else None
        return func(*args, **kwargs)


class DryRun:
    """`module` is the copy to run, and `copy` gives the counterpart of anything else that the pass needs."""

    def __init__(self, module: nn.Module, copier: Copier) -> None:
        whole = [layer for layer in module.modules() if _copies_itself(layer, is_outermost=layer is module)]
        self.module = copier.copy_module(module, skip=whole, lazily=True)
        self.copy = copier.copy


def _copies_itself(layer: nn.Module, is_outermost: bool) -> bool:
    """Recurrent, parametrized and scripted layers and metrics have state that only their own code can copy."""
    if is_outermost or "_orig_mod" in layer._modules:
        return isinstance(layer, torch.jit.ScriptModule)
    return hasattr(type(layer), "__deepcopy__") or type(layer).__setstate__ is not nn.Module.__setstate__


@contextmanager
def dry_run(module: nn.Module, substitutes: Iterable[tuple[object, object]] = ()) -> Iterator[DryRun]:
    """Each of `substitutes` is an object that must not be copied, and what the copy has in its place."""
    memory = _SharedMemory()
    weights = [(parameter, memory.share(parameter)) for parameter in module.parameters()]
    copier = Copier(memory.share_if_large, [*substitutes, *weights])
    with (
        random_state_kept(parameter.device for parameter in module.parameters()),
        warnings.catch_warnings(),
        # A dispatch mode that met compiled code would turn `torch.compile` off for good.
        torch.compiler.set_stance("force_eager"),
        _state_put_back(module),
    ):
        warnings.simplefilter("ignore")
        run = DryRun(module, copier)
        try:
            with memory:
                yield run
        finally:
            # The copy is in a reference cycle, which would keep its gradients until the next garbage collection.
            run.module.zero_grad()
            copier.clear()
            vars(run.module).clear()


@contextmanager
def _state_put_back(module: nn.Module) -> Iterator[None]:
    """For steps that reach the real layers through a global. Stale CUDA-graph gradients are never read this way."""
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
