"""Finds a script's objects, such as its model, by following the variables of the code that is running.

A search of the whole heap would take long, and can break another thread that is building a tuple.
"""

import sys
import traceback
from collections import deque
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from lightning_prof._inert import items_of
from lightning_prof._origins import FOUNDATIONS, library_of
from lightning_prof.collectors.memory.objects import ObjectReader, users_scopes

_MOST_STEPS = 3  # from a variable, as in `trainer.state.models["actor"]`
_MOST_ITEMS = 32  # of a list or a dict
_MOST_OBJECTS = 20_000
_LEAVES = (str, bytes, int, float, type(None), type, ModuleType)


def uses_torch(frame: FrameType) -> bool:
    """This tells a library that runs the loop from one that only starts the script, as Hydra and IPython do."""
    modules = (value for value in list(frame.f_globals.values()) if type(value) is ModuleType)
    return any(module.__name__.partition(".")[0] == "torch" for module in modules)


def objects_in_reach(*kinds: type) -> list[Any]:
    """The instances of `kinds` that the user's variables lead to, or those of a library that runs the loop."""
    running = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)) if uses_torch(frame)}

    def is_followed(file: str) -> bool:
        library = library_of(file)
        return library is None or (file in running and library not in FOUNDATIONS)

    reader = ObjectReader(home=())
    scopes = users_scopes(is_followed, defining=())
    pending = deque((value, 0) for scope in scopes for value in scope.variables.values())
    seen: dict[int, Any] = {}
    found = []
    while pending and len(seen) < _MOST_OBJECTS:
        value, steps = pending.popleft()
        if issubclass(type(value), _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), kinds):
            found.append(value)
        if steps < _MOST_STEPS and len(pending) < _MOST_OBJECTS:
            pending.extend((part, steps + 1) for part in _parts_of(value, reader))
    return found


def _parts_of(value: Any, reader: ObjectReader) -> Iterable[Any]:
    items = items_of(value, _MOST_ITEMS)
    if items is not None:
        return items
    if reader.facts(type(value)).is_module:  # its layers are its own, and no models
        return ()
    return reader.attributes(value).values()
