"""Reads YAML config files within limits, and merges them and `--override`s as LightningCLI would."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_prof._errors import InputError
from lightning_prof._secrets import masked_text
from lightning_prof.cli.config.interpolation import MAX_VALUES, Config, resolve

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 32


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
            config = _merge(config, _read_file(source))
        for override in overrides:
            source = f"--override {override}"
            key, equals, text = override.partition("=")
            if not equals or not key.strip(" .") or key.count(".") > MAX_DEPTH:
                raise InputError(f"{source}: write it as key=value, such as trainer.max_epochs=5.")
            config = _overridden(config, key.strip(), _parse_yaml(text, source))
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
    parent = _value_at(written, parents)
    if not parents:
        return _merge(config, {leaf: value})
    if isinstance(parent, list):
        OmegaConf.update(config, ".".join([*parents, leaf]), _merged(_value_at(parent, [leaf]), value), merge=False)
    else:
        OmegaConf.update(config, ".".join(parents), _merged(parent, {leaf: value}), merge=not isinstance(parent, dict))
    return config


def _with_init_args(config: Any, key: str) -> str:
    """As in LightningCLI, `data.batch_size` is short for `data.init_args.batch_size` where `data` names a class."""
    path: list[str] = []
    for part in key.split("."):
        owner = _value_at(config, path)
        names_class = isinstance(owner, dict) and "class_path" in owner
        if names_class and part.rstrip("+") not in (*owner, "init_args", "dict_kwargs"):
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
    if "class_path" in base and "class_path" in added and base["class_path"] != added["class_path"]:
        base = {}
    for key, value in added.items():
        if isinstance(key, str) and key.endswith("+"):
            base[key[:-1]] = as_list(base.get(key[:-1])) + as_list(value)
        else:
            base[key] = _merged(base.get(key), value)
    return base


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _value_at(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        if isinstance(value, list):
            by_index = {str(index): value[index] for index in range(-len(value), len(value))}
            value = by_index.get(key)
        elif isinstance(value, dict):
            value = value.get(key)
    return value


def _read_text(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give --config a YAML file.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over {MAX_CONFIG_BYTES // 2**20} MiB, which no config is. Give a YAML file.")
    encoding = json.detect_encoding(content)
    text = content.decode(encoding, "replace")
    readable = content.decode(encoding, "ignore")
    # Comments in a Windows code page do no harm, but a value in one cannot be guessed.
    for number, (line, kept) in enumerate(zip_longest(text.splitlines(), readable.splitlines(), fillvalue=""), 1):
        if line.partition("#")[0] != kept.partition("#")[0]:
            raise InputError(f"{path}, line {number}, is not UTF-8 text. Save the file as UTF-8.")
    return text


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` as a number and dates as text, and refuses a key given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read_file(path: str) -> dict[str, Any]:
    data = _parse_yaml(_read_text(path), path)
    if data is not None and not isinstance(data, dict):
        raise InputError(f"{path} should hold `key: value` lines, but holds {masked_text(str(data), limit=40)!r}.")
    return data or {}


def _parse_yaml(text: str, source: str) -> Any:
    try:
        _check_size(text, source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "\xa0" in text:
            raise InputError(f"{source}{line}: not valid YAML. It has non-breaking spaces: retype them.") from None
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (LookupError, AttributeError):  # how PyYAML meets a value that does not fit its `!!tag`
        raise InputError(f"{source}: not valid YAML: a value does not fit its !!tag. Remove the tag.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _check_size(text: str, source: str) -> None:
    """Count values as if aliases were written out, before anything is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias of itself never ends
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            values += 1
        if len(opened) > MAX_DEPTH:
            raise InputError(f"{source} is nested more than {MAX_DEPTH} deep. Flatten it.")
        if values > MAX_VALUES:
            raise InputError(f"{source} holds more than {MAX_VALUES:,} values, with aliases written out. Shorten it.")
