"""Reads the user's variables, and what each object refers to.

It runs none of their code: no property, `__getattr__` or `__iter__`.
"""

import functools
import gc
import os
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_prof._attributes import AttributeReader, is_a_native_container, members_of
from lightning_prof._inert import locals_of
from lightning_prof._origins import FOUNDATIONS, LIGHTNING, PROFILER, library_of

_BASES = (Tensor, np.ndarray, dict, list, tuple, deque, set, frozenset)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_TORCH_STATE = frozenset(vars(nn.Module())) | {"_hparams_initial", "log", "log_dict"}
_BUFFER_NAME = re.compile("buffer|replay|memory|cache", re.IGNORECASE)
_CACHED_FUNCTION = functools._lru_cache_wrapper
_MODULE_NAMESPACE = vars(ModuleType)["__dict__"]
# To look inside each of a program's thousands of modules takes 10 ms, which a sweep would pay for every fit.
_modules_of_libraries: set[str] = set()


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
    has_native_state: bool  # whether it, or a base, is written in C and can refer to objects


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals; empty for any other object. `vars` would load a module that is imported lazily."""
    if not issubclass(type(module), ModuleType):
        return {}
    return _MODULE_NAMESPACE.__get__(module)  # type: ignore[no-any-return]


def _facts_of(kind: type) -> ClassFacts:
    names = tuple(ancestor.__name__ for ancestor in kind.__mro__)
    is_module = issubclass(kind, nn.Module)
    return ClassFacts(
        names=names,
        files=_files_of_methods(kind),
        base=_built_in_base(kind),
        instance_bytes=kind.__basicsize__,
        is_module=is_module,
        is_metric="Metric" in names or "MetricCollection" in names,
        is_cached_function=kind is _CACHED_FUNCTION,
        is_named_as_buffer=not is_module and _BUFFER_NAME.search(names[0]) is not None,
        is_opaque=_is_opaque(kind),
        has_native_state=any(map(is_a_native_container, kind.__mro__)),
    )


def _files_of_methods(kind: type) -> frozenset[str]:
    files = set()
    for ancestor in kind.__mro__[:-1]:
        for member in list(members_of(ancestor).values()):
            if type(member) is FunctionType:
                files.add(member.__code__.co_filename)
    return frozenset(file for file in files if library_of(file) not in FOUNDATIONS)


def _built_in_base(kind: type) -> type | None:
    for base in _BASES:
        if issubclass(kind, base):
            return base
    return None


def _is_opaque(kind: type) -> bool:
    """Whether its instances lead to the whole program or to the profiler, or stand for another object.

    One function that numba has compiled leads to all of that compiler's tables.
    """
    for ancestor in kind.__mro__[:-1]:
        members = members_of(ancestor)
        package, *inner = str(members.get("__module__")).split(".")
        if package == PROFILER and inner[:1] not in (["dagger"], ["workloads"]):
            return True
        if package in ("logging", "numba") or (package in LIGHTNING and ancestor.__name__ == "Trainer"):
            return True
        if "__class__" in members:  # a proxy
            return True
    return issubclass(kind, ModuleType) or torch.optim.Optimizer in kind.__mro__


class ObjectReader:
    """Reads objects' attributes. It remembers the classes that it has met, so it must not outlive one walk."""

    def __init__(self, user_paths: tuple[str, ...]) -> None:
        self._user_paths = user_paths
        self._facts: dict[int, ClassFacts] = {}
        self._fields: dict[int, dict[str, Any]] = {}
        self._without_dict = AttributeReader()

    def is_users(self, file: str) -> bool:
        return library_of(file) in (None, f"{PROFILER}.workloads") or file.startswith(self._user_paths)

    def is_users_class(self, kind: type) -> bool:
        module = members_of(kind).get("__module__")
        if type(module) is not str:
            return False
        if module == "__main__":
            return True
        file = namespace_of(sys.modules.get(module)).get("__file__")
        return type(file) is str and self.is_users(file)

    def facts(self, kind: type) -> ClassFacts:
        if id(kind) not in self._facts:
            self._facts[id(kind)] = _facts_of(kind)
        return self._facts[id(kind)]

    def references(self, value: Any) -> tuple[dict[str, object], list[object]]:
        """What `value` refers to: by name, and then whatever else the garbage collector would follow.

        The second leads through iterators, generators, caches and containers that are written in C.
        """
        kind = type(value)
        if kind is FunctionType:
            return ({} if library_of(value.__code__.co_filename) in FOUNDATIONS else _closure(value)), []
        if issubclass(kind, type):
            return self._class_variables(value), []
        facts = self.facts(kind)
        if facts.is_opaque:
            return {}, []
        named = self._attributes(value, facts)
        if not facts.has_native_state:
            return named, []
        unnamed = gc.get_referents(value)
        return named, [referent for referent in unnamed if not _leads_everywhere(referent)]

    def _attributes(self, value: Any, facts: ClassFacts) -> dict[str, object]:
        """They include a module's layers and buffers, and the class itself if it may have variables of its own."""
        kind = type(value)
        found: dict[Any, Any] | None = None if facts.is_module else self._without_dict.read(value)
        if found is None:
            found = _read_fields(value, self._fields_of(kind))
        if facts.is_module:
            found = _module_attributes(found)
        if facts.files:
            found["__class__"] = kind
        return found

    def _fields_of(self, kind: type) -> dict[str, Any]:
        if id(kind) not in self._fields:
            self._fields[id(kind)] = _field_descriptors(kind)
        return self._fields[id(kind)]

    def _class_variables(self, kind: type) -> dict[str, object]:
        variables = {}
        for ancestor in reversed(kind.__mro__):
            if not self.is_users_class(ancestor):
                continue
            for name, member in list(members_of(ancestor).items()):
                if type(member) is FunctionType:
                    continue
                if type(member) is not _CACHED_FUNCTION and name[:2] == "__":  # a cached `__getitem__` holds data
                    continue
                if type(member) in (staticmethod, classmethod):
                    member = member.__func__
                variables[name] = member
        return variables


