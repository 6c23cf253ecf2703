"""Reads what an object refers to without running any of its code: no property, `__getattr__` or `__iter__`."""

import functools
import gc
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_prof._origins import FOUNDATIONS, LIGHTNING, PROFILER, library_of

_BASES = (Tensor, np.ndarray, dict, list, tuple, deque, set, frozenset)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_TORCH_STATE = frozenset(vars(nn.Module())) | {"_hparams_initial", "log", "log_dict"}
_BUFFER_NAME = re.compile("buffer|replay|memory|cache", re.IGNORECASE)
_CACHED_FUNCTION = functools._lru_cache_wrapper
_CLASS_NAMESPACE, _MODULE_NAMESPACE = vars(type)["__dict__"], vars(ModuleType)["__dict__"]


@dataclass(frozen=True, slots=True)
class ClassFacts:
    """What is known of a class. It does not refer to the class, whose methods may keep tensors alive."""

    names: tuple[str, ...]  # its own, and then its bases'
    files: frozenset[str]  # where its methods are written, apart from those of torch, Lightning and the like
    base: type | None  # the built-in container, tensor or array that it is
    instance_bytes: int
    is_module: bool
    is_metric: bool
    is_cached_function: bool
    is_named_as_buffer: bool
    is_opaque: bool


def members_of(kind: type) -> Mapping[str, Any]:
    """A metaclass has no say in it."""
    return _CLASS_NAMESPACE.__get__(kind)  # type: ignore[no-any-return]


def _is_opaque(kind: type) -> bool:
    """Whether its instances lead to the whole program or to the profiler, or stand for another object."""
    for one in kind.__mro__[:-1]:
        members = members_of(one)
        package, *inner = str(members.get("__module__")).split(".")
        if package == PROFILER and inner[:1] not in (["dagger"], ["workloads"]):
            return True
        if package == "logging" or (package in LIGHTNING and one.__name__ == "Trainer"):
            return True
        if "__class__" in members:
            return True
    return issubclass(kind, ModuleType) or torch.optim.Optimizer in kind.__mro__


class ObjectReader:
    """It remembers the classes that it has met, so it must not outlive one walk."""

    def __init__(self, home: tuple[str, ...]) -> None:
        self._home = home
        self._facts: dict[int, ClassFacts] = {}
        self._fields: dict[int, dict[str, Any]] = {}

    def is_users(self, file: str) -> bool:
        return library_of(file) in (None, f"{PROFILER}.workloads") or file.startswith(self._home)

    def is_users_class(self, kind: type) -> bool:
        name = members_of(kind).get("__module__")
        if type(name) is not str or name == "__main__":
            return type(name) is str
        file = namespace_of(sys.modules.get(name)).get("__file__")
        return type(file) is str and self.is_users(file)

    def facts(self, kind: type) -> ClassFacts:
        if id(kind) not in self._facts:
            members = [member for one in kind.__mro__[:-1] for member in list(members_of(one).values())]
            files = {member.__code__.co_filename for member in members if type(member) is FunctionType}
            names = tuple(one.__name__ for one in kind.__mro__)
            is_module = issubclass(kind, nn.Module)
            self._facts[id(kind)] = ClassFacts(
                names,
                frozenset(file for file in files if library_of(file) not in FOUNDATIONS),
                next((base for base in _BASES if issubclass(kind, base)), None),
                kind.__basicsize__,
                is_module,
                is_metric="Metric" in names or "MetricCollection" in names,
                is_cached_function=kind is _CACHED_FUNCTION,
                is_named_as_buffer=not is_module and _BUFFER_NAME.search(names[0]) is not None,
                is_opaque=_is_opaque(kind),
            )
        return self._facts[id(kind)]

    def attributes(self, value: Any) -> dict[str, object]:
        """A module's layers and buffers, a class's variables, and what a function closes over are all among these."""
        kind = type(value)
        if kind is FunctionType:
            return _closure(value) if self.is_users(value.__code__.co_filename) else {}
        if kind is MethodType:
            return {"__self__": value.__self__}
        if issubclass(kind, type):
            return self._class_variables(value)
        facts = self.facts(kind)
        if facts.is_opaque:
            return {}
        found: dict[Any, Any] = {}
        for name, field in self._fields_of(kind).items():
            with suppress(AttributeError):  # a slot that was never set
                content = field.__get__(value)
                found.update(dict.items(content) if name == "__dict__" else {name: content})
        if facts.is_module:
            tables = [found[name] for name in ("_buffers", "_modules") if issubclass(type(found.get(name)), dict)]
            hooks = {name: one for name in _HOOKS if type(one := found.get(name)) is OrderedDict and one}
            found = {name: one for name, one in found.items() if name not in _TORCH_STATE} | hooks
            found.update(entry for table in tables for entry in list(dict.items(table)))
        return {**found, "__class__": kind} if facts.files else found

    def _fields_of(self, kind: type) -> dict[str, Any]:
        """The descriptors through which Python itself reads an instance's `__dict__` and slots."""
        if id(kind) not in self._fields:
            self._fields[id(kind)] = {
                name: member
                for members in map(members_of, kind.__mro__)
                for name, member in list(members.items())
                if (name == "__dict__" and type(member) in (GetSetDescriptorType, MemberDescriptorType))
                or ("__slots__" in members and type(member) is MemberDescriptorType)
            }
        return self._fields[id(kind)]

    def _class_variables(self, kind: type) -> dict[str, object]:
        return {
            name: member.__func__ if type(member) in (staticmethod, classmethod) else member
            for one in filter(self.is_users_class, kind.__mro__[::-1])
            for name, member in list(members_of(one).items())
            if type(member) is not FunctionType and (type(member) is _CACHED_FUNCTION or name[:2] != "__")
        }


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals. `vars` would load one that is imported lazily."""
    return _MODULE_NAMESPACE.__get__(module) if issubclass(type(module), ModuleType) else {}


def _closure(function: FunctionType) -> dict[str, object]:
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    found = dict(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet set
            found[name] = cell.cell_contents
    return found


def cached_results(function: Any, most_entries: int) -> tuple[list[object], int, int | None]:
    """The keys and results of an `lru_cache`'s first entries, how many entries it has, and how many it may have."""
    info, referents = _CACHED_FUNCTION.cache_info(function), gc.get_referents(function)
    if info.maxsize is None:  # then a dict holds them
        table = next((one for one in referents if type(one) is dict and one is not vars(function)), {})
        return list(table.values())[:most_entries], info.currsize, None
    # Each entry gives its key, its result and, in some versions of Python, a class.
    held = [one for one in referents[: 3 * most_entries] if not callable(one) and one is not vars(function)]
    return held[: 2 * min(info.currsize, most_entries)], info.currsize, info.maxsize
