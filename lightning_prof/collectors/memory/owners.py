"""Counts the bytes that parameters, optimizers and attributes hold. Each storage counts once."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from sys import getsizeof
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_prof._origins import is_a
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
class TensorOwner:
    """What one attribute holds, with all that is inside it."""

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

    def measure(self, value: object) -> TensorOwner:
        owner, limit = TensorOwner(), min(self.visits + _OBJECTS_AN_ATTRIBUTE, _OBJECTS_IN_ALL)
        self._node_limit = min(len(self._nodes) + GRAPH_NODES_AN_ATTRIBUTE, _GRAPH_NODES_IN_ALL)
        self._add(value, owner, 0, limit)
        return owner

    def _add(self, value: Any, owner: TensorOwner, depth: int, limit: int) -> None:
        self.visits += 1
        if value is None or id(value) in self._seen or isinstance(value, _NOT_DATA) or is_a(value, "Trainer"):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            owner.bytes += self._count.of([value])
            owner.tensors += 1
            owner.graph_nodes += self._new_graph_nodes(value)
        elif isinstance(value, np.ndarray):
            owner.bytes += value.nbytes * (not isinstance(value, np.memmap))
            owner.tensors += 1
        elif isinstance(value, str | bytes | bytearray | int | float):
            owner.bytes += getsizeof(value)
        elif depth < _MAX_DEPTH:
            self._add_items(value, owner, depth + 1, limit)

    def _add_items(self, value: Any, owner: TensorOwner, depth: int, limit: int) -> None:
        if isinstance(value, dict):
            items: Any = dict.values(value)
        else:
            items = value if isinstance(value, list | tuple | deque | set) else getattr(value, "__dict__", {}).values()
        part, read = TensorOwner(), 0
        for item in list(islice(items, _ITEMS_READ)):
            if read and self.visits > limit:
                break
            self._add(item, part, depth, limit)
            read += 1
        scale = len(items) / max(read, 1)
        owner.bytes += scale * part.bytes
        owner.tensors += scale * part.tensors
        owner.graph_nodes += part.graph_nodes
        if isinstance(value, deque) and value.maxlen is not None:
            owner.capped_bytes += scale * part.bytes
            owner.room_bytes += (value.maxlen - len(value)) * part.bytes / max(read, 1)
        else:
            owner.capped_bytes += scale * part.capped_bytes
            owner.room_bytes += scale * part.room_bytes

    def _new_graph_nodes(self, tensor: Tensor) -> int:
        before = len(self._nodes)
        pending: list[Any] = [tensor.grad_fn]
        while pending and len(self._nodes) < self._node_limit:
            if (node := pending.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return len(self._nodes) - before


def attribute_owners(modules: Sequence[nn.Module], others: Iterable[object]) -> dict[str, TensorOwner]:
    """What each attribute of the modules, their submodules and `others` holds, beside parameters and buffers."""
    count = ByteCount()
    count.of(tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    walk = _Walk(count)
    owners: dict[str, TensorOwner] = {}
    for name, value in _attributes(modules, others):
        owner = walk.measure(value)
        if owner.bytes or owner.tensors:
            owners[name if name not in owners else f"{name} ({len(owners)})"] = owner
    return owners


def _attributes(modules: Sequence[nn.Module], others: Iterable[object]) -> Iterator[tuple[str, object]]:
    submodules = [entry for module in modules for entry in list(module.named_modules(prefix=type(module).__name__))[1:]]
    for prefix, owner in [*((type(one).__name__, one) for one in (*modules, *others)), *submodules]:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if name not in _TORCH_STATE and not isinstance(value, int | float | str):
                yield f"{prefix}.{name}", value
