"""Deep copies of batches and modules that choose what becomes of each tensor."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from operator import is_
from types import CellType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_prof._patches import unwrapped

_IMMUTABLE = (NoneType, bool, int, float, str)
_TORCH_STATE = frozenset(vars(nn.Module()))


class _CopyTensorsWith(TorchFunctionMode):
    """Makes `deepcopy` pass each tensor to a function, in whatever object the tensor sits."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.function(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


class _Unregistered:
    def __init_subclass__(cls) -> None:
        """As a first base, this hides a subclass from the other bases, which may keep a registry of theirs."""


class Copier:
    """Makes deep copies that belong together: an object that is met twice has one copy.

    Args:
        copy_tensor: What becomes of a tensor. Parameters belong in `substitutes`.
        substitutes: Objects that must not be copied, each with what the copies have in its place.
        share_uncopyable: Share what cannot be copied, such as a lock or an open file. Otherwise it raises.
        find_substitutes: Given a value that is about to be deep-copied, and the memo, names more substitutes in it.
    """

    def __init__(
        self,
        copy_tensor: Callable[[Tensor], Tensor],
        substitutes: Iterable[tuple[object, object]] = (),
        *,
        share_uncopyable: bool = False,
        find_substitutes: Callable[[Any, dict[int, Any]], Iterable[tuple[object, object]]] = lambda *_: (),
    ) -> None:
        self._copy_tensor, self._share_uncopyable = copy_tensor, share_uncopyable
        self._find_substitutes = find_substitutes
        self._memo: dict[int, Any] = {id(original): substitute for original, substitute in substitutes}
        # An original must stay alive while its id is in the memo. `deepcopy` adds its own to this list.
        self._originals = self._memo[id(self._memo)] = list[object]()

    def copy(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        value = _uncompiled(unwrapped(value))
        if id(value) in self._memo:
            return self._memo[id(value)]
        if isinstance(value, FunctionType):
            return self._rebound(value)
        if isinstance(value, MethodType) and id(value.__self__) in self._memo:  # LightningCLI's holds an optimizer
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        before = len(self._memo)
        try:
            return self._deep_copy(value)
        except Exception:
            for key in list(self._memo)[before:]:  # these copies are half made
                del self._memo[key]
            if not self._share_uncopyable:
                raise
            return [self.copy(item) for item in value] if type(value) is list else value

    def copy_module(self, module: nn.Module, *, skip: Collection[nn.Module] = (), lazily: bool = False) -> Any:
        """Copy each layer attribute by attribute, uncompiled, so that its hooks and lambdas reach the copy.

        Args:
            module: The original, which is not changed.
            skip: Layers that are not taken apart. Each is replaced by its substitute, or else deep-copied whole.
            lazily: Copy an attribute that may be large or uncopyable only when it is first read.
        """
        unfilled = []
        for _, layer in module.named_modules(memo=set(skip)):
            # A lazy copy runs beside training, so an inner LightningModule must be allowed to drop its Trainer.
            state = layer.__getstate__() if lazily and layer is not module else nn.Module.__getstate__(layer)
            if "_orig_mod" in layer._modules:  # torch.compile's wrapper, whose forward holds the original
                state["forward"] = layer._modules["_orig_mod"]
            waiting = {name: value for name, value in state.items() if lazily and _can_wait(layer, name, value)}
            self._memo[id(layer)] = object.__new__(self._lazy_class(type(layer), waiting) if waiting else type(layer))
            unfilled.append((layer, {name: value for name, value in state.items() if name not in waiting}))
        # Every layer has its copy before any is filled, because an attribute may refer to any of them.
        for layer, state in unfilled:
            vars(self.copy(layer)).update(self.copy(state))
        return self.copy(module)

    def copy_lazily(self, value: Any) -> Any:
        """Copy any object, and each of its attributes only when that is first read."""
        if id(value) not in self._memo and hasattr(value, "__dict__"):
            waiting = {name: item for name, item in vars(value).items() if not hasattr(type(value), name)}
            duplicate = self._memo[id(value)] = object.__new__(self._lazy_class(type(value), waiting))
            vars(duplicate).update({name: self.copy(item) for name, item in vars(value).items() if name not in waiting})
        return self.copy(value)

    def clear(self) -> None:
        """Let go of the copies."""
        self._memo.clear()

    def _deep_copy(self, value: Any) -> Any:
        if type(value) not in (dict, OrderedDict):
            for original, substitute in self._find_substitutes(value, self._memo):
                self._originals.append(original)
                self._memo[id(original)] = substitute
            with _CopyTensorsWith(self._copy_tensor):
                return copy.deepcopy(value, self._memo)
        # A layer keeps its hooks in dictionaries, and `deepcopy` would not rebind them.
        self._originals.append(value)
        duplicate = self._memo[id(value)] = type(value)()
        duplicate.update({self.copy(key): self.copy(item) for key, item in value.items()})
        return duplicate

    def _rebound(self, function: FunctionType) -> FunctionType:
        """A function that closes over a copied layer, one of its methods or a tensor must reach the copy."""
        cells = list(function.__closure__ or ())
        for index, cell in enumerate(cells):
            with suppress(ValueError):  # an empty cell
                held = cell.cell_contents
                owner = held.__self__ if isinstance(held, MethodType) else held
                if isinstance(owner, nn.Module | Tensor) and id(owner) in self._memo:
                    cells[index] = CellType(self.copy(held))
        if all(map(is_, cells, function.__closure__ or ())):
            return function  # torchmetrics tells its reductions by identity
        rebound = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        rebound.__kwdefaults__ = function.__kwdefaults__
        vars(rebound).update(vars(function))
        return rebound

    def _lazy_class(self, kind: Any, waiting: dict[str, Any]) -> Any:
        def copy_on_first_use(duplicate: Any, name: str) -> Any:
            if name in waiting:
                return vars(duplicate).setdefault(name, self.copy(waiting[name]))
            return getattr(kind, "__getattr__", object.__getattribute__)(duplicate, name)

        # transformers looks a class up by its full name.
        members = {"__getattr__": copy_on_first_use, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
        return type(kind)(kind.__name__, (_Unregistered, kind), members)


def _uncompiled(value: Any) -> Any:
    """A decorator around a compiled function inherits its attributes, but wraps something else."""
    original = vars(value).get("_torchdynamo_orig_callable") if isinstance(value, FunctionType) else None
    return original if original is not None and original is vars(value).get("__wrapped__") else value


def _can_wait(layer: nn.Module, name: str, value: Any) -> bool:
    """Environments, datasets and replay buffers are slow or impossible to copy, and few steps touch them."""
    if name in _TORCH_STATE or hasattr(type(layer), name):  # these are never read through `__getattr__`
        return False
    if type(value) is Tensor and value.layout == torch.strided:  # a copy in mid-step would count as the step's memory
        return False
    items = value if type(value) is tuple else (value,)
    return any(type(item) not in _IMMUTABLE for item in items)


def detached_copy(tensor: Tensor) -> Tensor:
    """Unlike `deepcopy`, this takes a tensor that holds a graph."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def copy_batch(batch: Any, copy_tensor: Callable[[Tensor], Tensor] = detached_copy) -> Any:
    return Copier(copy_tensor).copy(batch)
