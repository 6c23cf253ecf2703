"""Weightless copies of the user's module and batch, made under `Weightless`, so that the originals are not touched."""

from collections.abc import Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from lightning_prof._errors import InputError
from lightning_prof.estimator.tracing.shapes import CPU
from lightning_prof.estimator.tracing.weightless import Weightless
from lightning_prof.tensors.copies import Copier


def copied(tensor: Tensor, mode: Weightless, dtype: torch.dtype | None = None) -> Tensor:
    """Parameters lose their values, unless the run is real. Other tensors keep them if they are small."""
    if nn.parameter.is_lazy(tensor):
        raise InputError("the module has lazy layers, whose sizes are not known yet. Run one batch through it first.")
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    has_values, is_weight = not (tensor.is_meta or isinstance(tensor, FakeTensor)), isinstance(tensor, nn.Parameter)
    if has_values and (mode.is_real or not is_weight):
        duplicate = tensor.detach().to(CPU, dtype, copy=True)
    elif mode.is_real:
        duplicate = (0.02 * torch.randn(tensor.shape) if is_weight else torch.ones(tensor.shape)).to(dtype)
    else:
        layout = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        duplicate = mode.shapes.blank(tensor.shape, layout.stride(), dtype)
    if not is_weight:
        return duplicate
    parameter = nn.Parameter(duplicate, tensor.requires_grad)
    vars(parameter).update(vars(tensor) | vars(parameter))
    return parameter


def _own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in (*layer._parameters.items(), *layer._buffers.items()) if each is not None}


def copy_module(module: nn.Module, mode: Weightless, dtype: torch.dtype | None, without: Collection[nn.Module]) -> Any:
    """A copy with no weights, no gradients and no Trainer, cast to `dtype` if that is given."""
    layers = [layer for _, layer in module.named_modules(memo=set(without))]
    tensors = dict.fromkeys(tensor for layer in layers for tensor in _own_tensors(layer).values())
    if mode.is_real:  # a trained weight has a gradient and, as a rule, two tensors of optimizer state
        mode.check_room(
            sum(one.nbytes * (4 if one.requires_grad else 1) for one in tensors if one.layout == torch.strided)
        )
    weights = [(tensor, copied(tensor, mode, dtype)) for tensor in tensors]
    dropped = [(each, None) for each in (*without, getattr(module, "_trainer", None))]
    copier = Copier(partial(copied, mode=mode), [*weights, *dropped], share_uncopyable=True)
    duplicate = copier.copy_module(module, skip=without)
    for layer in layers:
        for name in (name for name, child in layer._modules.items() if child in without):
            del copier.copy(layer)._modules[name]
    return duplicate


def blank_new_weights(module: nn.Module, mode: Weightless, dtype: torch.dtype | None) -> None:
    """Treat the layers that `setup` or `configure_model` made as `copy_module` treated the others."""
    replacement = cache(partial(copied, mode=mode, dtype=dtype))  # so that tied weights stay tied
    for layer in module.modules():
        for name, tensor in _own_tensors(layer).items():
            has_values = isinstance(tensor, nn.Parameter) and not (mode.is_real or isinstance(tensor, FakeTensor))
            if has_values or tensor.is_meta or (dtype and tensor.is_floating_point() and tensor.dtype != dtype):
                setattr(layer, name, replacement(tensor))
