"""Runs a module once more, on a copy, so that measuring it changes nothing in training.

The copy shares the memory of the weights and of other large state, and writes to that memory are dropped. All else
that the pass touches is its own: buffers, metrics, lists and generators. A pass that cannot keep to this raises.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_prof._errors import UnsafePassError
from lightning_prof.hardware.device import has_cudnn_dropout
from lightning_prof.tensors.copies import Copier
from lightning_prof.tensors.randomness import random_state_kept
from lightning_prof.tensors.shared_memory import COPIED_UP_TO_BYTES, SharedMemory, UnwritableArrays


class DryRun:
    """`module` is the copy to run, and `copy` gives the counterpart of anything else that the pass needs."""

    def __init__(self, module: nn.Module, copier: Copier) -> None:
        whole = [layer for layer in module.modules() if _copies_itself(layer, is_outermost=layer is module)]
        self.module = copier.copy_module(module, skip=whole, lazily=True)
        self.copy, self.copy_lazily = copier.copy, copier.copy_lazily


def _copies_itself(layer: nn.Module, is_outermost: bool) -> bool:
    """Recurrent, parametrized and scripted layers and metrics have state that only their own code can copy."""
    if is_outermost or "_orig_mod" in layer._modules:
        return isinstance(layer, torch.jit.ScriptModule)
    return hasattr(type(layer), "__deepcopy__") or type(layer).__setstate__ is not nn.Module.__setstate__


@contextmanager
def dry_run(module: nn.Module, substitutes: Iterable[tuple[object, object]] = ()) -> Iterator[DryRun]:
    """Each of `substitutes` is an object that must not be copied, and what the copy has in its place."""
    if any(map(has_cudnn_dropout, module.modules())):
        raise UnsafePassError("an extra pass would change the dropout of a recurrent layer, whose state cuDNN keeps")
    memory = SharedMemory()
    weights = [(parameter, memory.share(parameter)) for parameter in module.parameters()]
    copier = Copier(memory.share_if_large, [*substitutes, *weights], find_substitutes=memory.shared_arrays)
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
            with memory, UnwritableArrays(memory):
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
        buffer for buffer in module.buffers() if buffer.layout == torch.strided and buffer.nbytes <= COPIED_UP_TO_BYTES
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
