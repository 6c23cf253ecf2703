"""Counts the bytes that objects hold, and in which of their attributes. Each storage counts once."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from sys import getsizeof
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_prof._secrets import masked_text
from lightning_prof.collectors.memory.objects import ClassFacts, ObjectReader, cached_results
from lightning_prof.tensors.storages import ByteCount

_LONGEST_KEY = 40  # characters
_ITEMS_READ = 5000  # of a longer container, these stand for all
_ITEMS_TOLD_APART = 32
_OBJECTS_A_CONTAINER = 20_000
_OBJECTS_IN_ALL = 100_000
GRAPH_NODES_AN_OWNER = 20_000
_GRAPH_NODES_IN_ALL = 60_000
_MAX_DEPTH = 9
_LEAST_PART_BYTES = 1000
_SCALARS = frozenset({str, bytes, bytearray, int, float})
_CAPACITIES = ("capacity", "maxlen", "max_len", "maxsize", "max_size", "buffer_size")


@dataclass(slots=True)
class Owner:
    """What one object holds, with all that is inside it. It refers to none of that."""

    of_class: ClassFacts | None = None
    bytes: float = 0.0
    gpu_bytes: float = 0.0  # the part of `bytes` that is not on the host
    object_bytes: float = 0.0  # of Python's own objects, which are written to whenever they are read
    tensors: float = 0.0
    graph_nodes: int = 0  # of the autograd graphs that its tensors keep alive
    capped_bytes: float = 0.0  # the part of `bytes` that is in containers with a maximum length
    room_bytes: float = 0.0  # what those will add before they are full
    items: int = 0  # its length, if it is a container
    parts: dict[str, "Owner"] = field(default_factory=dict)  # by `.attribute` or `[key]`

    def include(self, part: "Owner", label: str | None = None, times: float = 1.0) -> None:
        self.bytes += times * part.bytes
        self.gpu_bytes += times * part.gpu_bytes
        self.object_bytes += times * part.object_bytes
        self.tensors += times * part.tensors
        self.graph_nodes += part.graph_nodes
        self.capped_bytes += times * part.capped_bytes
        self.room_bytes += times * part.room_bytes
        if label is not None and (part.graph_nodes or part.bytes + part.object_bytes >= _LEAST_PART_BYTES):
            self.parts[label] = part

    def cap(self, most_items: int) -> None:
        self.capped_bytes, self.parts = self.bytes, {}
        self.room_bytes = (most_items - self.items) * self.bytes / max(self.items, 1)


class Walk:
    """One pass over the program's objects, of a bounded length. An object counts for the first owner that has it."""

    def __init__(self, count: ByteCount, reader: ObjectReader, roots: Iterable[object]) -> None:
        """`roots` count only where they are measured themselves, and not for another object that refers to them."""
        self._count, self._reader = count, reader
        self._seen = set(map(id, roots))
        self._visits = 0
        self._nodes: set[object] = set()

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def measure(self, value: object) -> Owner:
        self._seen.discard(id(value))
        with torch._C.DisableTorchFunction():
            return self._measure(value, 0, self._fresh_limit())

    def _fresh_limit(self) -> int:
        """Each attribute leaves most of the remaining visits to those that follow."""
        return self._visits + min(_OBJECTS_A_CONTAINER, (_OBJECTS_IN_ALL - self._visits) // 4)

    def _measure(self, value: Any, depth: int, limit: int) -> Owner:
        self._visits += 1
        if id(value) in self._seen or depth > _MAX_DEPTH:
            return Owner()
        self._seen.add(id(value))
        if type(value) in _SCALARS:
            return Owner(bytes=(size := getsizeof(value)), object_bytes=size)
        facts = self._reader.facts(type(value))
        owner = Owner(facts, object_bytes=facts.instance_bytes)
        if facts.base is Tensor:
            self._add_tensor(value, owner)
        elif facts.base is np.ndarray:
            self._add_array(value, owner)
        elif facts.base is not None:
            self._add_items(value, facts.base, owner, depth + 1, limit)
        elif facts.is_cached_function:
            results, items, most_items = cached_results(value, _ITEMS_READ)
            self._add_sample(results, len(results) * max(items / _ITEMS_READ, 1), owner, depth + 1, limit)
            owner.items = items
            if most_items is not None:
                owner.cap(most_items)
        else:
            self._add_attributes(self._reader.attributes(value), facts, owner, depth + 1)
        return owner

    def _add_tensor(self, tensor: Tensor, owner: Owner) -> None:
        owner.tensors = 1
        with suppress(RuntimeError):  # some show no storage or graph, such as those that `vmap` makes
            owner.bytes = self._count.of([tensor])
            owner.gpu_bytes = 0 if tensor.is_cpu else owner.bytes
            owner.graph_nodes = self._new_graph_nodes(tensor)

    def _add_array(self, array: Any, owner: Owner) -> None:
        owner.tensors, whole = 1, array
        while issubclass(type(base := vars(np.ndarray)["base"].__get__(whole)), np.ndarray):
            whole = base  # a view keeps all of it alive
        if (whole is array or id(whole) not in self._seen) and not issubclass(type(whole), np.memmap):
            self._seen.add(id(whole))
            owner.bytes = vars(np.ndarray)["nbytes"].__get__(whole)

    def _add_attributes(self, attributes: Mapping[str, object], facts: ClassFacts, owner: Owner, depth: int) -> None:
        sizes = (attributes.get(name) for name in _CAPACITIES) if facts.is_named_as_buffer else ()
        capacity = next((size for size in sizes if type(size) is int), None)
        for name, value in attributes.items():
            if self._visits >= _OBJECTS_IN_ALL:
                break
            if type(value) in _SCALARS:
                owner.object_bytes += getsizeof(value)
                owner.bytes += getsizeof(value) if type(value) is not int and type(value) is not float else 0
            elif value is not None:
                is_layer = facts.is_module and self._reader.facts(type(value)).is_module
                part = self._measure(value, depth - is_layer, self._fresh_limit())
                if capacity is not None and 0 < part.items <= capacity and not part.capped_bytes:
                    part.cap(capacity)
                owner.include(part, f".{name}")

    def _add_items(self, container: Any, base: Any, owner: Owner, depth: int, limit: int) -> None:
        """The base class's own methods are called, because a subclass's may do anything."""
        owner.items = length = base.__len__(container)
        owner.object_bytes = base.__sizeof__(container)
        items = list(islice(dict.values(container) if base is dict else base.__iter__(container), _ITEMS_READ))
        if length > _ITEMS_TOLD_APART or self._visits + 2 * length > limit:
            self._add_sample(items, length, owner, depth, limit)
        else:
            keys = list(dict.keys(container)) if base is dict else range(length)
            for index, (key, item) in enumerate(zip(keys, items, strict=False)):
                part = self._measure(item, depth, (self._visits + limit) // 2)
                owner.include(part, f"[{_short_key(key)}]" if type(key) in (str, int) else f"[{index}]")
        if base is deque and (most_items := vars(deque)["maxlen"].__get__(container)) is not None:
            owner.cap(most_items)

    def _add_sample(self, items: list[Any], length: float, owner: Owner, depth: int, limit: int) -> None:
        sample, read = Owner(), 0
        for item in items:
            has_enough = self._visits > limit or sample.graph_nodes >= GRAPH_NODES_AN_OWNER
            if (read and has_enough) or self._visits >= _OBJECTS_IN_ALL:
                break
            read += 1
            if type(item) not in _SCALARS:
                sample.include(self._measure(item, depth, limit))
            elif id(item) not in self._seen:
                self._seen.add(id(item))
                self._visits += 1
                sample.bytes += (size := getsizeof(item))
                sample.object_bytes += size
        owner.include(sample, times=length / max(read, 1))

    def _new_graph_nodes(self, tensor: Tensor) -> int:
        before = len(self._nodes)
        limit = min(before + GRAPH_NODES_AN_OWNER, _GRAPH_NODES_IN_ALL)
        pending: list[Any] = [tensor.grad_fn]
        while pending and len(self._nodes) < limit:
            if (node := pending.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return len(self._nodes) - before


def _short_key(key: object) -> str:
    text = repr(key)
    return text if len(text) <= _LONGEST_KEY else masked_text(text, limit=_LONGEST_KEY)
