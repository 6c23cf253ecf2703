"""The gate that text from the user's program passes on its way to a file, a tracker or the console.

`masked` takes a whole structure, such as the Report. Code that shortens a text calls `masked_text` with a `limit`
instead of slicing it, because half of a secret cannot be recognised later. Text may pass the gate more than once.

A secret is known by its name (`by_name`), by its form (`by_form`), or as the value of an environment variable.
"""

import copy
import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from lightning_prof._secrets import by_form, by_name
from lightning_prof._secrets.by_name import looks_secret
from lightning_prof._secrets.values import MASK, Span, is_path

__all__ = ["looks_secret", "masked", "masked_arguments", "masked_config", "masked_source", "masked_text"]

T = TypeVar("T")

_SOURCE_FIELDS = ("source", "sources")
_SHORTEST_VARIABLE = 8  # a variable's shorter value would be found in ordinary text
_READ_PAST_LIMIT = 20_000  # characters, enough to see the whole of a secret that begins before the limit
_LONGEST_CACHED = 2000
_WORD = re.compile(r"[a-z]{1,12}")
_NAME_OR_PATH = re.compile(r"[\w/.-]*")
_FLAG = re.compile(r"--?[\w.-]+")


def masked(value: T) -> T:
    """`value` with every string in it masked, through dataclasses, dicts and their keys, lists and tuples.

    `value` is not changed: a part that holds a secret is copied, and the other parts are shared.
    """
    result: T = _Gate().walk(value, "")
    return result


def masked_text(text: str, limit: int | None = None) -> str:
    """`text` with `***` in place of each secret, cut to `limit` characters."""
    return _Gate().text(text, limit=limit)


def masked_source(line: str, limit: int | None = None) -> str:
    """As `masked_text`, for a line of Python. There the `key` in `api_key=key` is a variable, and stays."""
    return _Gate().text(line, is_source=True, limit=limit)


def masked_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line, on which a value may also follow its flag as a word of its own."""
    return masked(list(arguments))


def masked_config(config: Any) -> Any:
    """A config. Unlike `masked`, this also replaces a number or a whole section whose key names a secret."""
    return masked(_without_secret_sections(config, ""))


def _without_secret_sections(value: Any, key: object) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if looks_secret(key):
        return MASK
    if isinstance(value, dict):
        return {name: _without_secret_sections(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secret_sections(item, "") for item in value]
    return value


class _Gate:
    """Masks strings. It reads the environment once, so it serves one call."""

    def __init__(self) -> None:
        self._variables = _secret_variables()

    def walk(self, value: Any, name: str) -> Any:
        """`name` is the field or the key that `value` stands under."""
        if isinstance(value, str):
            return self.text(value, name, is_source=name in _SOURCE_FIELDS)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, dict):
            return self._walk_dict(value, name)
        if isinstance(value, list | tuple):
            return self._walk_sequence(value, name)
        if dataclasses.is_dataclass(value):
            return self._walk_fields(value)
        return value

    def _walk_fields(self, value: Any) -> Any:
        result = value
        for name, item in vars(value).items():
            shown = self.walk(item, name)
            if shown is not item:
                result = copy.copy(result)
                vars(result)[name] = shown  # it may be frozen
        return result

    def _walk_sequence(self, value: list[Any] | tuple[Any, ...], name: str) -> Any:
        items = list(value)
        shown = []
        flag = None  # on a command line, it names the next item
        for item in items:
            is_flag = isinstance(item, str) and _FLAG.fullmatch(item)
            if is_flag and item.startswith("--"):  # the flag before it took no value
                flag = None
            shown.append(self.walk(item, flag or name))
            flag = item if is_flag else None
        if shown == items:
            return value
        if hasattr(value, "_fields"):  # a NamedTuple
            return type(value)(*shown)
        return type(value)(shown)

    def _walk_dict(self, value: dict[Any, Any], name: str) -> dict[Any, Any]:
        result = {}
        repeats = 1
        has_changed = False
        for key, item in list(value.items()):  # the training thread may add to it
            shown_key = self.text(key) if isinstance(key, str) else key
            if shown_key in result:  # two keys differed only in their secrets
                repeats += 1
                shown_key = f"{shown_key} ({repeats})"
            shown = self.walk(item, name if name in _SOURCE_FIELDS else str(key))
            result[shown_key] = shown
            if shown_key is not key or shown is not item:
                has_changed = True
        return result if has_changed else value

    def text(self, text: str, name: str = "", is_source: bool = False, limit: int | None = None) -> str:
        if limit is not None:
            text = text[: limit + _READ_PAST_LIMIT]
        find = _cached_spans if len(text) <= _LONGEST_CACHED else _spans
        spans = find(text, name, is_source)
        for variable in self._variables:
            if variable in text:
                spans += _occurrences(variable, text)
        if spans:
            text = _replaced(text[:limit], spans)
        return text[:limit]


def _spans(text: str, name: str, is_source: bool) -> tuple[Span, ...]:
    """Where the secrets are. The spans may overlap."""
    if by_name.is_secret_value(name, text):
        return ((0, len(text)),)
    return (*by_name.spans(text, is_source), *by_form.spans(text, name))


_cached_spans = lru_cache(maxsize=2**14)(_spans)


def _secret_variables() -> list[str]:
    """The values of the environment variables that hold secrets."""
    values = []
    for name in list(os.environ):
        if not by_name.may_name_a_secret(name):
            continue
        value = os.environ.get(name, "").strip()  # another thread may have removed it
        if len(value) >= _SHORTEST_VARIABLE and not is_path(value) and by_name.is_secret_value(name, value):
            values.append(value)
    return values


def _occurrences(secret: str, text: str) -> tuple[Span, ...]:
    # A password such as "finished" or "lightning" must not take the report's own words and paths with it.
    if _WORD.fullmatch(secret) and _NAME_OR_PATH.fullmatch(text):
        return ()
    return tuple(found.span() for found in re.finditer(re.escape(secret), text))


def _replaced(text: str, spans: Iterable[Span]) -> str:
    """`text` with one mask for each group of spans that overlap."""
    parts: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start >= min(end, len(text)):
            continue
        if start > position or not parts:
            parts += [text[position:start], MASK]
        position = max(position, end)
    parts.append(text[position:])
    return "".join(parts)
