"""Mean, extremes and percentiles of any number of durations, in bounded memory."""

import math
from collections import Counter

_EXACT_UP_TO = 2048
_BINS_PER_E = 200  # a bin is 0.5% wide, so its middle is within 0.25% of every value in it
_SHORTEST_S = 1e-9


class Distribution:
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
