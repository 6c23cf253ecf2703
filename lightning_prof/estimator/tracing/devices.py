"""Lets code that names a CUDA device run on the CPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_prof.hooks import commands as hooks
from lightning_prof.hooks.installer import bound, calling, installed, wrapping

_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)


def _is_device(value: Any) -> bool:
    return type(value) is int or isinstance(value, str | torch.device)


def _place(device: Any, tensor: Tensor | None = None) -> Any:
    """A weight that was left on the meta device has no values to move."""
    is_gpu = type(device) is int or str(device).startswith("cuda")
    return "meta" if tensor is not None and tensor.is_meta else "cpu" if is_gpu else device


class _OnCpu(TorchFunctionMode):
    def __init__(self, readable: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._readable = readable

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda or func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.type and args[1:] and getattr(args[1], "is_cuda", False):  # such as torch.cuda.FloatTensor
            return args[0].to(args[1].dtype)
        if func in _READERS:
            args = (self._readable(args[0]), *args[1:])
        elif func in (torch._C._nn._parse_to, torch.device) and args and type(args[0]) is int:
            args = ("cpu", *args[1:])
        elif func is Tensor.to and len(args) > 1 and _is_device(args[1]):
            args = (args[0], _place(args[1], args[0]), *args[2:])
        elif _is_device(kwargs.get("device")):
            kwargs = {**kwargs, "device": _place(kwargs["device"], args[0] if func is Tensor.to else None)}
        return func(*args, **kwargs)


@contextmanager
def cuda_on_cpu(readable: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Iterator[None]:
    """In this thread. `readable` gives a tensor its values before it leaves torch, as an array or a list."""
    thread = threading.get_ident()

    def on_cpu(begin: Callable[..., None]) -> Callable[..., None]:
        def wrapped(autocast: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if device_type == "cuda" and threading.get_ident() == thread:
                device_type, dtype = "cpu", dtype or torch.float16
            begin(autocast, device_type, dtype, *args, **kwargs)

        return wrapped

    def skipped(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return 0 if threading.get_ident() == thread else call(*args, **kwargs)

    with (
        installed(bound(hooks.AUTOCAST, wrapping(on_cpu)) + bound(hooks.GPU_CALLS, calling(skipped))),
        _OnCpu(readable),
    ):
        yield
