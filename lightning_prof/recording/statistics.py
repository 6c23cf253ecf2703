"""Statistics of a run of any length, in bounded memory."""

import math
from collections import Counter
from dataclasses import dataclass, field

from lightning_prof.recording.tree import plus

_EXACT_UP_TO = 2048
_BINS_PER_E = 200  # a bin is 0.5% wide, so its middle is within 0.25% of every value in it
_SHORTEST_S = 1e-9
MAX_STRETCHES = 256


class Distribution:
    """The mean, extremes and percentiles of any number of durations."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self.min = math.inf
        self.max = 0.0
        self._exact: list[float] = []
        self._bins: Counter[int] = Counter()

    def extend(self, durations: list[float]) -> None:
        self.count += len(durations)
        self.total += sum(durations)
        self.min = min(self.min, *durations)
        self.max = max(self.max, *durations)
        self._exact += durations
        if self.count > _EXACT_UP_TO:
            self._bins.update([round(math.log(seconds + _SHORTEST_S) * _BINS_PER_E) for seconds in self._exact])
            self._exact = []

    def _values(self) -> list[tuple[float, int]]:
        """Each value and how often it came, ascending."""
        if self.count <= _EXACT_UP_TO:
            return [(value, 1) for value in sorted(self._exact)]
        return [
            (min(max(math.exp(key / _BINS_PER_E), self.min), self.max), count)
            for key, count in sorted(self._bins.items())
        ]

    def percentiles(self, *percents: float) -> list[float]:
        """Interpolated between neighbours, as numpy does by default. There must be at least one value."""
        values = self._values()

        def at(rank: int) -> float:
            for value, count in values:
                rank -= count
                if rank < 0:
                    return value
            return self.max

        ranks = [percent / 100 * (self.count - 1) for percent in percents]
        return [at(int(rank)) + (at(int(rank) + 1) - at(int(rank))) * (rank % 1) for rank in ranks]

    def above(self, threshold: float) -> tuple[int, float]:
        """How many values are above `threshold`, and their sum."""
        slow = [(value, count) for value, count in self._values() if value > threshold]
        return sum(count for _, count in slow), sum(value * count for value, count in slow)


@dataclass(slots=True)
class Stretch:
    """`count` steps or iterations, of which `last` is the final one's number."""

    last: int = -1
    count: int = 0
    steps: int = 0  # the timed ones, which the next three figures are of
    step_s: float = 0.0
    samples: int = 0
    slowest_s: float = 0.0
    untimed_steps: int = 0
    row: list[float] = field(default_factory=list)

    def followed_by(self, later: "Stretch") -> "Stretch":
        return Stretch(
            later.last if later.count else self.last,
            self.count + later.count,
            self.steps + later.steps,
            self.step_s + later.step_s,
            self.samples + later.samples,
            max(self.slowest_s, later.slowest_s),
            self.untimed_steps + later.untimed_steps,
            plus(self.row, later.row),
        )


class Series:
    """A run cut into equal stretches, which grow so that their number stays bounded.

    When the stretches are too many, neighbours merge and `length` doubles.
    """

    def __init__(self) -> None:
        self.length = 1
        self.room = 1  # how much `count` the open stretch lacks
        self._whole: list[Stretch] = []
        self._open: Stretch | None = None

    def add(self, stretch: Stretch) -> None:
        """`stretch` must fit in `room`."""
        self.room -= stretch.count
        self._open = stretch if self._open is None else self._open.followed_by(stretch)
        if self.room:
            return
        self._whole.append(self._open)
        if len(self._whole) == MAX_STRETCHES:
            self._whole = list(map(Stretch.followed_by, self._whole[::2], self._whole[1::2]))
            self.length *= 2
        self._open, self.room = None, self.length

    def stretches(self) -> list[Stretch]:
        return [*self._whole, self._open] if self._open is not None and self._open.count else self._whole
