"""Runs a config through LightningCLI with the suite attached. `fit` and `dagger` share it."""

import argparse
import inspect
import json
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._secrets import masked_text
from lightning_prof.cli.config.interpolation import Config
from lightning_prof.cli.config.loading import add_config_arguments


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--dirpath", metavar="DIR", help="the folder for the report")


def build(config: dict[str, Any], options: Sequence[str] = (), model_class: type | None = None) -> Any:
    """A LightningCLI whose `trainer`, `model` and `datamodule` are made from `config`, and not yet run.

    Without `model_class`, `model` names its class by `class_path`. `options` are LightningCLI's own flags.
    """
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # the user's modules are found as under `python -m`
    cli = import_module(f"{_lightning_package(config, options)}.cli")

    known_keys: list[str] = []

    class Experiment(cli.LightningCLI):  # type: ignore[misc, name-defined]
        def add_arguments_to_parser(self, parser: Any) -> None:
            parser.add_argument("--ckpt_path", type=str | None, default=None)

        def parse_arguments(self, parser: Any, args: Any) -> None:
            known_keys.extend(action.dest for action in parser._actions)
            self.config = parser.parse_object(config, _skip_validation=bool(options))
            if options:
                self.config = parser.parse_args(list(options), namespace=self.config)

        def _parse_ckpt_path(self) -> None:
            pass  # the config, not a checkpoint's saved arguments, says how the module is built

    with _as_input_errors(config, known_keys), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No seed found")
        return Experiment(
            model_class,
            save_config_callback=None,
            seed_everything_default=False,
            parser_kwargs={"exit_on_error": False},
            run=False,
        )


def train(experiment: Any, config: Config, dirpath: str | None, make_suite: Callable[..., Any] | None = None) -> int:
    """Fit what `build` made. A suite is added unless the config has one."""
    from lightning_prof import ProfilerSuite

    suite = (make_suite or ProfilerSuite)(dirpath=dirpath or None)
    suite._is_automatic = True
    completed = json.loads(experiment.parser.dump(experiment.config, format="json", skip_validation=True))
    suite._experiment = config.shareable(completed)
    trainer = experiment.trainer
    trainer.callbacks.insert(0, suite)
    checkpoint = experiment.config.get("ckpt_path")
    if checkpoint not in (None, "last", "best", "hpc") and "://" not in checkpoint and not os.path.exists(checkpoint):
        raise InputError(f"ckpt_path: {checkpoint} does not exist. Give a checkpoint file, or leave ckpt_path out.")
    trainer.fit(experiment.model, datamodule=experiment.datamodule, ckpt_path=checkpoint)
    return 0


def _lightning_package(config: dict[str, Any], options: Sequence[str]) -> str:
    """The one of Lightning's two packages that the module is written against."""
    model = config.get("model")
    names = [model.get("class_path") if isinstance(model, dict) else model]
    names += re.findall(r"--model(?:\.class_path)?[= ](\S+)", " ".join(options))
    module_name, _, class_name = str(names[-1]).rpartition(".")
    try:
        lineage = getattr(import_module(module_name), class_name).__mro__
    except (ImportError, AttributeError, ValueError, TypeError):
        return "lightning.pytorch"  # the parser says what is wrong with the name
    if any(kind.__module__.startswith("pytorch_lightning.") for kind in lineage):
        return "pytorch_lightning"
    return "lightning.pytorch"


@contextmanager
def _as_input_errors(config: dict[str, Any], known_keys: list[str]) -> Iterator[None]:
    """While a config is turned into objects, a refused key or value is the config's fault."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        refusals = ("ArgumentError", "ValueError", "MisconfigurationException", "ModuleNotFoundError")
        if not any(kind.__name__ in refusals for kind in type(error).__mro__):
            raise
        cause = error.__cause__ or error.__context__
        while cause is not None:
            if isinstance(cause, InputError):  # one of our own classes has refused its arguments
                raise cause from None
            cause = cause.__cause__ or cause.__context__
        message = " ".join(str(error).split())
        for key, accepted in _unknown_keys(config, "", known_keys):
            leaf = key.rpartition(".")[2]
            if f"{leaf}'" in message:  # a class may take keys that its signature does not show
                hint = did_you_mean(leaf, accepted) or " Correct or remove it."
                raise InputError(f"unknown key {key}.{hint}") from None
        raise InputError(masked_text(message, limit=600)) from None


def _unknown_keys(value: Any, prefix: str, known_keys: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each key that neither the parser nor its class names, with those that are accepted in its place."""
    if isinstance(value, list):
        for item in value:
            yield from _unknown_keys(item, prefix, known_keys)
    if not isinstance(value, dict):
        return
    if "class_path" in value:
        accepted = _arguments_of(str(value["class_path"]))
        value, prefix = value.get("init_args"), f"{prefix}init_args."
    else:
        accepted = [key.removeprefix(prefix).partition(".")[0] for key in known_keys if key.startswith(prefix)]
    if not accepted or not isinstance(value, dict):
        return
    for key, inner in value.items():
        if key not in accepted:
            yield f"{prefix}{key}", list(dict.fromkeys(accepted))
        yield from _unknown_keys(inner, f"{prefix}{key}.", known_keys)


def _arguments_of(class_path: str) -> list[str]:
    try:
        kind = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError):
        return []
    return list(inspect.signature(kind).parameters) if isinstance(kind, type) else []
