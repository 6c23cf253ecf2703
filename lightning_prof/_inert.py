"""Reads the program's objects without running any of the user's code, which may load data or draw random numbers."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from types import FunctionType
from typing import Any

from lightning_prof._origins import library_of

_PLAIN = (list, tuple, dict)
_LENGTHS_THAT_ONLY_COUNT = ("Tensor", "TensorDataset", "Subset", "ConcatDataset", "tqdm")  # by their classes


def _member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


def _is_users_code(member: object) -> bool:
    if type(member) is property:
        member = member.fget
    elif type(member) is cached_property:
        member = member.func
    if type(member) is not FunctionType:
        return False
    return library_of(member.__code__.co_filename) is None


def attribute_of(owner: object, name: str) -> Any:
    """`getattr(owner, name, None)`, but None where the user's property or `__getattr__` would have to answer."""
    kind = type(owner)
    if kind in _PLAIN:
        return None
    if _is_users_code(_member(kind, name)):
        return attributes_of(owner).get(name)
    if _is_users_code(_member(kind, "__getattr__")) or _is_users_code(_member(kind, "__getattribute__")):
        try:
            return object.__getattribute__(owner, name)
        except AttributeError:
            return None
    return getattr(owner, name, None)


def is_declared(owner: object, name: str) -> bool:
    """Whether the object or its class has the name, so that no `__getattr__` would be asked for it."""
    return name in attributes_of(owner) or _member(type(owner), name) is not None


def attributes_of(owner: object) -> dict[str, Any]:
    """The instance's own `__dict__`; empty if it has none, or if a proxy has put a property in its place."""
    member = _member(type(owner), "__dict__")
    if member is None or type(member) is property:
        return {}
    found = member.__get__(owner)
    return found if issubclass(type(found), dict) else {}


def items_of(container: Any, most: int) -> list[Any] | None:
    """The first items of a list or a tuple, or values of a dict, with no call of a subclass's own; else None."""
    kind = type(container)
    if issubclass(kind, dict):
        return list(islice(dict.values(container), most))
    if issubclass(kind, list):
        return list(islice(list.__iter__(container), most))
    if issubclass(kind, tuple):
        return list(islice(tuple.__iter__(container), most))
    return None


def length_of(items: Any) -> int | None:
    """None where the user's `__len__` would have to answer, or one of a loader or a sampler that may ask theirs."""
    member = _member(type(items), "__len__")
    if member is None or _is_users_code(member):
        return None
    if type(member) is FunctionType and member.__qualname__.partition(".")[0] not in _LENGTHS_THAT_ONLY_COUNT:
        return None
    try:
        return len(items)
    except (TypeError, OverflowError):
        return None


def weights_of(module: Any, recurse: bool = True) -> list[Any]:
    """`module.parameters()`, which a user's class may have overridden."""
    return _tensors_in(module.modules() if recurse else [module], "_parameters")


def buffers_of(module: Any) -> list[Any]:
    """`module.buffers()`, in the same way."""
    return _tensors_in(module.modules(), "_buffers")


def _tensors_in(layers: Iterable[Any], table: str) -> list[Any]:
    tensors = {}
    for layer in layers:
        for tensor in list(getattr(layer, table).values()):
            if tensor is not None:
                tensors[id(tensor)] = tensor
    return list(tensors.values())
