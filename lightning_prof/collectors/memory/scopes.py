"""Reads the user's global variables, and the locals of the user's functions that are running on this thread."""

import dis
import inspect
import os
import sys
from collections.abc import Callable, Collection
from itertools import pairwise
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from lightning_prof._origins import library_of
from lightning_prof.collectors.memory.objects import members_of, namespace_of

_WAYS_TO_LOCALS = frozenset(("locals", "f_locals", "getargvalues"))
_OWN_REFERENCES = 3  # to a frame's dict of locals: the frame's, our variable, and the argument of `getrefcount`
# To look inside each of a program's thousands of modules takes 10 ms, which a sweep would pay for every fit.
_modules_of_libraries: set[str] = set()


class Scope(NamedTuple):
    file: str
    name: str  # of the module or the function
    is_function: bool
    variables: dict[str, Any]
    namespace: object = None  # a module's own dict, of which `variables` is a copy

    @property
    def is_installed(self) -> bool:
        return library_of(self.file) is not None


def users_scopes(is_users: Callable[[str], bool], defining: Collection[str]) -> list[Scope]:
    """Modules, then functions from the outermost in. Installed code that counts as the user's comes last.

    Such a package can be huge, so of its modules only those are read that are running or are named in `defining`.
    """
    frames = [frame for frame, _ in walk_stack(sys._getframe()) if is_users(frame.f_code.co_filename)][::-1]
    namespaces = {frame.f_code.co_filename: frame.f_globals for frame in frames}
    for name in list(sys.modules):
        if name in _modules_of_libraries and name not in defining:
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
    for namespace in [one for one in namespaces.values() if "__file__" not in one]:
        namespaces |= dict.fromkeys(_cells_of(namespace), namespace)
    modules = (
        Scope(file, _module_name(file, one), False, _without_dunders(one), one) for file, one in namespaces.items()
    )
    functions = (Scope(frame.f_code.co_filename, frame.f_code.co_name, True, _locals(frame)) for frame in frames)
    return sorted([*modules, *functions], key=lambda scope: scope.is_installed)


def _cells_of(namespace: dict[str, Any]) -> set[str]:
    """A notebook's cells share their globals, and each has a file name of its own."""
    values = list(namespace.values())
    values += [member for one in values if issubclass(type(one), type) for member in list(members_of(one).values())]
    return {one.__code__.co_filename for one in values if type(one) is FunctionType and one.__globals__ is namespace}


def _module_name(file: str, namespace: dict[str, Any]) -> str:
    name = str(namespace.get("__name__", "__main__"))
    return Path(file).stem if name in ("__main__", "__mp_main__") and "__file__" in namespace else name


def _without_dunders(namespace: dict[Any, Any]) -> dict[str, Any]:
    return {name: value for name, value in dict.copy(namespace).items() if type(name) is str and name[:2] != "__"}


def _locals(frame: FrameType) -> dict[str, Any]:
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
    if not _WAYS_TO_LOCALS.isdisjoint(code.co_names):
        return True
    if "vars" not in code.co_names:
        return False
    pairs = pairwise(dis.get_instructions(code))
    return any(first.argval == "vars" and "CALL" in second.opname for first, second in pairs)
