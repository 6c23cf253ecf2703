"""Finds a batch's samples and tokens, from shapes alone so that no device is waited for, and resizes it."""

import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import prod
from operator import length_hint
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import has_torch_function

from lightning_prof._inert import attribute_of, attributes_of, items_of

_MAX_DEPTH = 6
_MAX_PARTS = 32
_TOKEN_KEYS = ("input_ids", "decoder_input_ids")
_IGNORED_LABEL = -100
_LARGEST_MASK = 2**22
_ARRAYS = (Tensor, np.ndarray)
_PLAIN_CONTAINERS = (list, tuple, dict)
# The base classes' own descriptors, since a subclass's may run the user's code.
_ARRAY_SHAPE, _ARRAY_TYPE = vars(np.ndarray)["shape"], vars(np.ndarray)["dtype"]
_TENSOR_SHAPE, _TENSOR_TYPE = vars(torch._C.TensorBase)["shape"], vars(torch._C.TensorBase)["dtype"]


def _entries(batch: Any) -> dict[Any, Any] | None:
    """What a mapping holds, read without its own methods, since those may load or augment what is asked for."""
    kind = type(batch)
    if issubclass(kind, dict):
        return batch  # type: ignore[no-any-return]
    if issubclass(kind, UserDict):
        return _entries(attributes_of(batch).get("data"))
    if issubclass(kind, Mapping):
        return attributes_of(batch)
    return None


def _parts(batch: Any) -> Iterable[Any]:
    """The first items of a list, a tuple or a mapping, or the fields of a dataclass."""
    items = items_of(batch, _MAX_PARTS)
    if items is not None:
        return items
    entries = _entries(batch)
    if entries is not None:
        return items_of(entries, _MAX_PARTS) or ()
    kind = type(batch)
    if dataclasses.is_dataclass(kind):
        return [attribute_of(batch, field.name) for field in dataclasses.fields(kind)]
    return ()


def _shape_of(batch: Any) -> Any:
    if type(batch) is Tensor:
        return batch.shape
    if issubclass(type(batch), Tensor):
        with torch._C.DisableTorchFunction():  # a subclass would hear of it
            return attribute_of(batch, "shape")
    return attribute_of(batch, "shape")


def arrays_in(batch: Any, depth: int = 0) -> list[tuple[object, Any]]:
    """The first tensors and arrays of a batch, each with its key or position."""
    if issubclass(type(batch), _ARRAYS):
        return [("", batch)]
    entries = _entries(batch)
    parts = enumerate(_parts(batch)) if entries is None else islice(dict.items(entries), _MAX_PARTS)
    found: list[tuple[object, Any]] = []
    for key, part in parts:
        if issubclass(type(part), _ARRAYS):
            found.append((key, part))
        elif depth < 2:
            found += arrays_in(part, depth + 1)
    return found[:_MAX_PARTS]


def shapes_in(batch: Any) -> tuple[list[tuple[int, ...]], Sequence[object]]:
    """The shapes of those arrays, and their keys. Arrays that go by their positions may have none."""
    kind = type(batch)
    if kind in _PLAIN_CONTAINERS and len(batch) <= _MAX_PARTS:
        # A DataLoader's usual batch, a few plain tensors, needs no search.
        parts, keys = (list(batch.values()), list(batch)) if kind is dict else (batch, [])
        shapes: list[tuple[int, ...]] = []
        if not has_torch_function(parts):
            for part in parts:
                if type(part) is not Tensor or part.is_nested:
                    break
                shapes.append(part.shape)
            else:
                return shapes, keys
    arrays = arrays_in(batch)
    return [shape_of_array(array) for _, array in arrays], [key for key, _ in arrays]


def shape_of_array(array: Any) -> tuple[int, ...]:
    """It is empty for a nested tensor, which has none."""
    if issubclass(type(array), np.ndarray):
        return _ARRAY_SHAPE.__get__(array)  # type: ignore[no-any-return]
    with torch._C.DisableTorchFunction():
        return () if array.is_nested else _TENSOR_SHAPE.__get__(array)


def bytes_of_array(array: Any) -> int:
    """What its own elements take, whatever it is a view of."""
    descriptor = _ARRAY_TYPE if issubclass(type(array), np.ndarray) else _TENSOR_TYPE
    with torch._C.DisableTorchFunction():
        return prod(shape_of_array(array)) * int(descriptor.__get__(array).itemsize)


def count_samples(batch: Any, depth: int = 0) -> int:
    """The first dimension of the first array in `batch`, or the length of a list of samples; 0 if there is neither."""
    # A DataLoader's usual batch, a list that starts with the inputs, needs no search.
    is_usual = not depth and type(batch) is list and len(batch) > 0
    shape = _shape_of(batch[0] if is_usual else batch)
    if isinstance(shape, tuple) and shape:
        return int(shape[0])
    if issubclass(type(batch), PackedSequence):
        return int(batch.batch_sizes[0])  # always on the CPU
    graphs = attribute_of(batch, "num_graphs")
    if isinstance(graphs, int):
        return graphs
    if depth and _is_list_of_samples(batch):
        return len(batch)
    if is_usual and type(batch[0]) is dict and not _holds_an_array(batch[0]):  # uncollated rows, such as prompts
        return len(batch)
    if depth < _MAX_DEPTH:
        for part in _parts(batch):
            count = count_samples(part, depth + 1)
            if count:
                return count
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], str | bytes):
        return len(batch)
    return 0


def _holds_an_array(batch: Any, depth: int = 0) -> bool:
    if isinstance(_shape_of(batch), tuple):
        return True
    return depth < _MAX_DEPTH and any(_holds_an_array(part, depth + 1) for part in _parts(batch))


