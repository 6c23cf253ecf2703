"""The phases that a run has met, where a name is filed, and the phases that are open on a thread.

A *row* holds the self seconds of each phase, by the phase's index. An older row may be shorter.
"""

from itertools import zip_longest
from operator import add, attrgetter
from typing import Protocol

from lightning_prof._errors import Guard
from lightning_prof._phases import EVALUATION, OWN_WORK, TOP_LEVEL, is_collection, leaf_of, outside_steps, top_of
from lightning_prof._secrets import masked_text

MAX_PHASES = 512
MAX_PATH_LENGTH = 300
_calls_of = attrgetter("calls")


class Node:
    """One phase. Its seconds live in rows, at `index`."""

    __slots__ = ("calls", "index", "is_marked", "is_sampled", "parent", "path", "top", "variance")

    def __init__(self, path: str, index: int, parent: "Node | None") -> None:
        self.path = path
        self.top = top_of(path)
        self.index = index
        self.parent = parent
        self.calls = 0
        self.is_marked = False  # by the user
        self.is_sampled = False  # whether some of its seconds are estimated
        self.variance = 0.0  # of its total, from those estimates

    def with_parents(self) -> set["Node"]:
        return {self} if self.parent is None else {self, *self.parent.with_parents()}


class PhaseTree:
    """The phases that a run has met, in a tree of bounded size."""

    def __init__(self, stage: str, guard: Guard) -> None:
        self.stage = stage
        self._guard = guard
        self._outside_steps = outside_steps(stage)
        self.nodes: list[Node] = []  # parents come before their children
        self.in_step: list[bool] = []
        self.in_collection: list[bool] = []
        self.by_path: dict[str, Node] = {}
        self._collecting: list[Node] = []
        for name in TOP_LEVEL:
            self._add(name, None)

    def resolve(self, name: str, opened_in: Node, automatic: bool) -> Node:
        """The phase for `name`. Past the limits, it is the deepest ancestor that exists.

        A user's name is masked here, because traces and NVTX ranges take it as it is.
        """
        if not automatic:
            name = masked_text(name)
        segments = name.split("/")
        # A user's phase("inference") is an ordinary name, as for a policy's calls inside a rollout.
        is_top_level = segments[0] in TOP_LEVEL and (automatic or segments[0] != "inference")
        node = self.by_path[segments.pop(0)] if is_top_level else opened_in
        for segment in segments:
            path = f"{node.path}/{segment}"
            if path not in self.by_path:
                if not automatic and (len(self.nodes) >= MAX_PHASES or len(path) > MAX_PATH_LENGTH):
                    self._warn_of_limit(name, node)
                    return node
                self._add(path, node)
            node = self.by_path[path]
        return node

    def with_children(self, row: list[float]) -> dict[str, float]:
        """Each phase's total, from a row of self times."""
        totals = row + [0.0] * (len(self.nodes) - len(row))
        nodes = self.nodes[: len(totals)]
        for node in reversed(nodes):
            if node.parent is not None:
                totals[node.parent.index] += totals[node.index]
        return {node.path: totals[node.index] for node in nodes}

    def collection_calls(self) -> int:
        """They leave out the policy's, so that a rollout is as long whether it explores at random or not."""
        return sum(map(_calls_of, self._collecting))

    def calls(self) -> list[int]:
        """Each phase's, by its index."""
        return list(map(_calls_of, self.nodes))

    def _add(self, path: str, parent: Node | None) -> None:
        self.in_step.append(top_of(path) not in self._outside_steps and path != OWN_WORK)
        self.in_collection.append(is_collection(path))
        self.by_path[path] = Node(path, len(self.nodes), parent)
        self.nodes.append(self.by_path[path])
        if is_collection(path) and leaf_of(path) != "policy":
            self._collecting.append(self.by_path[path])

    def _warn_of_limit(self, name: str, parent: Node) -> None:
        self._guard.warn(
            "phase limits",
            f"phase {name[:60]!r} is past the limit of {MAX_PHASES} phases or {MAX_PATH_LENGTH} "
            f"characters a path, so its time stays in {parent.path[:60]!r}. Keep step numbers and ids out of phase "
            "names, and pop each push.",
        )


class Opener(Protocol):
    """What opens a phase: a `with` block, a `range_push` or one of the loop's own actions."""

    name: str
    automatic: bool
    pushed: bool
    floating: bool  # it need not nest with the user's phases, as a plain loop's `forward` does not
    ignores: frozenset[str]  # the names of hooks that have nothing to tell inside it

    def name_inside(self, node: Node) -> str: ...


class Frame:
    """An open phase, and the one that it interrupted. Frames are kept, so a loop finds each of its own in one step."""

    __slots__ = (
        "depth",
        "evaluation",
        "excess",
        "ignores",
        "index",
        "inner",
        "is_call",
        "is_marked",
        "node",
        "opener",
        "outer",
    )

    def __init__(self, node: Node, opener: Opener | None = None, outer: "Frame | None" = None) -> None:
        self.node = node
        self.index = node.index
        self.opener = opener
        self.outer = outer or self
        self.depth: int = outer.depth + 1 if outer else 0
        # The evaluation that this is part of. A hook inside one has a path of its own, which does not say so.
        self.evaluation: str | None = outer.evaluation if outer else None
        if node.top in EVALUATION:
            self.evaluation = node.top
        self.ignores: frozenset[str] = frozenset() if opener is None else opener.ignores
        self.is_marked = opener is not None and not opener.automatic  # by the user
        self.is_call = node is not self.outer.node  # a phase that is opened inside itself goes on
        self.inner: dict[Opener, Frame] = {}
        self.excess = 0  # a frame with no opener stands for all the phases opened past `MAX_DEPTH`


def plus(*rows: list[float]) -> list[float]:
    if len(rows) == 2 and len(rows[0]) == len(rows[1]):  # twice as fast
        return list(map(add, *rows))
    return list(map(sum, zip_longest(*rows, fillvalue=0.0)))


def minus(first: list[float], second: list[float]) -> list[float]:
    return [a - b if a > b else 0.0 for a, b in zip_longest(first, second, fillvalue=0.0)]
