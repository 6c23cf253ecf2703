"""Reads the program's objects without running any of the user's code, which may load data or draw random numbers."""

import dis
import inspect
import sys
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from lightning_prof._origins import library_of

_WAYS_TO_LOCALS = frozenset(("locals", "f_locals", "getargvalues"))
_OWN_REFERENCES = 3  # to a frame's dict of locals: the frame's, our variable, and the argument of `getrefcount`
_ABSENT = object()
_PLAIN = (list, tuple, dict)
_LENGTHS_THAT_ONLY_COUNT = ("Tensor", "TensorDataset", "Subset", "ConcatDataset", "tqdm")  # by their classes


def _member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        members = vars(base)
        if name in members:
            return members[name]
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


def function_of(value: Any) -> FunctionType | None:
    """The Python function that a call of `value` runs, behind any partial, bound method or `__call__`."""
    if issubclass(type(value), partial):
        return function_of(value.func)
    if type(value) is MethodType:
        return function_of(value.__func__)
    function = value if type(value) is FunctionType else _member(type(value), "__call__")
    return function if type(function) is FunctionType else None


def is_declared(owner: object, name: str) -> bool:
    """Whether the object or its class has the name, so that no `__getattr__` would be asked for it."""
    return _member(type(owner), name) is not None or own_attribute(owner, name, _ABSENT) is not _ABSENT


def own_attribute(owner: object, name: str, default: Any = None) -> Any:
    """`attributes_of(owner).get(name, default)`, which spares the instance where its class has no such member."""
    if _member(type(owner), name) is not None:
        return attributes_of(owner).get(name, default)
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return default


def attributes_of(owner: object) -> dict[str, Any]:
    """The instance's own `__dict__`; empty if it has none, or if a proxy has put a property in its place.

    This can slow the instance down for good. `_attributes.py` says why, and has the way for one that lives long.
    """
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


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a running function's locals; empty where reading them would disturb it."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a module's or a class's body
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Older Pythons copy the locals into a dict that stays on the frame, where it would keep each tensor alive. So it
    # is emptied again. A debugger or a call of `locals()` uses that same dict, and then it must not be touched at all.
    if frame.f_trace is not None or _takes_its_locals(code):
        return {}
    snapshot = frame.f_locals
    if sys.getrefcount(snapshot) > _OWN_REFERENCES:  # a helper has fetched it for the function, which still has it
        return dict(snapshot)
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return {name: snapshot.pop(name) for name in list(snapshot) if name in names}


def _takes_its_locals(code: CodeType) -> bool:
    """Whether the function asks for its own dict of locals, as with `locals()` or a bare `vars()`."""
    if not _WAYS_TO_LOCALS.isdisjoint(code.co_names):
        return True
    if "vars" not in code.co_names:
        return False
    pairs = pairwise(dis.get_instructions(code))
    return any(first.argval == "vars" and "CALL" in second.opname for first, second in pairs)
