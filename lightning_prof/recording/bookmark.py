"""Moves time to another phase, once a plain loop has shown what that time was."""

from collections.abc import Callable

from lightning_prof._phases import is_within
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.tree import minus
from lightning_prof.report.rollouts import Generation


class Bookmark:
    """An instant in the open span. It is of no use once that span has been cut."""

    def __init__(self, recorder: Recorder, is_at_the_cut: bool = False) -> None:
        """One at the cut that has begun the span is cheap, since the rows are empty there. It takes no counts back."""
        self._recorder = recorder
        self._calls = recorder.tree.calls()
        self._counted: tuple[dict[str, float], Generation | None] | None = None
        self._rows: dict[int, list[float]] = {}  # each timeline's row as it was, by the row's id
        if not is_at_the_cut:
            if recorder.counters is not None:
                self._counted = dict(recorder.counters.seen), recorder.counters.generation
            recorder.edit_rows(self._remember)
        self._made_at = recorder.last

    def _remember(self, row: list[float]) -> None:
        self._rows[id(row)] = row[:]

    def refile(self, old: str, new: str) -> None:
        """File what `old` and the phases below it have gained since this instant under `new`."""
        tree, moves = self._recorder.tree, []
        for node in [node for node in tree.nodes if is_within(node.path, old)]:
            gained_calls = node.calls - (self._calls[node.index] if node.index < len(self._calls) else 0)
            if gained_calls or node.path == old or node in self._recorder.open_phases():
                target = tree.resolve(new + node.path.removeprefix(old), node, automatic=True)
                node.calls -= gained_calls
                if target.parent is not None:  # a top-level phase's calls are counted by whoever opens it
                    target.calls += gained_calls
                moves.append((node.index, target.index))
        self._recorder.edit_rows(self._mover(moves, len(tree.nodes)))
        targets = dict(moves)
        for phase_sample in self._recorder.phase_samples_since(self._made_at):
            phase_sample["index"] = targets.get(phase_sample["index"], phase_sample["index"])

    def take_counts_back(self) -> None:
        """Forget the environments' steps and the tokens that have been counted since this instant."""
        counters = self._recorder.counters
        if counters is not None and self._counted is not None:
            counters.seen, counters.generation = self._counted

    def _mover(self, moves: list[tuple[int, int]], length: int) -> Callable[[list[float]], None]:
        def move(row: list[float]) -> None:
            row += [0.0] * (length - len(row))
            gained = minus(row, self._rows.get(id(row), []))
            for source, target in moves:
                row[source] -= gained[source]
                row[target] += gained[source]

        return move