def _field_descriptors(kind: type) -> dict[str, Any]:
    """The descriptors through which Python itself reads an instance's `__dict__` and slots."""
    descriptors = {}
    for ancestor in kind.__mro__:
        members = members_of(ancestor)
        has_slots = "__slots__" in members
        for name, member in list(members.items()):
            is_dict = name == "__dict__" and type(member) in (GetSetDescriptorType, MemberDescriptorType)
            if is_dict or (has_slots and type(member) is MemberDescriptorType):
                descriptors[name] = member
    return descriptors


def _read_fields(value: object, descriptors: dict[str, Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for name, field in descriptors.items():
        with suppress(AttributeError):  # a slot that was never set
            content = field.__get__(value)
            if name == "__dict__":
                found.update(dict.items(content))
            else:
                found[name] = content
    return found


def _module_attributes(fields: dict[Any, Any]) -> dict[Any, Any]:
    """An `nn.Module`'s fields, with its hooks, buffers and layers in place of torch's bookkeeping."""
    attributes = {name: value for name, value in fields.items() if name not in _TORCH_STATE}
    for name in _HOOKS:
        hooks = fields.get(name)
        if type(hooks) is OrderedDict and hooks:
            attributes[name] = hooks
    for name in ("_buffers", "_modules"):
        if issubclass(type(fields.get(name)), dict):
            attributes.update(list(dict.items(fields[name])))
    return attributes


def _closure(function: FunctionType) -> dict[str, object]:
    """A function's default arguments, and the variables that it closes over."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    found = dict(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet set
            found[name] = cell.cell_contents
    return found


def _leads_everywhere(referent: object) -> bool:
    """A frame or a generator also refers to its class, its code and its module's globals."""
    if type(referent) is dict:
        return "__builtins__" in referent or "__spec__" in referent
    return issubclass(type(referent), type | CodeType)


def entries_of_cache(function: Any) -> tuple[int, int | None]:
    """How many entries an `lru_cache` has, and how many it may have."""
    info = _CACHED_FUNCTION.cache_info(function)
    return info.currsize, info.maxsize


class Scope(NamedTuple):
    """The variables of one module, or of one running function."""

    file: str
    name: str  # of the module or the function
    is_function: bool
    variables: dict[str, Any]
    namespace: object = None  # a module's own dict, of which `variables` is a copy

    @property
    def is_installed(self) -> bool:
        return library_of(self.file) is not None


def users_scopes(
    is_users: Callable[[str], bool], defining: Collection[str], left: Sequence[FrameType] = ()
) -> list[Scope]:
    """The user's modules, then their functions that are running on this thread or that an error has `left`.

    Installed code that counts as the user's comes last. Such a package can be huge, so of its modules only those are
    read that are running or are named in `defining`.
    """
    frames = [frame for frame, _ in walk_stack(sys._getframe())][::-1]
    frames += [frame for frame in left if frame not in frames]
    frames = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    namespaces = {frame.f_code.co_filename: frame.f_globals for frame in frames}
    namespaces |= _imported_namespaces(is_users, defining)
    for namespace in list(namespaces.values()):
        if "__file__" not in namespace:
            namespaces |= dict.fromkeys(_cells_of(namespace), namespace)

    scopes = []
    for file, namespace in namespaces.items():
        name = _module_name(file, namespace)
        scopes.append(Scope(file, name, is_function=False, variables=_without_dunders(namespace), namespace=namespace))
    for frame in frames:
        code = frame.f_code
        scopes.append(Scope(code.co_filename, code.co_name, is_function=True, variables=locals_of(frame)))
    return sorted(scopes, key=lambda scope: scope.is_installed)


def _imported_namespaces(is_users: Callable[[str], bool], defining: Collection[str]) -> dict[str, dict[str, Any]]:
    """The globals of the user's modules, by file."""
    namespaces = {}
    names = [name for name in list(sys.modules) if name not in _modules_of_libraries or name in defining]
    for name in sorted(names, key=lambda name: "." in name):  # a library's package speaks for its modules
        if name.partition(".")[0] in _modules_of_libraries and name not in defining:
            _modules_of_libraries.add(name)
            continue
        namespace = namespace_of(sys.modules.get(name))
        file = namespace.get("__file__")
        # `torch.ops` and its like make up a file name, which has no folder.
        if type(file) is not str or not (os.path.isabs(file) or name == "__main__"):
            continue
        if library_of(file) is not None and name != "__main__":
            _modules_of_libraries.add(name)
        if is_users(file) and (name in defining or library_of(file) is None):
            namespaces[file] = namespace
    return namespaces


def _cells_of(namespace: dict[str, Any]) -> set[str]:
    """The file names of a notebook's cells. They share their globals, and each has a name of its own."""
    values = list(namespace.values())
    members: list[Any] = []
    for value in values:
        if issubclass(type(value), type):
            members += list(members_of(value).values())
    files = set()
    for value in values + members:
        if type(value) is FunctionType and value.__globals__ is namespace:
            files.add(value.__code__.co_filename)
    return files


def _module_name(file: str, namespace: dict[str, Any]) -> str:
    name = str(namespace.get("__name__", "__main__"))
    if name in ("__main__", "__mp_main__") and "__file__" in namespace:  # a script is known by its file
        return Path(file).stem
    return name


def _without_dunders(namespace: dict[Any, Any]) -> dict[str, Any]:
    return {name: value for name, value in dict.copy(namespace).items() if type(name) is str and name[:2] != "__"}
