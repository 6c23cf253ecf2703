"""Runs a module once more, on a copy, so that measuring it changes nothing in training.

The copy shares the weights' memory, and writes to that memory are dropped. All else that the pass touches is its own:
buffers, metrics, lists and generators.
"""

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_prof._patches import unwrapped
from lightning_prof.tensors.copies import CopyTensorsWith, detached_copy
from lightning_prof.tensors.randomness import random_state_kept

_COPIED_UP_TO_BYTES = 16 * 2**20


class _DropWrites(TorchDispatchMode):
    def __init__(self, storages: set[int]) -> None:
        TorchDispatchMode.__init__(self)
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            for index, argument in enumerate(func._schema.arguments):
                target = args[index] if index < len(args) else kwargs.get(argument.name)
                if (
                    argument.alias_info
                    and argument.alias_info.is_write
                    and any(map(self._is_shared, tree_leaves(target)))
                ):
                    return target if func._schema.returns else None
        return func(*args, **kwargs)

    def _is_shared(self, value: object) -> bool:
        return (
            isinstance(value, Tensor)
            and value.layout == torch.strided
            and value.untyped_storage()._cdata in self._storages
        )


class DryRun:
    """`module` is the copy to run, and `copy` gives the counterpart of anything else that the pass needs."""

    def __init__(self, module: nn.Module, substitutes: Iterable[tuple[object, object]]) -> None:
        self.shared: set[int] = set()
        self._memo: dict[int, Any] = {id(original): substitute for original, substitute in substitutes}
        for parameter in module.parameters():
            self.shared.add(parameter.untyped_storage()._cdata)
            plain = type(parameter) is nn.Parameter
            self._memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad) if plain else parameter
        self.module = self._empty_copy_of(module)
        torch_state = vars(nn.Module()).keys() - {"_compiled_call_impl"}
        for name, value in vars(module).items():
            if name in torch_state or (hasattr(type(module), name) and name != "_compiled_call_impl"):
                vars(self.module)[name] = self.copy(value)

    def copy(self, value: Any) -> Any:
        value = unwrapped(value)
        value = getattr(value, "_torchdynamo_orig_callable", value) if inspect.isfunction(value) else value
        with CopyTensorsWith(self._copy_or_share):
            return copy.deepcopy(value, self._memo)

    def _copy_or_share(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.nbytes <= _COPIED_UP_TO_BYTES:
            return detached_copy(tensor)
        self.shared.add(tensor.untyped_storage()._cdata)
        return tensor.data

    def _empty_copy_of(self, module: nn.Module) -> Any:
        original: Any = type(module)

        def copy_on_first_use(duplicate: Any, name: str) -> Any:
            # Environments, datasets and replay buffers are slow or impossible to copy, and few steps touch them.
            if name in vars(module):
                return vars(duplicate).setdefault(name, self.copy(vars(module)[name]))
            return original.__getattr__(duplicate, name)

        kind = type(original)(original.__name__, (original,), {"__getattr__": copy_on_first_use})
        return self._memo.setdefault(id(module), object.__new__(kind))

    def release(self) -> None:
        """The copy is in a reference cycle, which would keep its gradients until the next garbage collection."""
        self.module.zero_grad()
        self._memo.clear()
        vars(self.module).clear()


@contextmanager
def dry_run(module: nn.Module, substitutes: Iterable[tuple[object, object]] = ()) -> Iterator[DryRun]:
    """Each of `substitutes` is an object that must not be copied, and what the copy has in its place."""
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(parameter.device for parameter in module.parameters()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # A dispatch mode that met compiled code would turn `torch.compile` off for good.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_state_put_back(module))
        run = DryRun(module, substitutes)
        stack.enter_context(_DropWrites(run.shared))
        stack.callback(run.release)
        yield run


@contextmanager
def _state_put_back(module: nn.Module) -> Iterator[None]:
    """For steps that reach the real layers through a closure. Stale CUDA-graph gradients are never read this way."""
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    small = (
        buffer for buffer in module.buffers() if buffer.layout == torch.strided and buffer.nbytes <= _COPIED_UP_TO_BYTES
    )
    buffers = [(buffer, buffer.detach().clone()) for buffer in small]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for buffer, before in buffers:
            if not torch.equal(buffer, before):  # an expanded buffer cannot be written, and has not changed
                buffer.data.copy_(before)
