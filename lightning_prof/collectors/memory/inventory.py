"""Takes stock of all that can own memory: the model, callbacks, datasets, predictions, figures and variables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple

from lightning_prof.collectors.base import Model
from lightning_prof.collectors.memory.figures import OpenFigures
from lightning_prof.collectors.memory.objects import ObjectReader
from lightning_prof.collectors.memory.owners import Owner, Walk
from lightning_prof.collectors.memory.places import Variable
from lightning_prof.collectors.memory.scopes import Scope, users_scopes
from lightning_prof.report.lines import Place
from lightning_prof.tensors.storages import ByteCount

_INVENTORIES_KEPT = 5
_NOT_OWNERS = (type(None), int, float, ModuleType)


class Root(NamedTuple):
    """Where a chain of attributes begins."""

    name: str
    kind: str  # as `Holder.kind`
    function: str | None = None  # that it is a local of


@dataclass
class Inventory:
    step: int
    owners: dict[Root, Owner] = field(default_factory=dict)
    variables: dict[Root, list[Variable]] = field(default_factory=dict)  # all the names that a root goes by
    files: set[str] = field(default_factory=set)  # the user's code
    figures_opened_at: Place | None = None

    def total(self, on_gpu: bool) -> float:
        return sum(owner.gpu_bytes if on_gpu else owner.bytes for owner in self.owners.values())

    def add(self, root: Root, owner: Owner) -> Root:
        """Two callbacks of one class, say, are told apart by a number."""
        numbered = (root._replace(name=f"{root.name} ({number})") if number > 1 else root for number in count(1))
        root = next(one for one in numbered if one not in self.owners)
        self.owners[root] = owner
        return root


class Inventories:
    def __init__(
        self, model: Model, home: Callable[[], tuple[str, ...]], predictions: Callable[[], Sequence[Any]]
    ) -> None:
        self.taken: list[Inventory] = []  # the first, and the latest few
        self._model, self._home, self._predictions = model, home, predictions
        self._figures = OpenFigures(home)

    def record(self, step: int) -> None:
        """Call this on the training thread, whose locals no other can read safely."""
        self.taken = [*self.taken[:1], *self.taken[1:][2 - _INVENTORIES_KEPT :], self.take(step)]
        self._figures.watch()

    def close(self) -> None:
        self._figures.stop_watching()

    def take(self, step: int, with_buffers: bool = True) -> Inventory:
        """The model's parameters are left out. Its buffers can grow, as a queue of features does."""
        modules, reader, counted = self._model.modules(), ObjectReader(self._home()), ByteCount()
        counted.of(tensor for module in modules for tensor in module.parameters())
        counted.of(tensor for module in modules if not with_buffers for tensor in module.buffers())
        known = {id(one): one for one in (*modules, *self._model.helpers()) if one is not None}
        scopes = users_scopes(reader.is_users, {type(one).__module__ for one in known.values()})
        # A global goes by its own name, even where an object such as IPython's shell leads to all of them.
        walk = Walk(counted, reader, [*known.values(), *(scope.namespace for scope in scopes)])
        inventory = Inventory(step)
        roots = {
            key: inventory.add(Root(type(one).__name__, "attribute"), walk.measure(one)) for key, one in known.items()
        }
        if predictions := self._predictions():
            inventory.add(Root("the predictions that Lightning keeps", "predictions"), walk.measure(predictions))
        inventory.add(Root("matplotlib's open figures", "figures"), self._figures.measure(walk))
        inventory.figures_opened_at = self._figures.place()
        inventory.files = {scope.file for scope in scopes}
        for scope in scopes:
            for root, variable, value in _variables(scope, reader):
                if not walk.has_seen(value) and (owner := walk.measure(value)).of_class is not None:
                    roots[id(value)] = inventory.add(root, owner)
                if id(value) in roots:
                    inventory.variables.setdefault(roots[id(value)], []).append(variable)
        return inventory


def _variables(scope: Scope, reader: ObjectReader) -> Iterator[tuple[Root, Variable, object]]:
    for name, value in scope.variables.items():
        if issubclass(type(value), _NOT_OWNERS):
            continue
        if not scope.is_function:
            yield Root(f"{scope.name}.{name}", "global"), Variable(name, scope.file, module=scope.name), value
        else:
            # A library's name for the user's callback says less than its class does.
            is_object = name == "self" or (scope.is_installed and reader.is_users_class(type(value)))
            root = Root(type(value).__name__, "attribute") if is_object else Root(name, "local", scope.name)
            yield root, Variable(name, scope.file, function=scope.name), value
