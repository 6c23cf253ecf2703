"""Finds the script that a command is given, and sets it up as Python would."""

import argparse
import builtins
import os
import pkgutil
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_prof._errors import InputError, did_you_mean


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as in python -m")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file; all that follows it is its own")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False


def check_script(arguments: argparse.Namespace, command: str) -> None:
    if not arguments.is_module and not os.path.isfile(name := arguments.script):
        raise InputError(f"{name} is not a file. Give the script itself, as in `lightning-prof {command} train.py`.")


def new_main(name: str, file: str, is_module: bool) -> dict[str, Any]:
    """The script's globals, as Python sets them. `runpy` would change `sys.argv[0]` or `__file__`."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(main)
    names.update(__builtins__=builtins, __annotations__={}, __file__=file, __cached__=None)
    names["__loader__"] = SourceFileLoader("__main__", file)
    if is_module:
        spec = find_spec(name if Path(file).stem != "__main__" or name.endswith("__main__") else f"{name}.__main__")
        assert spec is not None
        names.update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent, __cached__=spec.cached)
        sys.argv[0] = file
    return names


def source_of_module(name: str) -> str:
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
        hint = did_you_mean(known, (one.name for one in pkgutil.iter_modules(folders))) or " Correct the name."
        raise InputError(f"-m {name}: there is no module {known!r} to run.{hint}")
    return str(spec.origin)
