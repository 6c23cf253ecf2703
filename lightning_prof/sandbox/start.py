"""Prepares each of a program's Python processes, before its first line.

The host puts a `sitecustomize` on the path that calls `start`. So every rank and worker is prepared, and it does not
matter what launches it.
"""

import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any

from lightning_prof.hooks.commands import NEW_MEMMAP, RENAMES, WANDB_INIT
from lightning_prof.hooks.installer import bound, calling, editing, install_for_good, wrapping
from lightning_prof.sandbox.diversion import Diversion
from lightning_prof.sandbox.files import move
from lightning_prof.sandbox.messages import SETUP, Setup, receive, run_folder
from lightning_prof.sandbox.shadows import Shadows

LARGEST_MAP_COPIED = 2**26  # bytes


def start(customizing_folder: str) -> None:
    sys.path.remove(customizing_folder)
    folder = run_folder()
    setup: Setup = receive(folder / SETUP)
    if setup.is_diverted:
        Diversion(Shadows(str(folder / "shadows"), setup.writable)).install()
    else:
        install_for_good(bound(RENAMES, wrapping(lambda rename: partial(move, rename))))
    began = (folder / SETUP).stat().st_mtime
    install_for_good(bound(NEW_MEMMAP, editing(partial(_map_datasets_privately, began))))
    install_for_good(bound(WANDB_INIT, calling(_init_wandb_disabled)))
    hidden = PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(module_from_spec(hidden))
    if setup.on_start is not None:
        pkgutil.resolve_name(setup.on_start)()


def _init_wandb_disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run = init(*args, **{**kwargs, "mode": "disabled"})
    os.makedirs(run.dir, exist_ok=True)  # scripts save there, and a disabled run does not make it
    return run


def _map_datasets_privately(began: float, arguments: dict[str, Any]) -> None:
    """By default `numpy.memmap` opens a file for update, which would copy a whole dataset in every run."""
    file = arguments["filename"]
    if arguments.get("mode", "r+") not in ("r+", "readwrite") or not isinstance(file, str | os.PathLike):
        return
    status = os.stat(file)
    if status.st_size > LARGEST_MAP_COPIED and status.st_mtime < began:
        arguments["mode"] = "c"
