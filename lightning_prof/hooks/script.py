"""The script host: it finds a command's script, and runs it in this process as Python would."""

import ast
import builtins
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._imports import make_way_for


@dataclass(frozen=True)
class Script:
    """A Python file or module, with its own arguments."""

    name: str
    is_module: bool
    arguments: list[str]

    @property
    def command(self) -> list[str]:
        """What follows `python` to run it."""
        if self.is_module:
            return ["-m", self.name, *self.arguments]
        return [self.name, *self.arguments]

    @property
    def folder(self) -> str:
        """The folder that Python puts first on the path."""
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name))

    def take_over_process(self) -> str:
        """Give this process the script's arguments and path, and return the script's file."""
        sys.argv = [self.name, *self.arguments]
        if not getattr(sys.flags, "safe_path", False):  # then Python puts no folder first, for us or the script
            sys.path[0] = self.folder
            make_way_for(self.folder)
        return _source_of_module(self.name) if self.is_module else os.path.join(os.getcwd(), self.name)

    def execute(self, file: str, edit: Callable[[ast.Module], object] = lambda tree: None) -> None:
        """Run the script, once it has the process. `edit` may change its syntax tree first."""
        # Unlike `ast.parse`, this adds no frame to the traceback of a syntax error.
        tree = compile(Path(file).read_bytes(), file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        edit(tree)
        code = compile(tree, file, "exec", dont_inherit=True)
        del tree  # or it would take memory for as long as the script runs
        exec(code, self._new_main(file))

    def _new_main(self, file: str) -> dict[str, Any]:
        """The script's globals, as Python sets them. `runpy` would change `sys.argv[0]` or `__file__`."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        names = vars(main)
        names.update(__builtins__=builtins, __annotations__={}, __file__=file, __cached__=None)
        names["__loader__"] = SourceFileLoader("__main__", file)
        if self.is_module:
            is_package = Path(file).stem == "__main__" and not self.name.endswith("__main__")
            spec = find_spec(f"{self.name}.__main__" if is_package else self.name)
            assert spec is not None
            names.update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent, __cached__=spec.cached)
            sys.argv[0] = file
        return names


def print_from_the_script(
    excepthook: Callable[..., object], kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Pass an error on to `excepthook` as Python would have, without the frames that have started the script."""
    entry = traceback
    while entry is not None and entry.tb_frame.f_code is not Script.execute.__code__:
        entry = entry.tb_next
    if entry is not None:
        traceback = entry.tb_next
    excepthook(kind, error.with_traceback(traceback), traceback)


def _source_of_module(name: str) -> str:
    """Its packages are not imported here, since they may import torch or train."""
    top, *below = name.split(".")
    spec = find_spec(top) if top.isidentifier() else None
    folders, known = None, top
    for part in below:
        if spec is not None:
            folders, known = list(spec.submodule_search_locations or ()), part
            spec = PathFinder.find_spec(part, folders)
    if spec is not None and spec.submodule_search_locations is not None:
        folders, known = list(spec.submodule_search_locations), "__main__"
        spec = PathFinder.find_spec(known, folders)
    if spec is None or not str(spec.origin).endswith(".py"):
        hint = did_you_mean(known, [module.name for module in pkgutil.iter_modules(folders)]) or " Correct the name."
        raise InputError(f"-m {name}: there is no module {known!r} to run.{hint}")
    return str(spec.origin)
