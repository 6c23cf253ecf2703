"""Finds out whether a dataset is safe with loader workers, each of which would get a copy of it."""

import dis
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from lightning_prof._attributes import AttributeReader
from lightning_prof._inert import attribute_of, attributes_of, items_of, weights_of
from lightning_prof._origins import FOUNDATIONS, library_of
from lightning_prof.collectors.base import Collector, Section
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.clues import Clues
from lightning_prof.report.schema import Report
from lightning_prof.report.system import DatasetFacts
from lightning_prof.tensors.batches import stated_batch_size

_MAX_OBJECTS = 300
_MAX_DEPTH = 4
_ITEMS_OPENED = 4  # of a container, which may hold other datasets or buffers
_NAMES_KEPT = 3


class _State:
    """A fingerprint of all that a dataset can read: attributes, and the globals and closures that its code names."""

    def __init__(self, dataset: object) -> None:
        self.marks: dict[str, object] = {}
        self.names_used: set[str] = set()
        self.caches: set[str] = set()  # the attributes and globals into which a fetch puts what it has made
        self._seen: set[int] = set()
        self._without_dict = AttributeReader()
        pending: deque[tuple[str, object, int]] = deque([(type(dataset).__name__, dataset, 0)])
        while pending and len(self.marks) < _MAX_OBJECTS:
            name, value, depth = pending.popleft()
            self.marks[name] = _mark(value)
            if depth < _MAX_DEPTH and id(value) not in self._seen:
                self._seen.add(id(value))
                pending += [(*part, depth + 1) for part in islice(self._parts(name, value), _MAX_OBJECTS)]

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        if type(value) is MethodType:
            yield type(value.__self__).__name__, value.__self__
            value = value.__func__
        kind = type(value)  # `isinstance` would wake a lazy proxy
        if kind is FunctionType:
            yield from self._variables(value)
        elif not issubclass(kind, type | ModuleType | Tensor | nn.Module) and _is_opened(kind):
            for index, item in enumerate(items_of(value, _ITEMS_OPENED) or []):
                yield f"{name}[{index}]", item
            for key, item in list(dict.items(self._without_dict.read(value) or attributes_of(value))):
                yield f"{name}.{key}", item
            if issubclass(kind, Dataset) or hasattr(kind, "__getitem__"):
                self.caches |= _filled_by_a_fetch(kind)
                yield from self._variables_of_methods(kind)

    def _variables_of_methods(self, kind: type) -> Iterator[tuple[str, object]]:
        for base in kind.__mro__:
            for member in vars(base).values():
                if type(member) is FunctionType and member.__name__ != "__init__":
                    yield from self._variables(member)

    def _variables(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        library = library_of(code.co_filename)
        if library in FOUNDATIONS:
            return
        codes = [code, *(constant for constant in code.co_consts if isinstance(constant, CodeType))]
        for part in codes:
            self.names_used.update(part.co_names)
        if library is not None:
            return
        for part in codes:
            # `co_names` holds attributes too, and `self.x` has nothing to do with the script's own `x`.
            for instruction in dis.get_instructions(part):
                if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
                    yield instruction.argval, function.__globals__[instruction.argval]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield name, cell.cell_contents


def _filled_by_a_fetch(kind: type) -> set[str]:
    """The names of the containers that `__getitem__` stores items in, itself or through the class's other methods."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    filled: set[str] = set()
    pending = ["__getitem__"]
    while pending:
        method = members.pop(pending.pop(), None)
        if type(method) is not FunctionType:
            continue
        pending += method.__code__.co_names
        filled.update(_containers_filled_by(method.__code__))
    return filled


@lru_cache(256)
def _containers_filled_by(code: CodeType) -> frozenset[str]:
    filled = set()
    instructions = list(dis.get_instructions(code))
    for container, second, third in zip(instructions, instructions[1:], instructions[2:], strict=False):
        stores = second.argval == "setdefault" or (third.opname == "STORE_SUBSCR" and _loads_one_value(second))
        if stores and container.opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
            filled.add(container.argval)
    return frozenset(filled)


def _loads_one_value(instruction: dis.Instruction) -> bool:
    """From Python 3.13 on, one instruction can load two locals, such as a container and its index."""
    return dis.stack_effect(instruction.opcode, instruction.arg) == 1


def _is_opened(kind: type) -> bool:
    """The insides of a data frame or a logger change by themselves, and mean nothing here."""
    package = str(kind.__module__).partition(".")[0]
    return issubclass(kind, Dataset) or package not in ("numpy", "pandas", "logging", "pathlib", "random", "threading")


def _mark(value: Any) -> object:
    """What differs once `value` has changed. It holds no reference to it."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        return [_mark(parameter) for parameter in islice(weights_of(value), _MAX_OBJECTS)]
    if issubclass(kind, Tensor):
        return value._cdata, None if value.is_inference() else value._version
    base: Any
    for base in (list, deque, dict, set):
        if issubclass(kind, base):
            length = base.__len__(value)
            return length, id(base.__getitem__(value, -1)) if length and base in (list, deque) else None
    if issubclass(kind, float):
        return float.__repr__(value)  # NaN would differ from itself
    if issubclass(kind, int):
        return int.__hash__(value)
    return str.__hash__(value) if issubclass(kind, str) else None


@dataclass
class _Followed:
    first: dict[int, _State] = field(default_factory=dict)  # by the dataset's id
    facts: DatasetFacts | None = None

    def look_at(self, loaders: Sequence[Any]) -> None:
        dataset = attribute_of(loaders[0], "dataset") if loaders else None
        if dataset is None:
            return
        now = _State(dataset)
        self.first = {id(dataset): self.first.get(id(dataset), now)}
        before, facts = self.first[id(dataset)].marks, self.facts or DatasetFacts()
        changed = [name[:100] for name, mark in now.marks.items() if before.get(name, mark) != mark]
        # A worker fills a cache of its own.
        changed = [name for name in changed if now.caches.isdisjoint(re.findall(r"\w+", name))]
        facts.changing = list(dict.fromkeys((*facts.changing, *changed)))[:_NAMES_KEPT]
        facts.is_unsplit_stream = issubclass(type(dataset), IterableDataset) and "get_worker_info" not in now.names_used
        self.facts = facts


@dataclass
class DatasetWatch(Collector):
    """It looks on ever rarer steps, and at the end."""

    job = "looking at the datasets"

    timeline: Timeline
    loaders: Callable[[], Sequence[Any]]
    validation_loaders: Callable[[], Sequence[Any]]
    validation_on_training_data: Callable[[], float]
    _clues: Clues = field(default_factory=Clues)
    _training: _Followed = field(default_factory=_Followed)
    _validation: _Followed = field(default_factory=_Followed)

    def batch_done(self, batch: Any) -> None:
        self.wake_at = 8 * self.timeline.steps_done
        with self.timeline.own_work():
            self._look()

    def stop(self, error: BaseException | None) -> None:
        if error is None:
            self._look()

    def _look(self) -> None:
        self._training.look_at(self.loaders())
        self._validation.look_at(self.validation_loaders())
        self._clues.validation_batch_size = stated_batch_size(self.validation_loaders()) or 0

    def section(self, times: Report) -> Section:
        self._clues.validation_on_training_data = self.validation_on_training_data()
        facts = {"settings.dataset": self._training.facts, "settings.val_dataset": self._validation.facts}
        return facts | self._clues.as_section()
