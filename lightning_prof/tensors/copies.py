"""Deep copies that choose what becomes of each tensor."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class CopyTensorsWith(TorchFunctionMode):
    """Makes `deepcopy` pass each tensor to a function, in whatever object the tensor sits."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.function(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def detached_copy(tensor: Tensor) -> Tensor:
    """Unlike `deepcopy`, this takes a tensor that holds a graph."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def copy_batch(batch: Any, copy_tensor: Callable[[Tensor], Tensor] = detached_copy) -> Any:
    with CopyTensorsWith(copy_tensor):
        return copy.deepcopy(batch)
