"""Counts the bytes that parameters, optimizers and attributes hold. Each storage counts once."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from sys import getsizeof
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_prof.callbacks.probe import is_a
from lightning_prof.counting.storages import storages_of

_ITEMS_READ = 5000  # of a longer container, these stand for all
_OBJECTS_AN_ATTRIBUTE = 30_000
_OBJECTS_IN_ALL = 150_000
_MAX_DEPTH = 6
_NOT_DATA = (type, ModuleType, FunctionType, MethodType, nn.Module, torch.optim.Optimizer)
_TORCH_STATE = frozenset(vars(nn.Module())) | {"_trainer", "trainer", "_hparams_initial", "log", "log_dict"}


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    if is_lazy(tensor):
        return []
    parts = [shard.tensor for shard in tensor.local_shards()] if is_a(tensor, "ShardedTensor") else [tensor]  # type: ignore[attr-defined]
    return [storage for part in parts for storage in storages_of(part)]


class ByteCount:
    def __init__(self, device_type: str | None = None) -> None:
        self._device_type = device_type
        self._seen: set[int] = set()

    def of(self, tensors: Iterable[Tensor | None]) -> int:
        """The local bytes of `tensors` on the device, less the storages that this count has met before."""
        total = 0
        for tensor in tensors:
            if tensor is not None and tensor.device.type == (self._device_type or tensor.device.type) != "meta":
                for storage in _storages(tensor):
                    if storage._cdata not in self._seen:
                        self._seen.add(storage._cdata)
                        total += storage.nbytes()
        return total


@dataclass
class Holding:
    bytes: float = 0.0
    tensors: float = 0.0
    holds_graph: bool = False
    is_capped: bool = False  # it holds a deque that has a maximum length


class _Walk:
    def __init__(self, count: ByteCount) -> None:
        self.visits = 0
        self._count = count
        self._seen: set[int] = set()

    def measure(self, value: object) -> Holding:
        holding, limit = Holding(), min(self.visits + _OBJECTS_AN_ATTRIBUTE, _OBJECTS_IN_ALL)
        self._add(value, holding, 1.0, 0, limit)
        return holding

    def _add(self, value: Any, holding: Holding, weight: float, depth: int, limit: int) -> None:
        self.visits += 1
        if value is None or id(value) in self._seen or isinstance(value, _NOT_DATA) or is_a(value, "Trainer"):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            holding.bytes += weight * self._count.of([value])
            holding.tensors += weight
            holding.holds_graph |= value.grad_fn is not None
        elif isinstance(value, np.ndarray):
            holding.bytes += weight * value.nbytes * (not isinstance(value, np.memmap))
            holding.tensors += weight
        elif isinstance(value, str | bytes | bytearray | int | float):
            holding.bytes += weight * getsizeof(value)
        elif depth < _MAX_DEPTH:
            holding.is_capped |= isinstance(value, deque) and value.maxlen is not None
            self._add_items(value, holding, weight, depth + 1, limit)

    def _add_items(self, value: Any, holding: Holding, weight: float, depth: int, limit: int) -> None:
        if isinstance(value, dict):
            items: Any = dict.values(value)
        else:
            items = value if isinstance(value, list | tuple | deque | set) else getattr(value, "__dict__", {}).values()
        part, read = Holding(), 0
        for item in list(islice(items, _ITEMS_READ)):
            if read and self.visits > limit:
                break
            self._add(item, part, 1.0, depth, limit)
            read += 1
        scale = weight * len(items) / max(read, 1)
        holding.bytes += scale * part.bytes
        holding.tensors += scale * part.tensors
        holding.holds_graph |= part.holds_graph
        holding.is_capped |= part.is_capped


def attribute_holdings(module: nn.Module, others: Iterable[object]) -> dict[str, Holding]:
    """What each attribute of the module, its submodules and `others` holds, beside parameters and buffers."""
    count = ByteCount()
    count.of([*module.parameters(), *module.buffers()])
    walk = _Walk(count)
    holdings: dict[str, Holding] = {}
    for name, value in _attributes(module, others):
        holding = walk.measure(value)
        if holding.bytes or holding.tensors:
            holdings[name if name not in holdings else f"{name} ({len(holdings)})"] = holding
    return holdings


def _attributes(module: nn.Module, others: Iterable[object]) -> Iterator[tuple[str, object]]:
    submodules = list(module.named_modules(prefix=type(module).__name__))
    for prefix, owner in [submodules[0], *((type(other).__name__, other) for other in others), *submodules[1:]]:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if name not in _TORCH_STATE and not isinstance(value, int | float | str):
                yield f"{prefix}.{name}", value
