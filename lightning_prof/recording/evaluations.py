"""Counts the evaluations that no loader or hook announces."""

from lightning_prof.recording.tree import PhaseTree


class InferredEvaluations:
    """Such an evaluation is seen in pieces: blocks without gradients, and episodes.

    Pieces with neither a step nor collection between them are one call of `validation`.
    """

    def __init__(self, tree: PhaseTree) -> None:
        self._tree = tree
        self._counted_at: int | None = None  # the step of the latest evaluation, until collection ends it

    def note_piece(self, steps_done: int) -> None:
        if self._counted_at != steps_done:
            self._counted_at = steps_done
            self._tree.by_path["validation"].calls += 1

    def note_collection(self) -> None:
        self._counted_at = None

    def take_back(self) -> None:
        """The latest evaluation has a loader after all, whose pass is counted."""
        if self._counted_at is not None:
            self._counted_at = None
            self._tree.by_path["validation"].calls -= 1
