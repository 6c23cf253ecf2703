"""Keeps the profiler's imports and the script's folder apart.

Python looks in that folder first. So a library of ours that imports `html` would run the user's html.py, and a script
that imports its own secrets.py would get the standard library's, if we had loaded that.
"""

import os
import sys
from _thread import get_ident
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder

# The script and the profiler must share one copy of these, even where the folder is their checkout.
_SHARED = ("lightning", "lightning_fabric", "lightning_prof", "pytorch_lightning", "torch")


def _is_in(folders: Sequence[str], name: str) -> bool:
    spec = None if name in _SHARED else PathFinder.find_spec(name, list(folders))
    return spec is not None and spec.origin is not None  # a folder of data has a spec too


def _forget(name: str) -> None:
    for loaded in list(sys.modules):
        if loaded.partition(".")[0] == name:
            del sys.modules[loaded]


class _FinderOutside:
    """For one thread, finds the module that one in `folders` would hide."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.found: list[str] = []
        self._folders = folders
        self._thread = get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is not None or get_ident() != self._thread or not _is_in(self._folders, name):
            return None
        elsewhere = [entry for entry in sys.path if os.path.abspath(entry) not in self._folders]
        spec = PathFinder.find_spec(name, elsewhere)
        if spec is None or spec.origin is None:
            return None
        self.found.append(name)
        return spec


@contextmanager
def own_imports() -> Iterator[None]:
    """For a block that runs none of the user's code. What it imports in place of a module of theirs is not kept."""
    folders = [os.path.abspath(entry) for entry in sys.path[:1] if not getattr(sys.flags, "safe_path", False)]
    script = vars(sys.modules["__main__"]).get("__file__")
    if isinstance(script, str):  # it may have put another folder first
        folders.append(os.path.dirname(os.path.realpath(script)))
    finder = _FinderOutside(folders)
    # A new list, since another thread may be going through the old one.
    position = sys.meta_path.index(PathFinder)
    sys.meta_path = [*sys.meta_path[:position], finder, *sys.meta_path[position:]]
    try:
        yield
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
        for name in finder.found:
            _forget(name)


def make_way_for(folder: str) -> None:
    """Before a script starts, forget each loaded module that would keep it from importing its own."""
    for name, module in list(sys.modules.items()):
        if "." in name or name == "__main__" or not _is_in([folder], name):
            continue
        spec = getattr(module, "__spec__", None)
        # A built-in module comes first for the script too.
        if spec is not None and spec.has_location and not spec.origin.startswith(os.path.join(folder, name)):
            _forget(name)
