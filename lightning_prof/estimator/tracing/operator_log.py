"""Writes down what a traced run allocates and computes, operator by operator."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_prof.recording.autograd_thread import is_in_backward
from lightning_prof.tensors.flops import FlopTally
from lightning_prof.tensors.operators import Traits, traits
from lightning_prof.tensors.storages import StorageTally, storages_of, tensors_in

aten = torch.ops.aten

PARTS = ("weights", "lora", "gradients", "optimizer", "activations", "temporaries")
_LOOKUPS = ("embedding", "index.Tensor", "index_select", "gather")
_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default


@dataclass(slots=True, eq=False)
class Allocation:
    """Alive from the operator numbered `first`, up to but not including `end`."""

    size: int
    first: int
    end: int | None = None
    part: str = "temporaries"


class Kernel(NamedTuple):
    flops: int
    moved_bytes: int
    dtype: torch.dtype | None  # of the product, where there is one
    is_convolution: bool
    is_awkward: bool  # for tensor cores
    in_optimizer: bool


class OperatorLog(StorageTally):
    def __init__(self, cuda: bool) -> None:
        super().__init__()
        self.cuda = cuda
        self.operators = ["forward"]  # one a tick
        self.allocations: list[Allocation] = []
        self.stage_starts = [0]
        self._stage = "forward"
        self.kernels: list[Kernel] = []
        self.flops = FlopTally()
        self.lookups: dict[Allocation | None, int] = {}  # the results of embeddings, with how many ids each took
        self._alive: dict[int, Allocation] = {}
        self._addend: int | None = None

    @property
    def tick(self) -> int:
        return len(self.operators) - 1

    def timelines(self, block_bytes: int) -> dict[str, NDArray[np.int64]]:
        """The bytes of each part at each tick, with sizes rounded up to whole blocks."""
        changes = {part: [0] * (self.tick + 2) for part in (*PARTS, "optimizer_temporaries")}
        for allocation in self.allocations:
            size = -(-allocation.size // block_bytes) * block_bytes
            changes[allocation.part][allocation.first] += size
            changes[allocation.part][-1 if allocation.end is None else allocation.end] -= size
        return {part: np.cumsum(np.array(change[:-1], dtype=np.int64)) for part, change in changes.items()}

    def enter(self, stage: str) -> None:
        """Begin "forward", "backward", "optimizer" or "validation". What forward leaves alive is the activations."""
        if stage == "backward":
            for allocation in self._alive.values():
                if allocation.part == "temporaries":
                    allocation.part = "activations"
        self.operators.append(stage)
        self.stage_starts.append(self.tick)
        self._stage = stage
        self._addend = None

    def label(self, tensors: Iterable[Any], part: str, size: int | None = None) -> None:
        for storage in (each for tensor in tensors_in(tensors) for each in storages_of(tensor)):
            self.follow(storage)
            allocation = self._alive[id(storage)]
            if allocation.part not in ("weights", "lora"):
                allocation.part = part
                allocation.size = allocation.size if size is None else size

    def observe(self, operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], result: Any) -> None:
        kind = traits(operator)
        if kind.is_view:
            if operator is aten.view.default and args[0].dim() == 3 and result.shape[:-1] == args[0].shape[:1]:
                # Embeddings that are laid side by side are the columns of a table, and no sequence.
                self.lookups.pop(self._alive.get(id(result.untyped_storage())), None)
            return
        self.operators.append(kind.name)
        outputs = tensors_in([result])
        self.follow_results(operator, inputs, outputs)
        if operator is aten.embedding.default and args[1].dim() == 2:
            self.lookups[self._alive[id(result.untyped_storage())]] = args[1].numel()
        if operator is aten.mkldnn_rnn_layer.default:  # on shapes alone, its workspace comes back empty
            self.label(outputs[3:], "temporaries", _lstm_workspace_bytes(inputs[0], outputs[0], self.cuda))
        if scratch := _scratch_bytes(operator, args):
            self.allocations.append(Allocation(scratch, self.tick, self.tick + 1))
        self._addend = id(args[0].untyped_storage()) if _may_sum_gradients(operator, args) else None
        if kind.launches_kernel:
            flops = self.flops.count(operator, args, kwargs, result)
            if flops and _is_causal(kind.causal_position, args, kwargs):
                flops //= 2  # fused kernels skip the masked half
            dtype = inputs[0].dtype if flops else None
            moved = _moved_bytes(kind, args, inputs, outputs)
            is_awkward = bool(flops) and _is_awkward(kind, [*inputs, *outputs])
            self.kernels.append(
                Kernel(flops, moved, dtype, "conv" in kind.name, is_awkward, self._stage == "optimizer")
            )

    def _resized(self, key: int, size: int) -> None:
        super()._resized(key, size)
        if key in self._alive:
            self._alive[key].size = max(size, self._alive[key].size)
        else:
            part = "optimizer_temporaries" if self._stage == "optimizer" else "temporaries"
            self._alive[key] = Allocation(size, self.tick, part=part)
            self.allocations.append(self._alive[key])

    def _freed(self, key: int, reference: object) -> None:
        super()._freed(key, reference)
        # Autograd sums two gradients in place if nothing else holds the first, but never under a dispatch mode.
        self._alive.pop(key).end = self.tick if key == self._addend else self.tick + 1


def _may_sum_gradients(operator: Any, args: Any) -> bool:
    return (
        operator is aten.add.Tensor
        and is_in_backward()
        and not torch.is_grad_enabled()
        and isinstance(args[1], Tensor)
        and args[0].shape == args[1].shape
        and not args[0]._is_view()
    )


def _is_causal(position: int | None, args: Any, kwargs: dict[str, Any]) -> bool:
    return position is not None and bool(args[position] if position < len(args) else kwargs.get("is_causal"))


def _is_awkward(kind: Traits, tensors: list[Tensor]) -> bool:
    """Fused attention, which stops for a softmax, and products whose rows are not aligned to 16 bytes."""
    if not kind.name.endswith("mm"):
        return "attention" in kind.name
    matrices = [each for each in tensors if each.dim() > 1 and each.layout == torch.strided]
    return any(max(each.stride()[-2:]) * each.element_size() % 16 for each in matrices)


def _moved_bytes(kind: Traits, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Each input is read once and each output written once. A broadcast input is as large as its storage."""
    read = outputs if kind.name in _LOOKUPS else inputs if kind.reads_inputs else []
    written = outputs or kind.written(args, {})
    return sum([min(t.numel() * t.element_size(), sum(s.nbytes() for s in storages_of(t))) for t in (*read, *written)])


def _lstm_workspace_bytes(inputs: Tensor, outputs: Tensor, cuda: bool) -> int:
    """What one layer keeps for backward: four gates and a cell a position, and on the CPU several rows of states."""
    steps, samples, hidden = outputs.shape
    values = 5 * steps * hidden
    if not cuda:
        values += (steps + 1) * (4 * hidden + 6 * max(hidden, inputs.shape[-1]))
    return values * samples * outputs.element_size()


def _scratch_bytes(operator: Any, args: Any) -> int:
    """Memory that a kernel takes and gives back within one call, where it is known."""
    if operator is _FLASH_BACKWARD:
        query, key = args[1:3]
        # The query's gradient is summed in fp32, and grouped keys and values get a gradient for every head.
        ungrouped = 2 * key.nbytes * query.shape[1] // key.shape[1] if query.shape[1] != key.shape[1] else 0
        return int(4 * query.numel() + ungrouped)
    return 0
