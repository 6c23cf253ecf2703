"""Runs a config through LightningCLI with the suite attached. `fit` and `dagger` share it."""

import argparse
import inspect
import json
import os
import pydoc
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

    with _as_input_errors(known_keys), warnings.catch_warnings():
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
    legacy = any(kind.__module__.startswith("pytorch_lightning.") for kind in lineage)
    return "pytorch_lightning" if legacy else "lightning.pytorch"


@contextmanager
def _as_input_errors(known_keys: list[str]) -> Iterator[None]:
    """While a config is turned into objects, a refused key or value is the config's fault."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        refusals = ("ArgumentError", "ValueError", "MisconfigurationException", "ModuleNotFoundError")
        if not any(kind.__name__ in refusals for kind in type(error).__mro__):
            raise
        raise InputError(_reworded(str(error), known_keys)) from None


def _reworded(message: str, known_keys: list[str]) -> str:
    """The parser's nested account, as the key, what is wrong with it and the fix."""
    key = ".".join(re.findall(r'Parser key "([^"]+)"', message))
    if unknown := re.search(
        r"(?:Group '([^']+)' does not accept option|Option|Key) '([^']+)'(?: is not (?:acc|exp)|$)", message, re.M
    ):
        name = ".".join(filter(None, (key and f"{key}.init_args", *unknown.groups())))
        group, _, leaf = name.rpartition(".")
        siblings = [known.rpartition(".")[2] for known in known_keys if known.rpartition(".")[0] == group]
        owner = re.findall(r"class_path '([^']+)'", message)
        hint = did_you_mean(leaf, siblings or (_arguments_of(owner[-1]) if owner else ())) or " Correct or remove it."
        return f"unknown key {name}.{hint}"
    lines = [re.sub(r'^Parser key "[^"]+":|<class \'|\'>', "", line.strip(" -")) for line in message.splitlines()]
    noise = r"Errors:|Expected a NoneType|Does not validate|Subtypes:|Given value( type|: Namespace|: [{\[])"
    causes = dict.fromkeys(line.strip(" .") for line in lines if line.strip() and not re.match(noise, line))
    causes = {
        re.sub(r"a typing\.Literal\[(.*)\]", r"one of \1", cause).replace("a int", "an int"): None for cause in causes
    }
    account = f"{key}{': ' if key else ''}{'. '.join(causes)}".replace(":. ", ": ")
    return masked_text(account, limit=600) + "."


def _arguments_of(class_path: str) -> list[str]:
    kind = pydoc.locate(class_path)
    return list(inspect.signature(kind).parameters) if isinstance(kind, type) else []
