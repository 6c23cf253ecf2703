"""Weightless copies of the user's module and batch, made under `Weightless`, so that the originals are not touched."""

from collections.abc import Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from lightning_prof._errors import InputError
from lightning_prof.preflight.tracing.shapes import CPU, Shapes
from lightning_prof.tensors.batches import SampleAxis
from lightning_prof.tensors.copies import Copier


def _copied(tensor: Tensor, shapes: Shapes, dtype: torch.dtype | None = None) -> Tensor:
    """Parameters lose their values; other tensors keep them if they are small."""
    if nn.parameter.is_lazy(tensor):
        raise InputError("the module has lazy layers, whose sizes are not known yet. Run one batch through it first.")
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    if not (tensor.is_meta or isinstance(tensor, nn.Parameter | FakeTensor)):
        return tensor.detach().to(CPU, dtype, copy=True)
    layout = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    blank = shapes.blank(tensor.shape, layout.stride(), dtype)
    if not isinstance(tensor, nn.Parameter):
        return blank
    parameter = nn.Parameter(blank, tensor.requires_grad)
    vars(parameter).update(vars(tensor) | vars(parameter))
    return parameter


def _own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in (*layer._parameters.items(), *layer._buffers.items()) if each is not None}


def copy_module(module: nn.Module, shapes: Shapes, dtype: torch.dtype | None, without: Collection[nn.Module]) -> Any:
    """A copy with no weights, no gradients and no Trainer, cast to `dtype` if that is given."""
    layers = [layer for _, layer in module.named_modules(memo=set(without))]
    tensors = {tensor for layer in layers for tensor in _own_tensors(layer).values()}
    weights = [(tensor, _copied(tensor, shapes, dtype)) for tensor in tensors]
    dropped = [(each, None) for each in (*without, getattr(module, "_trainer", None))]
    copier = Copier(partial(_copied, shapes=shapes), [*weights, *dropped], share_uncopyable=True)
    duplicate = copier.copy_module(module, skip=without)
    for layer in layers:
        for name in (name for name, child in layer._modules.items() if child in without):
            del copier.copy(layer)._modules[name]
    return duplicate


def blank_new_weights(module: nn.Module, shapes: Shapes, dtype: torch.dtype | None) -> None:
    """Treat the layers that `setup` or `configure_model` made as `copy_module` treated the others."""
    copied = cache(partial(_copied, shapes=shapes, dtype=dtype))  # so that tied weights stay tied
    for layer in module.modules():
        for name, tensor in _own_tensors(layer).items():
            has_values = isinstance(tensor, nn.Parameter) and not isinstance(tensor, FakeTensor)
            if has_values or tensor.is_meta or (dtype and tensor.is_floating_point() and tensor.dtype != dtype):
                setattr(layer, name, copied(tensor))


def first_tensor(batch: Any) -> Tensor | None:
    """The first that has a dimension, in a batch of any class."""
    found: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    Copier(keep, share_uncopyable=True).copy(batch)
    return next((tensor for tensor in found if tensor.dim()), None)


def resized_batch(batch: Any, shapes: Shapes, axis: SampleAxis, given_size: int, size: int) -> Any:
    """A copy with `size` samples, made by repeating the `given_size` that the batch has."""

    def resized(tensor: Tensor) -> Tensor:
        return axis.resized(_copied(tensor, shapes), given_size, size).requires_grad_(tensor.requires_grad)

    return Copier(resized, share_uncopyable=True).copy(batch)
