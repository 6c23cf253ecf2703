"""The limits on a report that is read. They are applied while it is parsed, before any section is made of it."""

from types import MappingProxyType
from typing import Any

MAX_VALUES = 2_000_000
MAX_OBJECTS = 250_000
MAX_ENTRIES = 4096
MAX_TEXT = 100_000
MAX_RANKS = 2**20

_UNBOUNDED_LIST = "layers"  # it has an entry for each module of the model


class LimitError(Exception):
    """A whole file is past a limit. The message says which, and reads on from the file's name."""


class _TooManyEntries:
    """Stands in for a list or an object. It fits no field, so msgspec refuses it with the field's name."""


class _TooManyNumbers:
    """Stands in for a list of numbers, in the same way."""


class _TooMuchText:
    """Stands in for a text, or for an object with such a key, in the same way."""


# By the name that msgspec's message gives.
EXCESSES = {
    _TooManyEntries.__name__: f"has more than {MAX_ENTRIES:,} entries",
    _TooManyNumbers.__name__: f"has more than {MAX_RANKS:,} numbers",
    _TooMuchText.__name__: f"has a text of more than {MAX_TEXT:,} characters",
}


def check_values(content: bytes) -> None:
    """Refuse a file with too many values, without parsing it. Each value follows a comma or an opening bracket."""
    if len(content) > MAX_VALUES and sum(map(content.count, b",[{")) > MAX_VALUES:
        raise LimitError(f"has more than {MAX_VALUES:,} values")


class ObjectHook:
    """The `object_hook` for one file. What is too large is replaced, and so does no harm under an unknown key."""

    def __init__(self) -> None:
        self._objects = 0

    def __call__(self, members: dict[str, Any]) -> object:
        self._objects += 1
        if self._objects > MAX_OBJECTS:
            raise LimitError(f"has more than {MAX_OBJECTS:,} objects")
        if len(members) > MAX_ENTRIES:
            return _TooManyEntries()
        for key, value in members.items():
            if len(key) > MAX_TEXT:
                return _TooMuchText()
            if type(value) is list:
                members[key] = _checked_list(key, value)
            elif type(value) is str and len(value) > MAX_TEXT:
                members[key] = _TooMuchText()
        # msgspec fails on a lone surrogate among a dict's keys, but asks any other mapping only for the keys it knows.
        return MappingProxyType(members)


def _checked_list(key: str, items: list[Any]) -> object:
    if items and type(items[0]) is int:  # a list of numbers may name every rank
        return _TooManyNumbers() if len(items) > MAX_RANKS else items
    if len(items) > MAX_ENTRIES and key != _UNBOUNDED_LIST:
        return _TooManyEntries()
    for item in items:
        if type(item) is str and len(item) > MAX_TEXT:
            return _TooMuchText()
    return items
