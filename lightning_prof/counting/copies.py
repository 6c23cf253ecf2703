"""Deep copies that choose what becomes of each tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class CopyTensorsWith(TorchFunctionMode):
    """Makes `deepcopy` pass each tensor to a function, in whatever object the tensor sits."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.function(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def resized(tensor: Tensor, size: int, new_size: int, dimension: int = 0) -> Tensor:
    """A tensor of `size` samples, cut or repeated to `new_size`. Any other tensor comes back as it is.

    The samples are along `dimension` or, as labels beside a time-first input have them, along the first.
    """
    along = next((one for one in (dimension, 0) if tensor.shape[one : one + 1] == (size,)), None)
    if new_size == size or along is None:
        return tensor
    return tensor.index_select(along, torch.arange(new_size, device=tensor.device) % size)
