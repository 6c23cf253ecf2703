"""The phases that a run has met, and where a name is filed."""

from lightning_prof._errors import Guard
from lightning_prof._phases import OWN_WORK, TOP_LEVEL, outside_steps, top_of
from lightning_prof._secrets import masked_text

MAX_PHASES = 512
MAX_PATH_LENGTH = 300


class Node:
    """One phase. Its seconds live in rows, at `index`."""

    __slots__ = ("calls", "index", "parent", "path")

    def __init__(self, path: str, index: int, parent: "Node | None") -> None:
        self.path = path
        self.index = index
        self.parent = parent
        self.calls = 0


class PhaseTree:
    def __init__(self, stage: str, guard: Guard) -> None:
        self.stage = stage
        self._guard = guard
        self._outside_steps = outside_steps(stage)
        self.nodes: list[Node] = []  # parents come before their children
        self.in_step: list[bool] = []
        self.by_path: dict[str, Node] = {}
        for name in TOP_LEVEL:
            self._add(name, None)

    def resolve(self, name: str, opened_in: Node, automatic: bool) -> Node:
        """The phase for `name`. Past the limits, it is the deepest ancestor that exists.

        A user's name is masked here, because traces and NVTX ranges take it as it is.
        """
        if not automatic:
            name = masked_text(name)
        segments = name.split("/")
        node = self.by_path[segments.pop(0)] if segments[0] in TOP_LEVEL else opened_in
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

    def _add(self, path: str, parent: Node | None) -> None:
        self.in_step.append(top_of(path) not in self._outside_steps and path != OWN_WORK)
        self.by_path[path] = Node(path, len(self.nodes), parent)
        self.nodes.append(self.by_path[path])

    def _warn_of_limit(self, name: str, parent: Node) -> None:
        self._guard.warn(
            "phase limits",
            f"phase {name[:60]!r} is past the limit of {MAX_PHASES} phases or {MAX_PATH_LENGTH} "
            f"characters a path, so its time stays in {parent.path[:60]!r}. Keep step numbers and ids out of phase "
            "names, and pop each push.",
        )
