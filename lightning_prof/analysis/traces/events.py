"""A trace's events, packed into a few dozen bytes each."""

import json
import re
import struct
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from enum import IntEnum
from typing import Any

import numpy as np

from lightning_prof.analysis.traces import limits
from lightning_prof.analysis.traces.names import LAYER, STEP, foreign_phase
from lightning_prof.analysis.traces.spans import NONE, Array


class Kind(IntEnum):
    KERNEL = 0
    COPY = 1
    MEMSET = 2
    CALL = 3  # to the CUDA or HIP runtime
    OPERATOR = 4
    FRAME = 5  # of Python
    RANGE = 6  # a `record_function`
    LAYER = 7


# In lower case.
_CATEGORIES = {
    "kernel": Kind.KERNEL,
    "gpu_memcpy": Kind.COPY,
    "memcpy": Kind.COPY,  # torch 1
    "gpu_memset": Kind.MEMSET,
    "memset": Kind.MEMSET,  # torch 1
    "cuda_runtime": Kind.CALL,
    "runtime": Kind.CALL,  # torch 1
    "cuda_driver": Kind.CALL,
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,  # torch 1
    "python_function": Kind.FRAME,
    "user_annotation": Kind.RANGE,
}
_ROW = struct.Struct("=biiqqqq")
_COLUMNS = np.dtype("i1,i4,i4,i8,i8,i8,i8")
_LONGEST_NAME = 160
_MOST_ARGUMENTS = 6
_MOST_DIMENSIONS = 8
_MOST_DIGITS = 18  # so many always fit in 64 bits
_LATEST = 1000 * limits.MAX_MICROSECONDS
_THOUSAND = Decimal(1000)


@dataclass
class Events:
    """A trace's events, in columns. An event is a position in the arrays, and times are in nanoseconds."""

    kind: Array
    name: Array  # a position in `names`
    lane: Array  # a position in `lanes`
    start: Array
    end: Array
    link: Array  # the `correlation` of device work and its launch, or the `Sequence number` of an operator
    external: Array  # the `External id`
    names: list[str]
    lanes: list[tuple[str, str]]  # a process and a thread, or a device and a stream
    copied_bytes: dict[int, int]  # CUDA gives them for a copy, and ROCm for its launch
    arguments: dict[int, str] = field(default_factory=dict)  # an operator's shapes and types, as JSON
    gpu_name: str | None = None

    def name_of(self, event: int) -> str:
        return self.names[int(self.name[event])]

    def named(self, kind: Kind, pattern: re.Pattern[str]) -> Array:
        """For each event, whether it is of this kind and its name holds the pattern."""
        matches = np.array([bool(pattern.search(name)) for name in self.names], bool)
        found: Array = (self.kind == kind) & matches[self.name]
        return found

    def length(self, events: Array) -> Array:
        lengths: Array = self.end[events] - self.start[events]
        return lengths

    def middle(self, events: Array) -> Array:
        """The middle of each event. Unlike the start, it is inside the event's parent even where times are rounded."""
        middles: Array = self.start[events] + self.length(events) // 2
        return middles


def short(name: str) -> str:
    """Cut a name for showing. A templated kernel's can run to thousands of characters."""
    return name[:_LONGEST_NAME]


def _kind(category: str, name: str) -> Kind | None:
    kind = _CATEGORIES.get(category.lower())
    if kind is Kind.OPERATOR and (STEP.search(name) or foreign_phase(name)):
        return Kind.RANGE  # torch 1 filed these among the operators
    if kind is Kind.RANGE and name.startswith(LAYER):
        return Kind.LAYER
    return kind


def _nanoseconds(microseconds: Any) -> int:
    """A time of the trace. The reader has put null in place of NaN and infinity."""
    if type(microseconds) is str:
        microseconds = Decimal(microseconds)
    nanoseconds = None
    if type(microseconds) is Decimal:
        if microseconds.adjusted() <= _MOST_DIGITS:  # making an int of 1e999999 takes minutes
            nanoseconds = int(microseconds * _THOUSAND)
    elif type(microseconds) is int:
        nanoseconds = microseconds * 1000
    elif microseconds is not None:
        raise TypeError
    if nanoseconds is None or abs(nanoseconds) > _LATEST:
        raise limits.LimitError(
            f"has an event whose ts or dur is NaN, infinite, or past the limit of {limits.MAX_MICROSECONDS:.0e} "
            f"microseconds. {limits.EXPORT_AGAIN}"
        )
    return nanoseconds


