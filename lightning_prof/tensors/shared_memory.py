"""Lets a dry run read large state without copying it, and drops what it writes there."""

import gc
from sys import getsizeof
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_prof._errors import UnsafePassError
from lightning_prof._units import size
from lightning_prof.tensors.copies import detached_copy
from lightning_prof.tensors.operators import traits

COPIED_UP_TO_BYTES = 16 * 2**20
_COPIED_IN_ALL_BYTES = 64 * 2**20
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")


class _Unwritable(np.ndarray[Any, Any]):
    """A view that drops assignments. NumPy itself refuses every other write to it."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.flags.writeable:  # a copy of it is the pass's own
            super().__setitem__(index, value)


def _unwritable(array: Any) -> Any:
    return as_strided(array, writeable=False).view(_Unwritable)


class SharedMemory(TorchDispatchMode):
    """Makes tensors and arrays that share their original's memory. While it is active, writes to that are dropped."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self._storages: set[int] = set()
        self._array_addresses: list[range] = []
        self._copied_bytes = 0
        self._object_bytes = 0

    def share(self, tensor: Tensor) -> Tensor:
        self._storages.add(tensor.untyped_storage()._cdata)
        if type(tensor) is nn.Parameter:
            return nn.Parameter(tensor.data, tensor.requires_grad)
        if isinstance(tensor, nn.Parameter):  # a subclass cannot be rebuilt
            return tensor
        return tensor.data

    def share_if_large(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and self._is_too_much(tensor.nbytes):
            return self.share(tensor)
        return detached_copy(tensor)

    def _is_too_much(self, byte_count: int) -> bool:
        """Whether that is too much to copy. If not, it is counted as copied.

        Many small items are as large as one big one, as in a replay buffer that is a list of transitions.
        """
        if byte_count > COPIED_UP_TO_BYTES or self._copied_bytes + byte_count > _COPIED_IN_ALL_BYTES:
            return True
        self._copied_bytes += byte_count
        return False

    def shared_arrays(self, value: object, memo: dict[int, Any]) -> list[tuple[object, object]]:
        """The large arrays inside `value`, each with its view. It refuses a value whose other objects are too many."""
        views: list[tuple[object, object]] = []
        pending = [value]
        seen = set()
        while pending:
            item = pending.pop()
            if id(item) in seen or id(item) in memo or isinstance(item, type | ModuleType | FunctionType | str | bytes):
                continue
            seen.add(id(item))
            if isinstance(item, np.ndarray) and not item.dtype.hasobject:
                if self._is_too_much(item.nbytes):
                    self._array_addresses.append(_addresses(item))
                    views.append((item, _unwritable(item)))
            elif not isinstance(item, Tensor):
                self._object_bytes += getsizeof(item)
                pending += list(item.flat) if isinstance(item, np.ndarray) else gc.get_referents(item)
            if self._object_bytes > _COPIED_IN_ALL_BYTES:
                held = f"a {type(value).__name__} of over {size(_COPIED_IN_ALL_BYTES)}"
                raise UnsafePassError(f"the step uses {held}, which an extra pass would have to copy")
        return views

    def is_shared(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided:
            return False
        storage = tensor.untyped_storage()
        if storage._cdata in self._storages:
            return True
        return any(storage.data_ptr() in addresses for addresses in self._array_addresses)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _COLLECTIVES:  # a pass that failed on one rank would leave the others waiting here
            raise UnsafePassError("the step communicates with other ranks, which an extra pass cannot do safely")
        kwargs = kwargs or {}
        operator = traits(func)
        if not operator.reshapes_in_place:  # that writes to no memory
            for tensor in operator.written(args, kwargs):
                if self.is_shared(tensor):
                    return tensor if func._schema.returns else None
        return func(*args, **kwargs)


def _addresses(array: Any) -> range:
    """The addresses that an array's elements lie between. A negative stride reaches below the first."""
    lowest = highest = array.ctypes.data
    for stride, length in zip(array.strides, array.shape, strict=True):
        reach = stride * (length - 1)
        if reach < 0:
            lowest += reach
        else:
            highest += reach
    return range(lowest, highest + 1)


class UnwritableArrays(TorchFunctionMode):
    """Has the array of a shared tensor drop writes, since one through `tensor.numpy()` never reaches torch."""

    def __init__(self, memory: SharedMemory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.numpy, Tensor.__array__) and self._memory.is_shared(args[0]):
            return _unwritable(result)
        return result
