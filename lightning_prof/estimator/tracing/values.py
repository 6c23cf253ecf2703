"""What a step is told when it needs the values of a tensor that has none."""

import sys
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from lightning_prof._origins import LIGHTNING, PROFILER, PYTHON, library_of
from lightning_prof.tensors.operators import traits
from lightning_prof.tensors.storages import storages_of, tensors_in

aten = torch.ops.aten

# A size that depends on the weights is the most that it can be, or the fewest, or comes from real arithmetic.
# "any" is as "most", but takes the branch under `if mask.any()`, which may be either work or an error.
Sizes = Literal["most", "any", "fewest", "real"]

_MAX_CONDITIONS = 10_000  # read at one line: more is a loop that waits for a value


class Values:
    """Numbers are 1 and checks pass, as in a healthy run. A mask selects everything, or at the fewest one element."""

    def __init__(self, sizes: Sizes) -> None:
        self.fewest, self._any_finds = sizes == "fewest", sizes == "any"
        self.asked_any = False
        self.lines: defaultdict[str, Counter[str]] = defaultdict(Counter)  # where each kind of assumption was made
        self.stale: WeakSet[torch.UntypedStorage] = WeakSet()  # real, but a write to it was skipped
        self._assumed: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()  # of every element
        self._conditions: Counter[str] = Counter()

    def is_known(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and not any(each in self.stale for each in storages_of(tensor))

    def note(self, kind: str, passed_over: str = "") -> None:
        library, line = _caller(passed_over)
        if library not in (*LIGHTNING, "torchmetrics"):  # their bookkeeping takes no memory to speak of
            self.lines[kind][line] += 1

    def count_condition(self) -> None:
        line = _caller()[1]
        self._conditions[line] += 1
        if self._conditions[line] > _MAX_CONDITIONS:
            raise RuntimeError("a loop waits for a tensor's value to change")

    def selected(self, mask: Tensor) -> int:
        """How many elements are not zero."""
        if self.is_known(mask):
            return int(mask.count_nonzero())
        self.note("bound")
        return min(mask.numel(), 1) if self.fewest else mask.numel()

    def stand_in(self, tensor: Tensor, distinct: bool = False) -> Tensor:
        """A real tensor of the same shape. It takes no memory, unless its elements must be `distinct`."""
        if self.is_known(tensor):
            return tensor
        if tensor.numel() > 1 and _caller()[0] == "torchmetrics":  # it checks that each is a valid class
            return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        if distinct and not self.fewest:
            return torch.arange(tensor.numel()).to(tensor.dtype).view(tensor.shape)
        return self._element(tensor).expand(tensor.shape)

    def _element(self, tensor: Tensor) -> Tensor:
        if self.is_known(tensor):
            return tensor.max()
        is_condition = tensor.dtype == torch.bool and tensor.numel() == 1
        return torch.tensor(self._assumed.get(tensor.untyped_storage(), not is_condition)).to(tensor.dtype)

    def follow(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], result: Any) -> None:
        """Work out the conditions and counts that an operator returns, since these steer the code and size tensors."""
        output = next(iter(tensors_in([result])), None)
        if output is None or output.is_floating_point() or output.is_complex() or traits(func).is_view:
            return
        if func.overloadpacket in (aten.isnan, aten.isinf):
            self._assumed[output.untyped_storage()] = 0
        if not inputs or traits(func).writes_to or (output.dtype == torch.bool and output.numel() != 1):
            return
        with suppress(RuntimeError, IndexError, ValueError, OverflowError):  # as on a division by zero; it stays 1
            if all(tensor.numel() == 1 for tensor in inputs):
                value = tensors_in([func(*tree_map_only(Tensor, self.stand_in, args), **kwargs)])[0].max()
            elif func.overloadpacket is aten.any and self._element(inputs[0]):
                self.asked_any, value = True, torch.tensor(self._any_finds)
            elif output.dtype == torch.bool:
                value = torch.tensor(func.overloadpacket in (aten.all, aten._is_all_true))
            elif torch.Tag.pointwise in func.tags:
                value = func(*tree_map_only(Tensor, self._element, args), **kwargs)
            elif func.overloadpacket in (aten.sum, aten.count_nonzero) and not self.fewest:
                value = self._element(inputs[0]) * (inputs[0].numel() // max(output.numel(), 1))
            else:
                value = self._element(inputs[0])
            self._assumed[output.untyped_storage()] = int(value)


def _caller(passed_over: str = "") -> tuple[str | None, str]:
    """The library, and the `file:line`, of the code that called the running operator."""
    frame = sys._getframe(1)
    while frame.f_back and library_of(frame.f_code.co_filename) in ("torch", "numpy", PROFILER, PYTHON, passed_over):
        frame = frame.f_back
    return library_of(frame.f_code.co_filename), f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
