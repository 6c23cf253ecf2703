"""Reduces a trial's batches and weights to something small that can be compared."""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_prof.tune.messages import Fingerprint

_VALUES_OF_A_TENSOR = 61  # a prime, so that the values are seldom all from one column
_PARTS_OF_A_BATCH = 8
_MOST_BATCHES = 2000
_MAX_DEPTH = 4


class Fingerprinter:
    def __init__(self) -> None:
        self._batches: list[list[Any]] = []

    def add_batch(self, batch: Any) -> None:
        """The values stay on their device until the end, so that no step waits for it."""
        if len(self._batches) < _MOST_BATCHES:
            self._batches.append(list(islice(_some_parts(batch), _PARTS_OF_A_BATCH)))

    def finish(self, parameters: Iterable[Tensor], buffers: Iterable[Tensor], updates: int) -> Fingerprint:
        digest, parameters = hashlib.sha256(), _readable(parameters)
        for tensor in (*parameters, *_readable(buffers)):
            digest.update(_bytes_of(tensor))
        floats = (weight for weight in parameters if weight.is_floating_point())
        some_weights = [value for weight in floats for value in _some_values(weight).tolist()]
        batches = [zlib.crc32(b"".join(map(_bytes_of, parts))) for parts in self._batches]
        return Fingerprint(digest.hexdigest(), some_weights, batches, updates)


def _readable(tensors: Iterable[Any]) -> list[Tensor]:
    """Of a sharded tensor, this rank's part."""
    local = (
        tensor.to_local() if hasattr(tensor, "to_local") else tensor
        for tensor in tensors
        if not torch.nn.parameter.is_lazy(tensor)
    )
    return [tensor for tensor in local if tensor.layout == torch.strided and not tensor.is_meta]


def _some_values(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _VALUES_OF_A_TENSOR + 1].clone()


def _some_parts(batch: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(batch, Tensor):
        yield from (_some_values(batch),) if batch.layout == torch.strided and not batch.is_nested else ()
    elif isinstance(batch, np.ndarray):
        yield batch.flat[:: batch.size // _VALUES_OF_A_TENSOR + 1].tolist() if batch.dtype != object else None
    elif isinstance(batch, str | bytes | int | float):
        yield batch
    elif depth < _MAX_DEPTH:
        for part in _members(batch):
            yield from _some_parts(part, depth + 1)


def _members(batch: Any) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return batch.values()
    if dataclasses.is_dataclass(batch):
        return (getattr(batch, field.name, None) for field in dataclasses.fields(batch))
    return batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()


def _bytes_of(value: Any) -> bytes:
    if isinstance(value, Tensor):
        return bytes(value.detach().cpu().flatten().clone().view(torch.uint8).numpy())
    return repr(value).encode(errors="backslashreplace")
