"""Builds dataclasses from parsed JSON, and says exactly where the data does not fit."""

import dataclasses
import math
import types
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

_Record = TypeVar("_Record")
_LARGEST = 1e30  # above any real figure, and small enough to multiply and square safely
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class MismatchError(Exception):
    def __init__(self, where: str, expected: str, found: object) -> None:
        super().__init__(f"{where.lstrip('.') or 'the top level'} should be {expected}, but is {repr(found)[:40]}")


def decode(kind: type[_Record], value: object) -> _Record:
    """Keys that `kind` lacks are passed over, and absent ones take their defaults, so that fields can be added."""
    return cast(_Record, _decode(kind, value, ""))


@cache
def _fields(kind: type) -> list[tuple[str, Any, bool]]:
    hints = get_type_hints(kind)
    return [
        (field.name, hints[field.name], field.default is field.default_factory is dataclasses.MISSING)
        for field in dataclasses.fields(kind)
    ]


def _decode(kind: Any, value: Any, where: str) -> Any:
    if kind in _WORDS:
        return _scalar(kind, value, where)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is Literal:
        if value not in arguments:
            raise MismatchError(where, f"one of {', '.join(arguments)}", value)
        return value
    if origin is list:
        if not isinstance(value, list):
            raise MismatchError(where, "a list", value)
        return [_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        raise MismatchError(where, "an object", value)
    if origin is dict:
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    return kind(
        **{
            name: _decode(hint, value.get(name), f"{where}.{name}")
            for name, hint, required in _fields(kind)
            if required or name in value
        }
    )


def _scalar(kind: type, value: Any, where: str) -> Any:
    if kind in (str, bool):
        fits = isinstance(value, kind)
    else:
        fits = type(value) in (int, float) and abs(value) < _LARGEST and (kind is float or value == math.floor(value))
    if not fits:
        raise MismatchError(where, _WORDS[kind], value)
    return kind(value)
