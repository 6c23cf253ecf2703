"""The phases that are open on a thread."""

from typing import Protocol

from lightning_prof._phases import EVALUATION, top_of
from lightning_prof.recording.tree import Node


class Opener(Protocol):
    """What opens a phase: a `with` block, a `range_push` or one of the loop's own actions."""

    name: str
    automatic: bool
    pushed: bool
    floating: bool  # it need not nest with the user's phases, as a plain loop's `forward` does not

    def name_inside(self, node: Node) -> str: ...


class Frame:
    """An open phase, and the one that it interrupted. Frames are kept, so a loop finds each of its own in one step."""

    __slots__ = ("depth", "evaluation", "excess", "index", "inner", "is_call", "node", "opener", "outer")

    def __init__(self, node: Node, opener: Opener | None = None, outer: "Frame | None" = None) -> None:
        self.node = node
        self.index = node.index
        self.opener = opener
        self.outer = outer or self
        self.depth: int = outer.depth + 1 if outer else 0
        # The evaluation that this is part of. A hook inside one has a path of its own, which does not say so.
        self.evaluation: str | None = outer.evaluation if outer else None
        if top_of(node.path) in EVALUATION:
            self.evaluation = top_of(node.path)
        self.is_call = node is not self.outer.node  # a phase that is opened inside itself goes on
        self.inner: dict[Opener, Frame] = {}
        self.excess = 0  # a frame with no opener stands for all the phases opened past `MAX_DEPTH`
