"""Finds the samples in a batch of any class, and makes a copy with more or fewer of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

from lightning_prof._errors import InputError
from lightning_prof.tensors.batches import SampleAxis, find_sample_axis
from lightning_prof.tensors.copies import Copier


def tensors_of(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    Copier(keep, share_uncopyable=True).copy(value)
    return found


def _is_list_of(size: int | None, part: Any) -> bool:
    return type(part) in (list, tuple) and len(part) == size


def _is_merged(part: Any) -> bool:
    """Packed sequences and PyG's graphs, whose samples differ in length and are joined end to end."""
    return isinstance(part, PackedSequence) or hasattr(part, "to_data_list")


def _unstacked_samples(contents: Any, tensors: list[Tensor], loader_size: int | None) -> int | None:
    """How many samples there are, if they are merged or in lists, as a detector's images and targets are."""
    for part in filter(_is_merged, tree_leaves(contents, _is_merged)):
        return int(part.batch_sizes[0] if isinstance(part, PackedSequence) else part.num_graphs)
    parts = contents.values() if isinstance(contents, Mapping) else contents if type(contents) in (list, tuple) else ()
    lists = [part for part in parts if type(part) in (list, tuple) and part]
    # A list of dictionaries may also hold views of stacked samples, whose tensors then all have one length.
    are_views = len(lists) == 1 and len({len(tensor) for tensor in tensors}) == 1
    for part in lists:
        if all(isinstance(item, Mapping) and item.keys() == part[0].keys() for item in part) and not are_views:
            return len(part) if tensors_of(part) else None
        if part[0] is tensors[0] and len(part) == loader_size != len(part[0]):
            return loader_size
    return None


class Batch(NamedTuple):
    contents: Any
    size: int = 1
    axis: SampleAxis | None = SampleAxis()  # None where the samples are not stacked

    @classmethod
    def of(cls, contents: Any, loader_size: int | None = None) -> "Batch":
        tensors = [tensor for tensor in tensors_of(contents) if tensor.dim()]
        if not tensors or not len(first := tensors[0]):
            raise InputError("the batch holds no tensor of samples. Pass one batch, such as next(iter(dataloader)).")
        if (size := _unstacked_samples(contents, tensors, loader_size)) and loader_size in (None, size):
            return cls(contents, size, None)
        axis = find_sample_axis(first, loader_size or len(first))
        return cls(contents, axis.count_samples(first), axis)

    def resized(self, size: int, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
        """A copy with `size` samples. Each is repeated in its place, so samples that were sorted stay so."""
        axis, picks = self.axis or SampleAxis(), range(0, size * self.size, self.size)

        def stacked(tensor: Tensor) -> Tensor:
            return axis.resized(copy_tensor(tensor), self.size, size).requires_grad_(tensor.requires_grad)

        def copy(value: Any) -> Any:
            return Copier(lambda t: copy_tensor(t).requires_grad_(t.requires_grad), share_uncopyable=True).copy(value)

        def is_listed(part: Any) -> bool:
            return _is_merged(part) or (part is not self.contents and _is_list_of(self.size, part))

        def listed(part: Any) -> Any:
            if isinstance(part, PackedSequence):
                padded, lengths = map(stacked, pad_packed_sequence(part, batch_first=True))
                return pack_padded_sequence(padded, lengths, True, enforce_sorted=part.sorted_indices is None)
            if not is_listed(part):
                return Copier(stacked, share_uncopyable=True).copy(part)
            if hasattr(part, "to_data_list"):
                return part.from_data_list([copy(part.get_example(pick // size)) for pick in picks])
            return type(part)(copy(part[pick // size]) for pick in picks)

        if self.axis or size == self.size:
            return Copier(stacked, share_uncopyable=True).copy(self.contents)
        return tree_map(listed, self.contents, is_leaf=is_listed)
