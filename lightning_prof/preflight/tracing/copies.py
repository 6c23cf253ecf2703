"""Copies of the user's module and batch, made under `Weightless`, so that the originals are never touched."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from lightning_prof._errors import InputError
from lightning_prof.preflight.tracing.shapes import CPU, Shapes
from lightning_prof.tensors.batches import SampleAxis
from lightning_prof.tensors.copies import CopyTensorsWith


def _blank_like(tensor: Tensor, shapes: Shapes, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    layout = torch.empty_like(tensor, device="meta") if not tensor.is_contiguous() else tensor
    return shapes.blank(tensor.shape, layout.stride(), dtype)


def _copied(tensor: Tensor, shapes: Shapes, dtype: torch.dtype | None = None) -> Tensor:
    """Parameters lose their values; other tensors keep them if they are small."""
    if nn.parameter.is_lazy(tensor):
        raise InputError("the module has lazy layers, whose sizes are not known yet. Run one batch through it first.")
    if isinstance(tensor, nn.Parameter):
        parameter = nn.Parameter(_blank_like(tensor, shapes, dtype), tensor.requires_grad)
        vars(parameter).update({name: value for name, value in vars(tensor).items() if name not in vars(parameter)})
        return parameter
    if tensor.is_meta or isinstance(tensor, FakeTensor):
        return _blank_like(tensor, shapes, dtype)
    return tensor.detach().to(CPU, dtype if tensor.is_floating_point() else None, copy=True)


def _copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared."""
    if type(value) in (dict, OrderedDict, set) and not value:  # most of a layer's attributes
        return memo.setdefault(id(value), type(value)())
    if isinstance(value, FunctionType):
        return _rebound(value, memo)
    if isinstance(value, MethodType) and id(value.__self__) in memo:  # LightningCLI's holds an optimizer
        return MethodType(_copy_or_share(value.__func__, memo), memo[id(value.__self__)])
    if type(value) in (dict, OrderedDict) and id(value) not in memo:
        memo[id(value)] = duplicate = type(value)()
        duplicate.update({key: _copy_or_share(item, memo) for key, item in value.items()})
        return duplicate
    before = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except InputError:
        raise
    except Exception:  # noqa: BLE001
        for key in list(memo)[before:]:  # half-made copies
            del memo[key]
        return [_copy_or_share(item, memo) for item in value] if type(value) is list else value


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """A lambda or hook that closes over the module must reach the copy."""
    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # an empty cell
            if isinstance(cell.cell_contents, nn.Module | Tensor) and id(cell.cell_contents) in memo:
                cells[index] = CellType(memo[id(cell.cell_contents)])
    if all(map(is_, cells, function.__closure__ or ())):
        return function  # torchmetrics tells its reductions by identity
    rebound = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


def copy_module(module: nn.Module, shapes: Shapes, dtype: torch.dtype | None, without: Collection[nn.Module]) -> Any:
    """A copy with no weights, no gradients and no Trainer, cast to `dtype` if that is given."""
    parts = [part for _, part in module.named_modules(memo=set(without))]
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts} | dict.fromkeys(map(id, without))
    memo[id(memo)] = []  # deepcopy keeps its originals alive here
    memo[id(getattr(module, "_trainer", None))] = None
    for tensor in (each for part in parts for each in (*part._parameters.values(), *part._buffers.values())):
        if tensor is not None and id(tensor) not in memo:
            memo[id(tensor)] = _copied(tensor, shapes, dtype)
    with CopyTensorsWith(lambda tensor: _copied(tensor, shapes)):
        for part in parts:
            state = {name: value for name, value in vars(part).items() if name != "_compiled_call_impl"}
            if "_orig_mod" in part._modules:  # torch.compile's wrapper, whose forward holds the original
                state["forward"] = part._modules["_orig_mod"]
            duplicate = memo[id(part)]
            vars(duplicate).update({name: _copy_or_share(value, memo) for name, value in state.items()})
            for name in (name for name, child in part._modules.items() if child in without):
                del duplicate._modules[name]
    return memo[id(module)]


def blank_new_weights(module: nn.Module, shapes: Shapes, dtype: torch.dtype | None) -> None:
    """Treat the layers that `setup` or `configure_model` made as `copy_module` treated the others."""
    replacements: dict[int, tuple[Tensor, Tensor]] = {}
    for part in module.modules():
        for name, tensor in (*part._parameters.items(), *part._buffers.items()):
            if tensor is None:
                continue
            has_values = isinstance(tensor, nn.Parameter) and not isinstance(tensor, FakeTensor)
            if has_values or tensor.is_meta or (dtype and tensor.is_floating_point() and tensor.dtype != dtype):
                if id(tensor) not in replacements:
                    replacements[id(tensor)] = tensor, _copied(tensor, shapes, dtype)
                setattr(part, name, replacements[id(tensor)][1])


def batch_tensors(batch: Any) -> list[Tensor]:
    """The tensors of a batch that have a first dimension, in order."""
    found: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with CopyTensorsWith(keep):
        _copy_or_share(batch, {})
    return [tensor for tensor in found if tensor.dim()]


def tokens_per_sample(batch: Any, dimension: int) -> int | None:
    """From `input_ids`, or else from a first tensor that is a matrix of token ids."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor):
        ids = next(iter(batch_tensors(batch)), None)
        if ids is None or ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
            return None
    return ids.numel() // max(ids.shape[min(dimension, ids.dim() - 1)], 1)


def copy_batch(batch: Any, shapes: Shapes, given_size: int, size: int, dimension: int) -> Any:
    """A copy with `size` samples, made by repeating the `given_size` that the batch has."""

    def copied(tensor: Tensor) -> Tensor:
        axis = SampleAxis(dimension=dimension)
        return axis.resized(_copied(tensor, shapes), given_size, size).requires_grad_(tensor.requires_grad)

    with CopyTensorsWith(copied):
        return _copy_or_share(batch, {})
