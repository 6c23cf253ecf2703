"""The table of a trace's layers, with repeated blocks folded."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from lightning_prof._units import amount, duration, size
from lightning_prof.render.table import Column, Row, Table
from lightning_prof.render.wording import window_name
from lightning_prof.report.captures import Capture, Layer

_DEEPEST = 12


@dataclass(eq=False)
class _Fold:
    """One row: a layer, or the sum of several that are built alike."""

    label: str
    depth: int
    layers: list[Layer]

    def total(self, figure: str) -> float:
        return float(sum(getattr(layer, figure) for layer in self.layers))

    @property
    def seconds(self) -> float:
        return self.total("forward_s") + self.total("backward_s")


def _leaf(layer: Layer) -> str:
    return layer.name.rpartition(".")[2]


def _folds(siblings: list[Layer], children: dict[str, list[Layer]], depth: int) -> Iterator[_Fold]:
    """`siblings` are the children of all the layers in the row above."""
    by_name: dict[str, list[Layer]] = defaultdict(list)
    for layer in siblings:
        by_name[_leaf(layer)].append(layer)

    def build(name: str) -> object:
        """Numbered neighbours of one class and size are repeats."""
        stem, layer = name.rstrip("0123456789"), by_name[name][0]
        return name if stem == name else (stem, layer.type, layer.parameters)

    for _, run in groupby(by_name, build):
        first, *rest = names = list(run)
        layers = [layer for name in names for layer in by_name[name]]
        kind = layers[0].type
        label = f"{first}-{rest[-1]} ({len(names)} × {kind})" if rest else f"{first} ({kind})" if first else kind
        yield _Fold(label, depth, layers)
        if depth < _DEEPEST:
            yield from _folds([child for layer in layers for child in children[layer.name]], children, depth + 1)


def layer_table(capture: Capture, limit: int) -> Table[_Fold]:
    """The `limit` rows with the most time, in the model's order."""
    by_name = {layer.name: layer for layer in capture.layers}  # a repeated name would multiply the rows below it
    children: dict[str, list[Layer]] = defaultdict(list)
    roots: list[Layer] = []
    for layer in by_name.values():
        parent = layer.name.rpartition(".")[0]
        (children[parent] if layer.name and parent in by_name else roots).append(layer)
    folds = list(_folds(roots, children, 0))
    shown = set(sorted(folds, key=lambda fold: -fold.seconds)[:limit])  # a parent never has less than its child
    heading = f"layers, a step's {'device' if capture.gpu else 'host'} time in {window_name(capture)}"
    columns: list[Column[_Fold]] = [
        Column("name", heading, lambda fold: fold.label),
        Column("forward_s", "forward", lambda fold: fold.total("forward_s"), duration),
        Column("backward_s", "backward", lambda fold: fold.total("backward_s"), duration),
        Column("parameters", "params", lambda fold: fold.total("parameters"), amount),
        Column("flops", "FLOPs", lambda fold: fold.total("flops"), amount),
        Column("activation_bytes", "outputs", lambda fold: fold.total("activation_bytes"), size),
    ]
    return Table(columns, [Row(fold, depth=fold.depth) for fold in folds if fold in shown], is_nested=True)
