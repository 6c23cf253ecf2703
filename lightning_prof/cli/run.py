"""`lightning-prof run`: profile an unmodified script."""

import argparse
import builtins
import inspect
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning_prof
from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._switches import switch
from lightning_prof.engine.options import Options
from lightning_prof.loops import script
from lightning_prof.loops.command_options import CommandOptions, configured_callback
from lightning_prof.loops.named_marks import checked_name

_CAPTURES = {"trace": "TraceCapture", "nvtx": "NVTXWindow", "call_graph": "CallGraph"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument("--dirpath", metavar="DIR", help="the folder for the report")
    parser.add_argument(
        "--mark",
        metavar="NAME=PHASE",
        action="append",
        default=[],
        help="file a function under a phase, as in package.module.Class.method=rollout; give it once for each",
    )
    parser.add_argument(
        "--config", metavar="FILE", action="append", default=[], help="a YAML file whose trainer.callbacks are added"
    )
    for flag, kind in _CAPTURES.items():
        parser.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=f"add a {kind}")
    parser.add_argument("--start-step", metavar="N", type=int, help="the window's first step (default: after warm-up)")
    parser.add_argument(
        "--num-steps", metavar="N", type=int, help="the window's length (default: 3; 1 for a CallGraph)"
    )
    parser.add_argument("--epoch", metavar="K", type=int, help="make the window this whole epoch")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as in python -m")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file; all that follows it is its own")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False


def run(arguments: argparse.Namespace) -> int:
    name = arguments.script
    sys.argv = [name, *arguments.arguments]
    sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(name))
    file, execute = _find_module(name) if arguments.is_module else _find_file(name)
    _options(arguments, file).to_environment()
    if is_on := switch("LIGHTNING_PROF") is not False:
        os.environ["LIGHTNING_PROF"] = "1"

    # In this process, so that signals, the exit status and DDP's relaunch all work as under `python SCRIPT`.
    watched, has_failed = None, True
    try:
        with script.profiled() if is_on else nullcontext() as watched:
            execute()
        has_failed = False
    except SystemExit as ending:
        has_failed = bool(ending.code)
        raise
    finally:
        if watched is not None and not watched.was_profiled and not has_failed:
            print(
                f"lightning-prof: {name} made no Trainer and took no training step, so nothing was profiled. A step "
                "needs a backward pass on the script's main thread. For any other loop, use lightning_prof.profile().",
                file=sys.stderr,
            )
    return 0


def _find_file(path: str) -> tuple[Path | None, Callable[[], object]]:
    if not os.path.isfile(path):
        raise InputError(f"{path} is not a file. Give the script itself, as in `lightning-prof run train.py`.")
    return Path(path), partial(_run_file, os.path.abspath(path))


def _run_file(path: str) -> None:
    """Unlike `runpy`, this leaves `sys.argv[0]` as it was typed and makes `__file__` absolute, as Python does."""
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    ours, sys.modules["__main__"] = sys.modules["__main__"], main
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    finally:
        sys.modules["__main__"] = ours


def _find_module(name: str) -> tuple[Path | None, Callable[[], object]]:
    """Its packages are not imported here, since they may import torch or train."""
    top, *below = name.split(".")
    spec = find_spec(top) if top.isidentifier() else None
    folders, known = None, top
    for part in below:
        folders, known = list(spec.submodule_search_locations or ()) if spec else [], part
        spec = PathFinder.find_spec(part, folders)
    if spec is not None and spec.submodule_search_locations is not None:
        folders, known = list(spec.submodule_search_locations), "__main__"
        spec = PathFinder.find_spec(known, folders)
    if spec is None:
        hint = did_you_mean(known, (one.name for one in pkgutil.iter_modules(folders))) or " Correct the name."
        raise InputError(f"-m {name}: there is no module {known!r} to run.{hint}")
    file = Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
    return file, partial(runpy.run_module, name, run_name="__main__", alter_sys=True)


def _options(arguments: argparse.Namespace, file: Path | None) -> CommandOptions:
    captures = [kind for flag, kind in _CAPTURES.items() if getattr(arguments, flag)]
    window = {
        name: value for name in ("start_step", "num_steps", "epoch") if (value := getattr(arguments, name)) is not None
    }
    if window and not captures:
        flag = next(iter(window)).replace("_", "-")
        raise InputError(f"--{flag} sets a capture's window. Add --trace, --nvtx or --call-graph.")
    dirpath = arguments.dirpath
    if dirpath and "://" not in dirpath:
        dirpath = os.path.abspath(dirpath)  # the script may change directory
    marks = {}
    for mark in arguments.mark:
        name, _, label = (part.strip() for part in mark.partition("="))
        if not name or not label.strip("/ "):
            raise InputError(f"--mark {mark}: write it as NAME=PHASE, such as package.module.Class.method=rollout.")
        marks[checked_name(name, file, arguments.script if arguments.is_module else Path(arguments.script).stem)] = (
            label
        )
    options = CommandOptions(dirpath or None, captures, window, _configured(arguments.config), marks)
    options.requested(as_callbacks=False)  # a bad window is refused before the script starts
    return options


def _configured(paths: list[str]) -> list[tuple[str, dict[str, Any]]]:
    """The profiler's callbacks in these LightningCLI configs. The rest would change the run, so it is not used."""
    if not paths:
        return []
    from lightning_prof.cli.config import as_list, load_config

    config, source = load_config(paths), ", ".join(paths)
    trainer = config.get("trainer")
    entries = as_list(trainer.get("callbacks")) if isinstance(trainer, dict) else []
    found = [
        _checked_callback(entry if isinstance(entry, dict) else {"class_path": entry}, source) for entry in entries
    ]
    if not any(found):
        raise InputError(f"{source} lists none of lightning_prof's callbacks under trainer.callbacks. Add one.")
    if not all(found) or len(config) > 1 or len(trainer or ()) > 1:
        print(f"lightning-prof: `run` takes only the profiler's callbacks from {source}.", file=sys.stderr)
    return list(filter(None, found))


def _checked_callback(entry: dict[str, Any], source: str) -> tuple[str, dict[str, Any]] | None:
    path, given = str(entry.get("class_path")), entry.get("init_args") or {}
    if unknown := [key for key in entry if key not in ("class_path", "init_args")]:
        raise InputError(f"{source}: a callback has the key {unknown[0]!r}. Give only class_path and init_args.")
    package, _, name = path.rpartition(".")
    if not package and name not in lightning_prof.__all__:
        return None  # LightningCLI's short name for one of Lightning's own
    path = path if package else f"lightning_prof.{name}"
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        hint = did_you_mean(name, lightning_prof.__all__) or " Correct the class_path."
        raise InputError(f"{source}: there is no class {path}.{hint}") from None
    if not (isinstance(kind, type) and issubclass(kind, Options)):
        return None
    if not isinstance(given, dict):
        raise InputError(f"{source}: the init_args of {name} should hold `key: value` lines.")
    try:
        configured_callback(path, given)
    except (TypeError, ImportError, AttributeError, ValueError) as error:
        known = inspect.signature(kind).parameters
        hint = "".join(did_you_mean(str(key), known) for key in given if key not in known)
        raise InputError(f"{source}: {str(error).rstrip('.')}.{hint}") from None
    return path, given
