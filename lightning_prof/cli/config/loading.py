"""Merges config files and `--override`s, as LightningCLI would."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_prof._errors import InputError
from lightning_prof.cli.config.interpolation import Config, resolve
from lightning_prof.cli.config.yaml_text import (
    MAX_DEPTH,
    parse_yaml,
    read_file,
)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        action="append",
        default=[],
        help="a YAML file; give several, and later ones win",
    )
    parser.add_argument(
        "--override",
        metavar="KEY=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="set values by dot path, such as trainer.max_epochs=5",
    )


def load_config(
    paths: Sequence[str], overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Config:
    """`defaults`, then each file, then each override, merged and with `${...}` resolved."""
    config = OmegaConf.create(dict(defaults or {}))
    source = "the defaults"
    try:
        for source in paths:
            config = _merge(config, read_file(source))
        for override in overrides:
            source = f"--override {override}"
            key, equals, text = override.partition("=")
            if not equals or not key.strip(" .") or key.count(".") > MAX_DEPTH:
                raise InputError(f"{source}: write it as key=value, such as trainer.max_epochs=5.")
            config = _overridden(config, key.strip(), parse_yaml(text, source))
        source = ", ".join(paths) or "--override"
        return resolve(config, source)
    except InputError:
        raise
    except (OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
        key = f" at {error.full_key}" if getattr(error, "full_key", None) else ""  # type: ignore[union-attr]
        raise InputError(f"{source}{key}: {str(error).splitlines()[0]}") from None


def _overridden(config: DictConfig, key: str, value: Any) -> DictConfig:
    """An override is merged as a file that held only that key would be."""
    written = OmegaConf.to_container(config)
    *parents, leaf = _with_init_args(written, re.sub(r"\[(-?\w+)\]", r".\1", key)).split(".")
    parent = _value_at(written, tuple(parents))
    if not parents:
        return _merge(config, {leaf: value})
    if isinstance(parent, list):
        OmegaConf.update(config, ".".join([*parents, leaf]), _merged(_value_at(parent, (leaf,)), value), merge=False)
    else:
        OmegaConf.update(config, ".".join(parents), _merged(parent, {leaf: value}), merge=not isinstance(parent, dict))
    return config


def _with_init_args(config: Any, key: str) -> str:
    """As in LightningCLI, `data.batch_size` is short for `data.init_args.batch_size` where `data` names a class."""
    path: list[str] = []
    for part in key.split("."):
        owner = _value_at(config, tuple(path))
        if (
            isinstance(owner, dict)
            and "class_path" in owner
            and part.rstrip("+") not in (*owner, "init_args", "dict_kwargs")
        ):
            path.append("init_args")
        path.append(part)
    return ".".join(path)


def _merge(config: DictConfig, added: dict[str, Any]) -> DictConfig:
    """As in LightningCLI, `key+` appends to a list, and a new `class_path` drops the old class's arguments."""
    return DictConfig(_merged(OmegaConf.to_container(config), added))


def _merged(base: Any, added: Any) -> Any:
    if not isinstance(added, dict):
        return added
    base = dict(base) if isinstance(base, dict) else {}
    if base.get("class_path", added.get("class_path")) != added.get("class_path", base.get("class_path")):
        base = {}
    for key, value in added.items():
        if isinstance(key, str) and key.endswith("+"):
            base[key[:-1]] = as_list(base.get(key[:-1])) + as_list(value)
        else:
            base[key] = _merged(base.get(key), value)
    return base


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _value_at(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if isinstance(value, list):
            value = dict(zip(map(str, range(-len(value), len(value))), value * 2, strict=True)).get(key)
        elif isinstance(value, dict):
            value = value.get(key)
    return value
