"""Runs an operator on shapes alone."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from lightning_prof.tensors.operators import traits

CPU = torch.device("cpu")
_META = torch.device("meta")

_Recipe = Callable[[list[Tensor]], Any]  # makes an operator's result from its input tensors


class Blank(FakeTensor):
    """A CPU tensor with no values. A fake CUDA one would abort a CPU build of torch, and a meta one skips autocast."""

    tolist = Tensor.tolist  # FakeTensor's own reads one element at a time

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)


def _signature(values: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (value.shape, value.stride(), value.storage_offset(), value.dtype)
            if isinstance(value, Tensor)
            else _signature(value)
            if isinstance(value, (list, tuple))
            else (type(value), value)  # 1, 1.0 and True are equal, but promote differently
            for value in values
        ]
    )


def _grouped_product(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A mixture of experts' product runs in any float type, but torch's rule for its shape takes only bf16."""
    return torch._grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


class Shapes:
    """torch's fake tensors, behind a memory of each call's result.

    A deep model makes the same few calls again and again. Answering them from here is quicker than FakeTensorMode's
    own cache, which would also outlive the estimate.
    """

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._mode.cache_enabled = False
        self._recipes: dict[Any, _Recipe] = {}
        self._attributes = dict(vars(FakeTensor(self._mode, torch.empty(0, device=_META), CPU)))

    def blank(self, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self._as_blank(torch.empty_strided(shape, strides, dtype=dtype, device=_META))

    def like(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.blank(tensor.shape, tensor.stride(), tensor.dtype)

    def _as_blank(self, meta: Tensor) -> Tensor:
        """What FakeTensor's constructor does, without the checks that would take a quarter of a trace."""
        blank = Tensor._make_subclass(Blank, meta, False, dispatch_device=True, device_for_backend_keys=CPU)
        blank.__dict__.update(self._attributes)
        return blank

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        kind = traits(operator)
        if kind.only_overwrites_lists:
            return None
        if kind.reshapes_in_place:
            with self._mode:
                return operator(*args, **kwargs)
        key = (kind.name, _signature(args), _signature(kwargs.items()) if kwargs else (), torch.get_default_dtype())
        if recipe := self._recipes.get(key):
            return recipe(inputs)

        blanks = {id(tensor): self.like(tensor) for tensor in inputs}
        args, kwargs = tree_map_only(Tensor, lambda tensor: blanks[id(tensor)], (args, kwargs))
        before = _signature(blanks.values())
        with self._mode:
            result = _grouped_product(*args, **kwargs) if kind.name == "_grouped_mm" else operator(*args, **kwargs)
        recipe = self._recipe(result, [blanks[id(tensor)] for tensor in inputs], bool(kind.writes_to))
        if before == _signature(blanks.values()):  # an `out=` argument may have been resized
            self._recipes[key] = recipe
        return recipe(inputs)

    def _recipe(self, result: Any, inputs: list[Tensor], in_place: bool) -> _Recipe:
        if isinstance(result, list | tuple):
            kind, parts = type(result), [self._recipe(part, inputs, in_place) for part in result]
            return lambda given: kind([part(given) for part in parts])
        if not isinstance(result, Tensor):
            return lambda _: result
        if result.layout != torch.strided:
            raise NotImplementedError("a sparse result has no size without its values")
        shape, strides, dtype = result.shape, result.stride(), result.dtype
        for index, tensor in enumerate(inputs):
            if in_place and tensor is result:
                return itemgetter(index)
        for index, tensor in enumerate(inputs):
            if tensor.untyped_storage() is result.untyped_storage():
                return partial(self._view, index, dtype, (result.storage_offset(), shape, strides))
        return lambda _: self._as_blank(torch.empty_strided(shape, strides, dtype=dtype, device=_META))

    def _view(self, index: int, dtype: torch.dtype, layout: tuple[Any, ...], inputs: list[Tensor]) -> Tensor:
        return self._as_blank(torch.empty(0, dtype=dtype, device=_META).set_(inputs[index].untyped_storage(), *layout))
