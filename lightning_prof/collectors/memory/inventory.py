"""Takes stock of all that can hold memory, and follows each holder from one inventory to the next.

Holders are found in the model, callbacks, datasets, predictions, figures and variables.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from traceback import walk_tb
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from lightning_prof._inert import weights_of
from lightning_prof.analysis import thresholds
from lightning_prof.collectors.base import Model
from lightning_prof.collectors.memory.figures import OpenFigures
from lightning_prof.collectors.memory.footprints import GRAPH_NODES_PER_HOLDER, Footprint, Walk
from lightning_prof.collectors.memory.objects import ObjectReader, Scope, users_scopes
from lightning_prof.collectors.memory.places import Variable
from lightning_prof.report.lines import Place
from lightning_prof.tensors.storages import ByteCount

_INVENTORIES_KEPT = 5
_NOT_HOLDERS = (type(None), int, float, ModuleType)
_PLAIN_DATASETS = (list, tuple, dict, Tensor)
_CACHE_NAME = re.compile(r"cache|memo(?!ry)|replay|buffer", re.IGNORECASE)


class Root(NamedTuple):
    """Where a chain of attributes begins."""

    name: str
    kind: str  # as `Holder.kind`
    function: str | None = None  # that it is a local of


@dataclass
class Inventory:
    """The memory that each root held at one step."""

    step: int
    footprints: dict[Root, Footprint] = field(default_factory=dict)
    variables: dict[Root, list[Variable]] = field(default_factory=dict)  # all the names that a root goes by
    files: set[str] = field(default_factory=set)  # the user's code
    figures_opened_at: Place | None = None

    def total(self, on_gpu: bool) -> float:
        if on_gpu:
            return sum(footprint.gpu_bytes for footprint in self.footprints.values())
        return sum(footprint.bytes - footprint.gpu_bytes for footprint in self.footprints.values())

    def add(self, root: Root, footprint: Footprint) -> Root:
        """File `footprint`, and return its key. Two callbacks of one class, say, are told apart by a number."""
        name = root.name
        number = 1
        while root in self.footprints:
            number += 1
            root = root._replace(name=f"{name} ({number})")
        self.footprints[root] = footprint
        return root


class Inventories:
    """Takes the inventories of one run."""

    def __init__(
        self, model: Model, user_paths: Callable[[], tuple[str, ...]], predictions: Callable[[], Sequence[Any]]
    ) -> None:
        self.taken: list[Inventory] = []  # the first, and the latest few
        self._model = model
        self._user_paths = user_paths
        self._predictions = predictions
        self._training_thread = threading.get_ident()
        self._figures = OpenFigures(user_paths)

    def record(self, step: int) -> None:
        """Take an inventory and keep it. Call this on the training thread, whose locals no other can read safely."""
        taken = [*self.taken, self.take(step)]
        if len(taken) > _INVENTORIES_KEPT:
            del taken[1]
        self.taken = taken
        self._figures.watch()

    def found_no_owner_of(self, added_bytes: int) -> bool:
        """Whether no root has gained a part of that between the latest two inventories, nor any graphs or figures."""
        if len(self.taken) < 2:
            return False
        earlier, latest = self.taken[-2:]
        for root, now in latest.footprints.items():
            then = earlier.footprints.get(root) or Footprint()
            if now.bytes - then.bytes >= thresholds.LEAST_SHARE_OF_A_LEAK * added_bytes:
                return False
            if now.graph_nodes > then.graph_nodes or (root.kind == "figures" and now.items > then.items):
                return False
        return True

    def close(self) -> None:
        self._figures.stop_watching()

    def take(self, step: int, error: BaseException | None = None) -> Inventory:
        """Measure every root but the model's parameters. Its buffers can grow, as a queue of features does.

        After an `error`, the locals of the functions in its traceback are roots too.
        """
        modules = self._model.modules()
        reader = ObjectReader(self._user_paths())
        counted = ByteCount()  # what it has met once is left out from then on
        counted.of(self._model.parameters())
        for module in modules:
            counted.of(weights_of(module))
        known = {id(value): value for value in (*modules, *self._model.helpers()) if value is not None}
        left = [] if error is None else [frame for frame, _ in walk_tb(error.__traceback__)]
        scopes = users_scopes(reader.is_users, {type(value).__module__ for value in known.values()}, left)
        # A global goes by its own name, even where an object such as IPython's shell leads to all of them.
        namespaces = [scope.namespace for scope in scopes]
        walk = Walk(counted, reader, [*known.values(), *namespaces], threading.get_ident() == self._training_thread)

        inventory = Inventory(step, files={scope.file for scope in scopes})
        roots: dict[int, Root] = {}  # by the id of the object
        for value in known.values():
            name = "the dataset" if type(value) in _PLAIN_DATASETS else type(value).__name__
            roots[id(value)] = inventory.add(Root(name, "attribute"), walk.measure(value))
        predictions = self._predictions()
        if predictions:
            inventory.add(Root("the predictions that Lightning keeps", "predictions"), walk.measure(predictions))
        inventory.add(Root("matplotlib's open figures", "figures"), self._figures.measure(walk))
        inventory.figures_opened_at = self._figures.place()
        for scope in scopes:
            for root, variable, value in _variables(scope, reader):
                if not walk.has_seen(value):
                    footprint = walk.measure(value)
                    if footprint.of_class is not None:
                        roots[id(value)] = inventory.add(root, footprint)
                if id(value) in roots:
                    inventory.variables.setdefault(roots[id(value)], []).append(variable)
        return inventory


def _variables(scope: Scope, reader: ObjectReader) -> Iterator[tuple[Root, Variable, Any]]:
    """Each variable that could hold memory: how the report names it, how the source does, and its value."""
    for name, value in scope.variables.items():
        if issubclass(type(value), _NOT_HOLDERS):
            continue
        if not scope.is_function:
            yield Root(f"{scope.name}.{name}", "global"), Variable(name, scope.file, module=scope.name), value
            continue
        # A library's name for the user's callback says less than its class does.
        if name == "self" or (scope.is_installed and reader.is_users_class(type(value))):
            root = Root(type(value).__name__, "attribute")
        else:
            root = Root(name, "local", scope.name)
        yield root, Variable(name, scope.file, function=scope.name), value


@dataclass(frozen=True)
class Track:
    """One object, as each inventory found it."""

    name: str
    root: Root
    readings: tuple[Footprint, ...]
    first_step: int
    inventory: Inventory  # the last that had its root
    variables: tuple[Variable, ...]
    files: frozenset[str] = frozenset()
    is_item: bool = False  # of a list or a dict, which is named in its place
    is_unnamed: bool = False  # inside an iterator or the like, where the source has no way to name it
    is_in_dataset: bool = False

    @property
    def last(self) -> Footprint:
        return self.readings[-1]

    @property
    def steps(self) -> int:
        return self.inventory.step - self.first_step

    @property
    def kind(self) -> str:
        """What sort of holder it is, as `Holder.kind`."""
        facts = self.last.of_class
        if self.root.kind in ("predictions", "figures") or facts is None:
            return self.root.kind
        if facts.is_metric:
            return "metric"
        if facts.is_cached_function:
            return "cache"
        if facts.names[0] == "cycle":
            return "cycle"
        if "Queue" in facts.names or "SimpleQueue" in facts.names:
            return "queue"
        if self.is_in_dataset and facts.base is dict:
            return "cache"
        if _CACHE_NAME.search(".".join(self.name.split(".")[-2:])):  # its own name, or that of what holds it
            return "cache"
        return self.root.kind

    @property
    def is_nameable(self) -> bool:
        """An item is not, and its container is named in its place, unless its kind has a remedy of its own."""
        return not self.is_item or self.kind in ("metric", "cycle")

    def added(self, amount: Callable[[Footprint], float]) -> float:
        """How much it grew by, if it did so more than once: data that was loaded late is no leak."""
        amounts = [amount(reading) for reading in self.readings]
        rises = sum(after > before for before, after in pairwise(amounts))
        if rises < min(2, len(amounts) - 1):
            return 0.0
        return amounts[-1] - amounts[0]

    def keeps_graphs(self) -> bool:
        """Whether it keeps more and more autograd graphs alive."""
        nodes = self.last.graph_nodes
        is_at_limit = nodes >= GRAPH_NODES_PER_HOLDER  # the count stops there, so no rise would show
        if not is_at_limit and self.added(lambda footprint: footprint.graph_nodes) <= 0:
            return False
        return nodes - 2 * self.readings[0].graph_nodes > min(self.steps / 2, GRAPH_NODES_PER_HOLDER / 4)

    def parts(self) -> Iterator["Track"]:
        """A track for each of its attributes or items that is large enough to name."""
        facts = self.last.of_class
        if facts is None or self.kind in ("metric", "predictions", "cycle", "queue"):
            return
        name = self.name
        if self.is_item and facts.base is None and facts.files:
            name = facts.names[0]  # an object in a list is better known by its class than by its index
        root = self.root if name == self.name else Root(name, "attribute")
        inside = replace(self, root=root, files=self.files | facts.files, is_in_dataset="Dataset" in facts.names)
        holds_items = facts.base is not None or "ModuleDict" in facts.names or "ModuleList" in facts.names
        classes = facts.names
        if "type" in facts.names:  # it is a class itself, so these are class variables
            classes = (name.rpartition(".")[2],)
        for label in self.last.parts:
            readings = tuple(reading.parts.get(label) or Footprint() for reading in self.readings)
            part = replace(inside, readings=readings)
            if label == ".__class__":
                yield replace(part, name=name, is_item=False, variables=())
            elif label.startswith("<") or (self.is_unnamed and not facts.files):
                yield replace(part, name=name, is_item=True, is_unnamed=True)
            elif holds_items:
                yield replace(part, name=name + label, is_item=facts.base is not None)
            else:
                variables = (Variable(label[1:], classes=classes),)
                yield replace(part, name=name + label, is_item=False, is_unnamed=False, variables=variables)

    def label(self) -> str:
        return f"{self.name} in {self.root.function}()" if self.root.function else self.name


def tracks_of(inventories: Sequence[Inventory]) -> list[Track]:
    """A track for each root.

    One that is gone, such as a local of a function that has returned, ends where it was last seen.
    """
    last_seen = {}
    for index, inventory in enumerate(inventories):
        for root in inventory.footprints:
            last_seen[root] = index
    tracks = []
    for root, end in last_seen.items():
        readings = tuple(inventory.footprints.get(root) or Footprint() for inventory in inventories[: end + 1])
        variables: set[Variable] = set()
        for inventory in inventories:
            variables.update(inventory.variables.get(root, ()))
        tracks.append(Track(root.name, root, readings, inventories[0].step, inventories[end], tuple(variables)))
    return tracks


def innermost(track: Track, amount: Callable[[Track], float], least: float) -> list[Track]:
    """The innermost things with a name that account for most of the track's `amount`, each with more than `least`."""
    if amount(track) <= least:
        return []
    inner = []
    for part in track.parts():
        inner += innermost(part, amount, least)
    if sum(map(amount, inner)) >= amount(track) / 2:
        return inner
    return [track] if track.is_nameable else inner