def _first_list_length(batch: Any) -> int:
    """The samples of a batch that holds a list for each field, as a detector's `tuple(zip(*samples))` does."""
    for part in _parts(batch):
        if isinstance(part, list | tuple):
            return len(part)
    return 0


def _second_dimension(batch: Any, depth: int = 0) -> int:
    """The samples of a batch that has time first, as `pad_sequence` makes it."""
    shape = _shape_of(batch)
    if isinstance(shape, tuple):
        return int(shape[1]) if len(shape) > 1 else 0
    if depth < _MAX_DEPTH:
        for part in _parts(batch):
            count = _second_dimension(part, depth + 1)
            if count:
                return count
    return 0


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
        if new_size == size:
            return tensor
        # Labels beside a time-first input still have their samples first.
        for dimension in (self.dimension, 0):
            if tensor.shape[dimension : dimension + 1] == (size,):
                picks = torch.arange(new_size, device=tensor.device) % size
                return tensor.index_select(dimension, picks.sort().values)
        return tensor


_AXES = (SampleAxis(), SampleAxis(_first_list_length), SampleAxis(_second_dimension, 1), SampleAxis(_own_length))


def find_sample_axis(batch: Any, loader_size: int | None) -> SampleAxis:
    """The axis along which `batch` has the loader's batch size; the usual one if there is none."""
    for axis in _AXES:
        if axis.count_samples(batch) == loader_size:
            return axis
    return _AXES[0]


def stated_batch_size(loaders: Sequence[Any]) -> int | None:
    """The `batch_size` of a single loader, or of its batch sampler."""
    if len(loaders) != 1:
        return None
    loader = loaders[0]
    for source in (loader, attribute_of(loader, "batch_sampler")):
        size = attribute_of(source, "batch_size")
        if isinstance(size, int):
            return size
    return None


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
    """Whether it holds strings, or tensors too ragged to stack, such as a detector's images."""
    if not isinstance(part, list | tuple) or not part:
        return False
    if isinstance(part[0], str | bytes):
        return all(isinstance(item, str | bytes) for item in part)
    if not all(isinstance(item, Tensor) and item.ndim for item in part):
        return False
    return len({len(item) for item in part}) > 1


def count_tokens(batch: Any, depth: int = 0) -> int:
    """The elements of `input_ids` and `decoder_input_ids`, padding included; 0 if there are none."""
    if issubclass(type(batch), Tensor):
        return 0
    entries = _entries(batch)
    count = 0
    for key in _TOKEN_KEYS:
        ids = attribute_of(batch, key) if entries is None else dict.get(entries, key)
        if isinstance(ids, Tensor):
            count += ids.numel()
    if count or depth >= 2:
        return count
    return sum(count_tokens(part, depth + 1) for part in _parts(batch))


class Lengths(NamedTuple):
    """What one mask says: how wide the batch is, and how much of each row is real."""

    width: int
    lengths: list[int]


def lengths_in(batch: Any) -> list[Lengths]:
    """Those of each padding mask of a batch that is on the host."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # a mode of the user's would hear of it
        return _lengths_in(batch, 0)


def _lengths_in(batch: Any, depth: int) -> list[Lengths]:
    if issubclass(type(batch), Tensor):
        return []
    entries = _entries(batch)
    named = {} if entries is None else {key: value for key, value in dict.items(entries) if type(key) is str}
    masks = [mask for key, mask in named.items() if key.endswith("attention_mask") and _may_be_a_mask(mask)]
    if masks:
        labels = named.get("labels")
        # A decoder's positions have no mask of their own, but their labels show which are padding.
        if _may_be_a_mask(labels) and all(labels.shape != mask.shape for mask in masks):
            is_real = labels != _IGNORED_LABEL
            if not labels.is_floating_point() and ("decoder_input_ids" in named or not bool(is_real.all())):
                masks.append(is_real)
        # A packed batch numbers its documents here.
        return [Lengths(mask.shape[1], mask.count_nonzero(1).tolist()) for mask in masks]
    parts = list(_parts(batch))
    tensors = [part for part in parts if type(part) is Tensor and part.is_cpu and part.layout is torch.strided]
    for mask in filter(_may_be_a_mask, tensors):
        real = _real_positions(mask, tensors)
        if real is not None:
            return [Lengths(mask.shape[1], real.sum(1).tolist())]
    if depth >= 2:
        return []
    return [lengths for part in parts for lengths in _lengths_in(part, depth + 1)]


def _may_be_a_mask(value: Any) -> TypeGuard[Tensor]:
    if type(value) is not Tensor or not value.is_cpu or value.is_nested or value.layout is not torch.strided:
        return False
    return value.dim() == 2 and 0 < value.numel() <= _LARGEST_MASK and value.shape[1] > 1


def _real_positions(mask: Tensor, tensors: Sequence[Tensor]) -> Tensor | None:
    """A tensor with no telling name is a mask if it marks the ends of rows where another is all one value."""
    others = [other for other in tensors if other is not mask and not other.is_nested]
    sequences = [other for other in others if other.shape[:2] == mask.shape and other.numel() <= 16 * _LARGEST_MASK]
    if not sequences or mask.is_complex():
        return None
    ones = mask == 1
    if not bool((ones | (mask == 0)).all()) or bool((ones[:, 1:] != ones[:, :-1]).sum(1).max() > 1):
        return None
    for real in (ones, ~ones):
        if not bool(real.any(1).all()):
            continue
        for sequence in sequences:
            padding, content = sequence[~real], sequence[real]
            # A second mask, or the segments' numbers, are all one value there too, but say little elsewhere.
            is_content = len(content.flatten()[:64].unique()) > 2
            if is_content and bool((padding == padding[:1]).all()):
                return real
    return None
