"""Keeps a trial away from experiment trackers, and from logs and checkpoints at a URL."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_prof._origins import is_a
from lightning_prof.hooks import commands as hooks
from lightning_prof.hooks.installer import Attach, bound, calling, editing, install_for_good

_TRACKERS = ("CometLogger", "LitLogger", "MLFlowLogger", "NeptuneLogger")


def divert(folder: Path) -> None:
    """Loggers that write files go on doing so, so that their cost is still measured.

    The sandbox takes care of a folder on this machine, and `folder` stands in for one at a URL.
    """

    def into_folder(name: str) -> Attach:
        def edit(arguments: dict[str, Any]) -> None:
            if "://" in str(arguments.get(name)):
                arguments[name] = str(folder)

        return editing(edit)

    install_for_good(bound(hooks.NEW_TRAINER_LOGGER, into_folder("save_dir")))
    install_for_good(bound(hooks.NEW_FABRIC_LOGGER, into_folder("root_dir")))
    install_for_good(bound(hooks.NEW_SUMMARY_WRITER, into_folder("log_dir")))
    install_for_good(bound(hooks.NEW_TRAINER, into_folder("default_root_dir")))
    install_for_good(bound(hooks.CHECKPOINT_FILES, calling(_unless_remote)))
    for package, hook in zip(hooks.TRAINER_PACKAGES, hooks.NEW_TRAINER, strict=True):
        install_for_good(bound([hook], editing(partial(_replace_trackers, package))))


def _unless_remote(function: Callable[..., Any], owner: object, filepath: object, *args: Any, **kwargs: Any) -> Any:
    return None if "://" in str(filepath) else function(owner, filepath, *args, **kwargs)


def _replace_trackers(package: str, arguments: dict[str, Any]) -> None:
    dummy = import_module(f"{package}.loggers.logger").DummyLogger
    given = arguments.get("logger")
    if not given or given is True:
        return
    arguments["logger"] = []
    loggers = given if isinstance(given, Iterable) else [given]
    for logger in loggers:
        is_tracker = any(is_a(logger, kind) for kind in _TRACKERS)
        arguments["logger"].append(dummy() if is_tracker else logger)
