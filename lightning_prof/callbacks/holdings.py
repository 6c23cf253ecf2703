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
from lightning_prof.tensors.storages import storages_of

_ITEMS_READ = 5000  # of a longer container, these stand for all
_OBJECTS_AN_ATTRIBUTE = 30_000
_OBJECTS_IN_ALL = 150_000
GRAPH_NODES_AN_ATTRIBUTE = 20_000
_GRAPH_NODES_IN_ALL = 60_000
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
    graph_nodes: int = 0  # of the autograd graphs that its tensors keep alive
    capped_bytes: float = 0.0  # the part of `bytes` that is in deques with a maximum length
    room_bytes: float = 0.0  # what those will add before they are full


class _Walk:
    def __init__(self, count: ByteCount) -> None:
        self.visits = 0
        self._count = count
        self._seen: set[int] = set()
        self._nodes: set[object] = set()
        self._node_limit = 0

    def measure(self, value: object) -> Holding:
        holding, limit = Holding(), min(self.visits + _OBJECTS_AN_ATTRIBUTE, _OBJECTS_IN_ALL)
        self._node_limit = min(len(self._nodes) + GRAPH_NODES_AN_ATTRIBUTE, _GRAPH_NODES_IN_ALL)
        self._add(value, holding, 0, limit)
        return holding

    def _add(self, value: Any, holding: Holding, depth: int, limit: int) -> None:
        self.visits += 1
        if value is None or id(value) in self._seen or isinstance(value, _NOT_DATA) or is_a(value, "Trainer"):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            holding.bytes += self._count.of([value])
            holding.tensors += 1
            holding.graph_nodes += self._new_graph_nodes(value)
        elif isinstance(value, np.ndarray):
            holding.bytes += value.nbytes * (not isinstance(value, np.memmap))
            holding.tensors += 1
        elif isinstance(value, str | bytes | bytearray | int | float):
            holding.bytes += getsizeof(value)
        elif depth < _MAX_DEPTH:
            self._add_items(value, holding, depth + 1, limit)

    def _add_items(self, value: Any, holding: Holding, depth: int, limit: int) -> None:
        if isinstance(value, dict):
            items: Any = dict.values(value)
        else:
            items = value if isinstance(value, list | tuple | deque | set) else getattr(value, "__dict__", {}).values()
        part, read = Holding(), 0
        for item in list(islice(items, _ITEMS_READ)):
            if read and self.visits > limit:
                break
            self._add(item, part, depth, limit)
            read += 1
        scale = len(items) / max(read, 1)
        holding.bytes += scale * part.bytes
        holding.tensors += scale * part.tensors
        holding.graph_nodes += part.graph_nodes
        if isinstance(value, deque) and value.maxlen is not None:
            holding.capped_bytes += scale * part.bytes
            holding.room_bytes += (value.maxlen - len(value)) * part.bytes / max(read, 1)
        else:
            holding.capped_bytes += scale * part.capped_bytes
            holding.room_bytes += scale * part.room_bytes

    def _new_graph_nodes(self, tensor: Tensor) -> int:
        before = len(self._nodes)
        pending: list[Any] = [tensor.grad_fn]
        while pending and len(self._nodes) < self._node_limit:
            if (node := pending.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return len(self._nodes) - before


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