def _identifier(value: Any) -> int:
    if type(value) is int:
        return value
    number = Decimal(value)
    if number.adjusted() > _MOST_DIGITS:
        raise OverflowError
    return int(number)


def _arguments(shapes: Any, types: Any) -> str:
    """What is no tensor's shape, such as a list of them, becomes an empty one. Like operators share one text."""
    if type(shapes) is not list or type(types) is not list:
        return "[[], []]"
    kept: list[list[int]] = [shape if _is_shape(shape) else [] for shape in shapes[:_MOST_ARGUMENTS]]
    return sys.intern(json.dumps([kept, [name[:16] for name in types[:_MOST_ARGUMENTS] if type(name) is str]]))


def _is_shape(shape: Any) -> bool:
    if type(shape) is not list or len(shape) > _MOST_DIMENSIONS:
        return False
    return all(type(size) is int and 0 <= size < 2**31 for size in shape)


def _check_variety(names: int, lanes: int, characters: int) -> None:
    """Refuse too many different names, threads and streams, since each is kept and looked at on its own."""
    if names > limits.MAX_NAMES:
        raise limits.LimitError(
            f"has more than {limits.MAX_NAMES:,} different names, which is the limit. Trace fewer steps."
        )
    if lanes > limits.MAX_LANES:
        raise limits.LimitError(
            f"has more than {limits.MAX_LANES:,} threads and streams, which is the limit. Trace fewer steps."
        )
    if characters > limits.MAX_NAME_CHARACTERS:
        raise limits.LimitError(
            f"has more than {limits.MAX_NAME_CHARACTERS:,} characters in its different names, which is the limit. "
            "Trace fewer steps."
        )


def pack(records: Iterable[dict[str, Any]]) -> Events:
    """Keep the records that have a duration and a known category, one at a time."""
    rows = bytearray()
    names: dict[str, int] = {}
    kinds: dict[tuple[str, str], Kind] = {}
    lanes: dict[tuple[object, object], int] = {}
    copied_bytes: dict[int, int] = {}
    arguments: dict[int, str] = {}
    characters = 0
    for record in records:
        if record["ph"] != "X":
            continue
        name = record.get("name", "").partition(" at 0x")[0]  # an address would make each call's name unique
        name = name[: limits.MAX_NAME_LENGTH]
        category = record.get("cat", "")
        kind = kinds.get((category, name))
        if kind is None:
            kind = _kind(category, name)
            if kind is None:
                continue
            kinds[category, name] = kind
            characters += len(name)
            _check_variety(len(kinds), len(lanes), characters)
        place = (record.get("pid"), record.get("tid"))
        lane = lanes.get(place)
        if lane is None:
            lane = lanes[place] = len(lanes)
            characters += len(str(place))
            _check_variety(len(kinds), len(lanes), characters)
        args = record.get("args") or {}
        if "Memcpy" in name:
            copied = str(args.get("bytes", args.get("size")))
            if copied.isdecimal() and len(copied) <= _MOST_DIGITS:
                copied_bytes[len(rows) // _ROW.size] = int(copied)
        if kind is Kind.OPERATOR and "Input Dims" in args and len(arguments) <= limits.MAX_OPERATORS_WITH_SHAPES:
            arguments[len(rows) // _ROW.size] = _arguments(args["Input Dims"], args.get("Input type"))
        start = _nanoseconds(record["ts"])
        end = start + _nanoseconds(record.get("dur", 0))
        rows += _ROW.pack(
            kind,
            names.setdefault(name, len(names)),
            lane,
            start,
            end,
            _identifier(args.get("Sequence number" if kind is Kind.OPERATOR else "correlation", NONE)),
            _identifier(args.get("External id") or args.get("external id") or NONE),
        )
    table = np.frombuffer(rows, _COLUMNS)
    kind_of, name_of, lane_of, starts, ends, link, external = (table[column] for column in _COLUMNS.names or ())
    np.clip(ends, starts, _LATEST, out=ends)  # a negative duration counts as zero
    places = [(short(str(process)), short(str(thread))) for process, thread in lanes]
    return Events(kind_of, name_of, lane_of, starts, ends, link, external, list(names), places, copied_bytes, arguments)
