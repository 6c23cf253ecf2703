"""Reads YAML within limits, or says what is wrong with it."""

import json
import re
from itertools import zip_longest
from pathlib import Path
from typing import Any

import yaml

from lightning_prof._errors import InputError
from lightning_prof._secrets import masked_text
from lightning_prof.cli.config.interpolation import MAX_VALUES

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 32


def _read(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give --config a YAML file.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over {MAX_CONFIG_BYTES // 2**20} MiB, which no config is. Give a YAML file.")
    text, readable = (content.decode(json.detect_encoding(content), errors) for errors in ("replace", "ignore"))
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


def read_file(path: str) -> dict[str, Any]:
    data = parse_yaml(_read(path), path)
    if data is not None and not isinstance(data, dict):
        raise InputError(f"{path} should hold `key: value` lines, but holds {masked_text(str(data), limit=40)!r}.")
    return data or {}


def parse_yaml(text: str, source: str) -> Any:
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
        elif isinstance(event, yaml.NodeEvent):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise InputError(f"{source} is nested more than {MAX_DEPTH} deep. Flatten it.")
        if values > MAX_VALUES:
            raise InputError(f"{source} holds more than {MAX_VALUES:,} values, with aliases written out. Shorten it.")
