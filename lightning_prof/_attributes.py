"""Reads an instance's attributes without asking for its `__dict__`, and so without slowing it down.

Since 3.11, Python keeps an instance's values with no dict until somebody asks for one. From then on it takes a slower
way to each attribute and method of that instance, for good: a simulator made of small objects then takes twice as long.
The garbage collector shows the values either way, and their names are among those that the class's code uses.
"""

import gc
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

_CLASS_NAMESPACE, _CLASS_FLAGS = vars(type)["__dict__"], vars(type)["__flags__"]
_HAS_MANAGED_DICT, _IS_IMMUTABLE_TYPE = 1 << 4, 1 << 8  # CPython's Py_TPFLAGS


class AttributeReader:
    """It remembers classes by their ids, so it must not outlive one walk over the program's objects."""

    def __init__(self) -> None:
        self._candidates: dict[int, set[str]] = {}
        self._met: dict[int, list[str]] = {}  # the names that a class's instances have had
        self._searched: set[tuple[int, int]] = set()  # a class, and a number of attributes

    def read(self, owner: object) -> dict[str, Any] | None:
        """None where only its `__dict__` can say. That is so if an attribute's name is used only outside the class."""
        kind = type(owner)
        if id(kind) not in self._candidates:
            self._candidates[id(kind)], self._met[id(kind)] = _names_used_by(kind), []
        if not self._candidates[id(kind)]:
            return None
        held = [value for value in gc.get_referents(owner) if value is not kind]
        if len(held) == 1 and type(held[0]) is dict:  # it has its dict already
            return None
        found = _stored(owner, self._met[id(kind)], held)
        if not _is_whole(found, held) and (id(kind), len(held)) not in self._searched:
            self._searched.add((id(kind), len(held)))
            found = _stored(owner, self._candidates[id(kind)], held)
            self._met[id(kind)] = list(dict.fromkeys([*self._met[id(kind)], *found]))
        return found if _is_whole(found, held) else None


def _names_used_by(kind: type) -> set[str]:
    """Those that can be read with no code being run. There are none for a class that is partly written in C."""
    bases = kind.__mro__[:-1]
    is_native = any(_CLASS_FLAGS.__get__(base) & _IS_IMMUTABLE_TYPE for base in bases)
    if is_native or not _CLASS_FLAGS.__get__(kind) & _HAS_MANAGED_DICT:
        return set()
    names, with_code = set(), set()
    for base in kind.__mro__:
        for name, member in list(_CLASS_NAMESPACE.__get__(base).items()):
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
    return any("__get__" in _CLASS_NAMESPACE.__get__(base) for base in type(member).__mro__)


def _stored(owner: object, names: Iterable[str], held: list[object]) -> dict[str, Any]:
    """In the order in which they were set. A name may also give a variable of the class, which is not `held`."""
    positions = {id(value): position for position, value in enumerate(held)}
    found = []
    for name in names:
        with suppress(AttributeError):
            value = object.__getattribute__(owner, name)
            if id(value) in positions:
                found.append((positions[id(value)], name, value))
    return {name: value for _, name, value in sorted(found)}


def _is_whole(found: dict[str, Any], held: list[object]) -> bool:
    return len(found) >= len(held) and set(map(id, found.values())).issuperset(map(id, held))
