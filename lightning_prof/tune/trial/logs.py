"""Keeps a trial away from experiment trackers, and from logs and checkpoints at a URL."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_prof._origins import is_a
from lightning_prof.sandbox.wrapping import FABRIC_PACKAGES, TRAINER_PACKAGES, edit_arguments, wrap_on_import

_LOCAL_LOGGERS = ("csv_logs:CSVLogger", "tensorboard:TensorBoardLogger")
_TRACKERS = ("CometLogger", "LitLogger", "MLFlowLogger", "NeptuneLogger")


def divert(folder: Path) -> None:
    """Loggers that write files go on doing so, so that their cost is still measured.

    The sandbox takes care of a folder on this machine, and `folder` stands in for one at a URL.
    """

    def into_folder(name: str) -> Callable[[dict[str, Any]], None]:
        def edit(arguments: dict[str, Any]) -> None:
            if "://" in str(arguments.get(name)):
                arguments[name] = str(folder)

        return edit

    for packages, argument in ((TRAINER_PACKAGES, "save_dir"), (FABRIC_PACKAGES, "root_dir")):
        for path in (f"{package}.loggers.{logger}.__init__" for package in packages for logger in _LOCAL_LOGGERS):
            edit_arguments(path, into_folder(argument))
    edit_arguments("torch.utils.tensorboard.writer:SummaryWriter.__init__", into_folder("log_dir"))
    for package in TRAINER_PACKAGES:
        trainer = f"{package}.trainer.trainer:Trainer"
        edit_arguments(f"{trainer}.__init__", into_folder("default_root_dir"))
        edit_arguments(f"{trainer}.__init__", partial(_replace_trackers, package))
        wrap_on_import(f"{trainer}.save_checkpoint", _unless_remote)
        wrap_on_import(f"{package}.strategies.strategy:Strategy.remove_checkpoint", _unless_remote)


def _unless_remote(function: Callable[..., Any], owner: object, filepath: object, *args: Any, **kwargs: Any) -> Any:
    return None if "://" in str(filepath) else function(owner, filepath, *args, **kwargs)


def _replace_trackers(package: str, arguments: dict[str, Any]) -> None:
    dummy = import_module(f"{package}.loggers.logger").DummyLogger
    if (given := arguments.get("logger")) and given is not True:
        loggers = given if isinstance(given, Iterable) else [given]
        arguments["logger"] = [dummy() if any(is_a(one, kind) for kind in _TRACKERS) else one for one in loggers]
