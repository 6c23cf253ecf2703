"""Runs several steps without letting another thread in between.

Python switches threads only between bytecodes. Functions that are written in C, and the iterators of `itertools`, run
none. So a series of them, prepared beforehand, is atomic. That holds only while there is a GIL.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from operator import add, attrgetter, itemgetter, methodcaller
from typing import Any

Step = Callable[[], Any]
_call = methodcaller("__call__")


def has_gil() -> bool:
    """A free-threaded Python starts without one, and turns it on for good if it imports a module that needs it."""
    is_enabled = getattr(sys, "_is_gil_enabled", None)
    return is_enabled is None or bool(is_enabled())


def at_once(*steps: Step) -> list[Any]:
    return list(map(_call, steps))


def results_of(steps: Iterable[Step]) -> Iterator[Any]:
    """Each step is called only when its result is asked for."""
    return map(_call, steps)


def filling(target: list[Any], items: Iterable[Any]) -> Step:
    """A step that adds the lazy `items` to `target`."""
    return partial(target.extend, items)


def kept_readings(source: object, attributes: Mapping[str, str], kept: deque[Any]) -> Iterator[Any]:
    """Each `next` reads the attributes into a dict under their keys, appends that to `kept` and returns it, at once."""
    values = map(attrgetter(*attributes.values()), repeat(source))
    readings = map(dict, map(zip, repeat(tuple(attributes)), values))
    appending = map(kept.append, readings)
    latest = map(itemgetter(-1), repeat(kept))
    return map(itemgetter(1), zip(appending, latest, strict=False))


def readings_of(source: object, path: str) -> Iterator[Any]:
    """Each item is the attribute at the dotted `path`, as it is at that moment."""
    return map(attrgetter(path), repeat(source))


def adding_to(source: object, path: str, amounts: Iterator[float]) -> Iterator[None]:
    """Each `next` adds the next of `amounts` to the attribute at the dotted `path`, at once."""
    owner, _, name = path.rpartition(".")
    return map(setattr, readings_of(source, owner), repeat(name), map(add, readings_of(source, path), amounts))
