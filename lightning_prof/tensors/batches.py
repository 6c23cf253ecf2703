"""Finds a batch's samples and tokens, from shapes alone so that no device is waited for, and resizes it."""

import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_prof._inert import attribute_of, attributes_of

_MAX_DEPTH = 6
_MAX_PARTS = 32
_TOKEN_KEYS = ("input_ids", "decoder_input_ids")


def _entries(batch: Any) -> dict[Any, Any] | None:
    """What a mapping holds, read without its own methods, since those may load or augment what is asked for."""
    kind = type(batch)
    if issubclass(kind, dict):
        return batch  # type: ignore[no-any-return]
    if issubclass(kind, UserDict):
        return _entries(attributes_of(batch).get("data"))
    return attributes_of(batch) if issubclass(kind, Mapping) else None


def _parts(batch: Any) -> Iterable[Any]:
    kind = type(batch)
    if issubclass(kind, list):
        return list.__getitem__(batch, slice(_MAX_PARTS))
    if issubclass(kind, tuple):
        return tuple.__getitem__(batch, slice(_MAX_PARTS))
    entries = _entries(batch)
    if entries is not None:
        return list(islice(dict.values(entries), _MAX_PARTS))
    if dataclasses.is_dataclass(kind):
        return [attribute_of(batch, field.name) for field in dataclasses.fields(kind)]
    return ()


def _shape_of(batch: Any) -> Any:
    return batch.shape if type(batch) is Tensor else attribute_of(batch, "shape")


def count_samples(batch: Any, depth: int = 0) -> int:
    """The first dimension of the first array in `batch`, or the length of a list of samples; 0 if there is neither."""
    # A DataLoader's usual batch, a list that starts with the inputs, needs no search.
    shape = _shape_of(batch[0] if type(batch) is list and batch and not depth else batch)
    if isinstance(shape, tuple) and shape:
        return int(shape[0])
    if issubclass(type(batch), PackedSequence):
        return int(batch.batch_sizes[0])  # always on the CPU
    if isinstance(graphs := attribute_of(batch, "num_graphs"), int):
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
    if isinstance(shape := _shape_of(batch), tuple):
        return int(shape[1]) if len(shape) > 1 else 0
    parts = _parts(batch) if depth < _MAX_DEPTH else ()
    return next(filter(None, (_second_dimension(part, depth + 1) for part in parts)), 0)


def _own_length(batch: Any) -> int:
    return len(batch) if isinstance(batch, list | tuple) else 0


class SampleAxis(NamedTuple):
    """Where the samples of a loader's batches are: how to count them, and along which dimension tensors hold them."""

    count_samples: Callable[[Any], int] = count_samples
    dimension: int = 0

    def resized(self, tensor: Tensor, size: int, new_size: int) -> Tensor:
        """A tensor of `size` samples, cut or repeated to `new_size`. Any other tensor comes back as it is.

        Repeats stand together, so sequences that were sorted by length for packing stay sorted.
        """
        # Labels beside a time-first input still have their samples first.
        along = next((one for one in (self.dimension, 0) if tensor.shape[one : one + 1] == (size,)), None)
        if new_size == size or along is None:
            return tensor
        return tensor.index_select(along, (torch.arange(new_size, device=tensor.device) % size).sort().values)


_AXES = (SampleAxis(), SampleAxis(_first_list_length), SampleAxis(_second_dimension, 1), SampleAxis(_own_length))


def find_sample_axis(batch: Any, loader_size: int | None) -> SampleAxis:
    """The axis along which `batch` has the loader's batch size; the usual one if there is none."""
    return next((axis for axis in _AXES if axis.count_samples(batch) == loader_size), _AXES[0])


def stated_batch_size(loaders: Sequence[Any]) -> int | None:
    """That of a single loader, or of its batch sampler."""
    if len(loaders) != 1:
        return None
    sizes = (getattr(owner, "batch_size", None) for owner in (loaders[0], getattr(loaders[0], "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), None)


def full_batch_size(loaders: Sequence[Any]) -> int | None:
    """How many samples the first batch must hold, where a single loader with several batches says so.

    This runs the user's `__len__`.
    """
    size = stated_batch_size(loaders)
    if size is None:
        return None
    with suppress(NotImplementedError):  # how some loaders say that they have no length
        if length_hint(loaders[0]) == 1 or 0 < length_hint(getattr(loaders[0], "dataset", None)) < size:
            return None
    return size


def _is_list_of_samples(part: Any) -> bool:
    """Strings, or tensors too ragged to stack, such as a detector's images."""
    if not isinstance(part, list | tuple) or not part:
        return False
    if isinstance(part[0], str | bytes):
        return all(isinstance(item, str | bytes) for item in part)
    return all(isinstance(item, Tensor) and item.ndim for item in part) and len({len(item) for item in part}) > 1


def count_tokens(batch: Any, depth: int = 0) -> int:
    """The elements of `input_ids` and `decoder_input_ids`, padding included; 0 if there are none."""
    if issubclass(type(batch), Tensor):
        return 0
    entries = _entries(batch)
    found = (attribute_of(batch, key) if entries is None else dict.get(entries, key) for key in _TOKEN_KEYS)
    if count := sum(ids.numel() for ids in found if isinstance(ids, Tensor)):
        return count
    return sum(count_tokens(part, depth + 1) for part in _parts(batch)) if depth < 2 else 0
