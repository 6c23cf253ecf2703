"""Reads the number of samples and tokens off a batch, from shapes alone, so that no device is waited for."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_MAX_DEPTH = 6
_MAX_PARTS = 32
_TOKEN_KEYS = ("input_ids", "decoder_input_ids")


def _parts(batch: Any) -> Iterable[Any]:
    if isinstance(batch, list | tuple):
        return batch[:_MAX_PARTS]
    if isinstance(batch, Mapping):
        return list(batch.values())[:_MAX_PARTS]
    if dataclasses.is_dataclass(batch):
        return [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    return ()


def count_samples(batch: Any, depth: int = 0) -> int:
    """The first dimension of the first array in `batch`, or the length of a list of samples; 0 if there is neither."""
    shape = getattr(batch, "shape", None)
    if isinstance(shape, tuple):
        return int(shape[0]) if shape else 0
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])  # always on the CPU
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    if depth and _is_list_of_samples(batch):
        return len(batch)
    if depth < _MAX_DEPTH:
        for part in _parts(batch):
            if count := count_samples(part, depth + 1):
                return count
    return len(batch) if isinstance(batch, list | tuple) and batch and isinstance(batch[0], str | bytes) else 0


def _first_list_length(batch: Any) -> int:
    """As a detector's `tuple(zip(*samples))` has them."""
    return next((len(part) for part in _parts(batch) if isinstance(part, list | tuple)), 0)


def _second_dimension(batch: Any, depth: int = 0) -> int:
    """As `pad_sequence` has them, with time first."""
    if isinstance(shape := getattr(batch, "shape", None), tuple):
        return int(shape[1]) if len(shape) > 1 else 0
    parts = _parts(batch) if depth < _MAX_DEPTH else ()
    return next(filter(None, (_second_dimension(part, depth + 1) for part in parts)), 0)


def _own_length(batch: Any) -> int:
    return len(batch) if isinstance(batch, list | tuple) else 0


def sample_counter(batch: Any, loader_size: int | None) -> Callable[[Any], int]:
    """The way of counting that finds the loader's batch size in `batch`; the usual one if none does."""
    ways = (count_samples, _first_list_length, _second_dimension, _own_length)
    return next((way for way in ways if way(batch) == loader_size), count_samples)


def _is_list_of_samples(part: Any) -> bool:
    """Strings, or tensors too ragged to stack, such as a detector's images."""
    if not isinstance(part, list | tuple) or not part:
        return False
    if isinstance(part[0], str | bytes):
        return all(isinstance(item, str | bytes) for item in part)
    return all(isinstance(item, Tensor) and item.ndim for item in part) and len({len(item) for item in part}) > 1


def count_tokens(batch: Any, depth: int = 0) -> int:
    """The elements of `input_ids` and `decoder_input_ids`, padding included; 0 if there are none."""
    if isinstance(batch, Tensor):
        return 0
    found = (batch.get(key) if isinstance(batch, Mapping) else getattr(batch, key, None) for key in _TOKEN_KEYS)
    if count := sum(ids.numel() for ids in found if isinstance(ids, Tensor)):
        return count
    return sum(count_tokens(part, depth + 1) for part in _parts(batch)) if depth < 2 else 0
