"""Reads an instance's attributes without asking for its `__dict__`, and so without slowing it down.

Since 3.11, Python keeps an instance's values with no dict until somebody asks for one. From then on it takes a slower
way to each attribute and method of that instance, for good: a simulator made of small objects then takes twice as long.
The garbage collector shows the values either way, and their names are among those that the class's code uses.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from types import FunctionType
from typing import Any

_CLASS_NAMESPACE, _CLASS_FLAGS = vars(type)["__dict__"], vars(type)["__flags__"]
_HAS_MANAGED_DICT, _IS_IMMUTABLE_TYPE, _HAS_GC = 1 << 4, 1 << 8, 1 << 14  # CPython's Py_TPFLAGS
_MOST_SEARCHES = 4


def members_of(kind: type) -> Mapping[str, Any]:
    """A class's own `__dict__`, read so that its metaclass cannot answer instead."""
    return _CLASS_NAMESPACE.__get__(kind)  # type: ignore[no-any-return]


def is_a_native_container(kind: type) -> bool:
    flags = _CLASS_FLAGS.__get__(kind)
    return bool(flags & _IS_IMMUTABLE_TYPE and flags & _HAS_GC)


class AttributeReader:
    """It remembers classes by their ids, so it must not outlive one walk over the program's objects."""

    def __init__(self) -> None:
        self._may_lack_a_dict: dict[int, bool] = {}
        # The names that each search has found, or None, by the class and the number of attributes.
        self._searches: dict[tuple[int, int], list[list[str] | None]] = defaultdict(list)

    def read(self, owner: object) -> dict[str, Any] | None:
        """None where only its `__dict__` can say. That is so if an attribute's name is used only outside the class."""
        kind = type(owner)
        if id(kind) not in self._may_lack_a_dict:
            self._may_lack_a_dict[id(kind)] = _may_lack_a_dict(kind)
        if not self._may_lack_a_dict[id(kind)]:
            return None
        held = [value for value in gc.get_referents(owner) if value is not kind]
        if len(held) == 1 and type(held[0]) is dict:  # it has its dict already
            return None
        searches = self._searches[id(kind), len(held)]
        for names in searches:
            found = None if names is None else _attributes(owner, names, held)
            if found is not None:
                return found
        if len(searches) >= _MOST_SEARCHES:
            return None
        for candidates_of in (_names_used_in_init, _names_used_by):  # the first mostly does, and is far quicker
            names = _names_of(owner, candidates_of(kind), held)
            found = _attributes(owner, names, held)
            if found is not None:
                searches.append(names)
                return found
        searches.append(None)
        return None


def _may_lack_a_dict(kind: type) -> bool:
    """An instance of a class that is partly written in C always has one."""
    is_native = any(_CLASS_FLAGS.__get__(base) & _IS_IMMUTABLE_TYPE for base in kind.__mro__[:-1])
    return not is_native and bool(_CLASS_FLAGS.__get__(kind) & _HAS_MANAGED_DICT)


def _names_used_in_init(kind: type) -> set[str]:
    """Those that no member of the class has."""
    namespaces = [members_of(base) for base in kind.__mro__]
    names = {name for members in namespaces for name in _names_in(members.get("__init__"))}
    return names.difference(*namespaces)


def _names_used_by(kind: type) -> set[str]:
    """Those that can be read with no code being run."""
    names, with_code = set(), set()
    for base in kind.__mro__:
        for name, member in list(members_of(base).items()):
            names.add(name)
            if _is_a_descriptor(member):
                with_code.add(name)
            for function in (member.fget, member.fset) if type(member) is property else (member,):
                names.update(_names_in(function))
    return {name for name in names - with_code if type(name) is str and not name.startswith("__")}


def _names_in(function: object) -> list[str]:
    """A frozen dataclass sets its fields by their names as text, and a decorator hides the function that does."""
    if type(function) is not FunctionType:
        return []
    code, wrapped = function.__code__, vars(function).get("__wrapped__")
    texts = [constant for constant in code.co_consts if type(constant) is str and constant.isidentifier()]
    return [*code.co_names, *texts, *_names_in(None if wrapped is function else wrapped)]


def _is_a_descriptor(member: object) -> bool:
    return any("__get__" in members_of(base) for base in type(member).__mro__)


def _names_of(owner: object, candidates: Iterable[str], held: list[object]) -> list[str]:
    """In the order in which they were set. A name may also give a variable of the class, which is not `held`."""
    positions = {id(value): position for position, value in enumerate(held)}
    found = []
    for name in candidates:
        with suppress(AttributeError):
            position = positions.get(id(object.__getattribute__(owner, name)))
            if position is not None:
                found.append((position, name))
    return [name for _, name in sorted(found)]


def _attributes(owner: object, names: list[str], held: list[object]) -> dict[str, Any] | None:
    """None unless those names give all that it holds."""
    try:
        values = list(map(object.__getattribute__, repeat(owner), names))
    except AttributeError:
        return None
    is_all = len(values) >= len(held) and set(map(id, values)).issuperset(map(id, held))
    return dict(zip(names, values, strict=True)) if is_all else None
