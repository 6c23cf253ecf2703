"""Arithmetic on many spans of time at once."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
NONE = -1  # in an array of positions
_FIRST, _LAST = -(2**63), 2**63 - 1


def take(values: Array, positions: Array) -> Array:
    """`values[positions]`, with NONE where the position is."""
    taken = np.full(len(positions), NONE)
    found = positions != NONE
    taken[found] = values[positions[found]]
    return taken


def find(wanted: Array, keys: Array, values: Array) -> Array:
    """For each wanted key, the value at its first place in `keys`, or NONE."""
    order = np.argsort(keys, kind="stable")
    places = np.searchsorted(keys[order], wanted)
    places[places == len(keys)] = NONE
    places = take(order, places)
    is_found = (take(keys, places) == wanted) & (wanted != NONE)
    return take(values, np.where(is_found, places, NONE))


def totals(amounts: Array, *keys: Array) -> dict[tuple[int, ...], tuple[int, int]]:
    """For each combination of keys, how often it occurs and the sum of its amounts."""
    if not len(amounts):
        return {}
    if np.abs(amounts).sum(dtype=float) > _LAST / 2:  # absurd times would overflow 64 bits, unlike Python's ints
        amounts = amounts.astype(object)
    order = np.lexsort(keys)
    is_new = np.r_[True, np.any([np.diff(key[order]) != 0 for key in keys], axis=0)]
    firsts = np.flatnonzero(is_new)
    combinations = zip(*(key[order[firsts]].tolist() for key in keys), strict=True)
    counts = np.diff(firsts, append=len(order))
    sums = np.add.reduceat(amounts[order], firsts)
    return dict(zip(combinations, zip(counts.tolist(), sums.tolist(), strict=True), strict=True))


def grouped(values: Array, keys: Array) -> dict[int, Array]:
    """For each key in ascending order, the values that have it, in their own order."""
    if not len(values):
        return {}
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    firsts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    return dict(zip(keys[firsts].tolist(), np.split(values[order], firsts[1:]), strict=True))


@dataclass
class Spans:
    """Spans that do not overlap, in order."""

    start: Array
    end: Array

    @classmethod
    def union(cls, start: Array, end: Array) -> "Spans":
        if not len(start):
            return cls(start, end)
        start, end = np.sort(start), np.sort(end)
        is_gap = start[1:] > end[:-1]
        return cls(start[np.r_[True, is_gap]], end[np.r_[is_gap, True]])

    def __getitem__(self, which: Array) -> "Spans":
        return Spans(self.start[which], self.end[which])

    @property
    def total(self) -> int:
        return int((self.end - self.start).sum())

    def within(self, start: Array, end: Array) -> Array:
        """How much they cover of each of the given spans."""
        covered: Array = self._before(end) - self._before(start)
        return covered

    def outside(self, other: "Spans") -> int:
        """How much of them `other` leaves uncovered."""
        return self.total - int(other.within(self.start, self.end).sum())

    def _before(self, times: Array) -> Array:
        """How much they cover before each of `times`."""
        begun = np.searchsorted(self.start, times, "right")
        latest_end = np.r_[0, self.end][begun]
        whole = np.r_[0, np.cumsum(self.end - self.start)][begun]
        return np.where(begun > 0, whole - np.maximum(latest_end - times, 0), 0)


class Nesting:
    """Which of some nested spans is the innermost at each time. `owners[i]` is that from `edges[i]` to the next."""

    def __init__(self, labels: Array, start: Array, end: Array) -> None:
        order = np.lexsort((-end, start))
        edges = array("q", [_FIRST])
        owners = array("i", [NONE])
        parents = array("i")
        open_labels = [NONE]
        open_ends = [_LAST]

        def close(latest: int) -> None:
            open_labels.pop()
            edges.append(min(open_ends.pop(), latest))
            owners.append(open_labels[-1])

        for label, begins, ends in zip(labels[order].data, start[order].data, end[order].data, strict=True):
            # Rounded times make neighbours overlap a little, so a span is inside another only if most of it is.
            while 2 * open_ends[-1] <= begins + ends:
                close(begins)
            parents.append(open_labels[-1])
            edges.append(begins)
            owners.append(label)
            open_labels.append(label)
            open_ends.append(min(ends, open_ends[-1]))
        while len(open_labels) > 1:
            close(_LAST)
        self.edges = np.asarray(edges)
        self.owners = np.asarray(owners)
        self.parents = np.empty(len(labels), np.int32)  # in the order of `labels`
        self.parents[order] = parents

    def at(self, times: Array) -> Array:
        owners: Array = self.owners[np.searchsorted(self.edges, times, "right") - 1]
        return owners

    def stretches(self) -> tuple[Array, Array]:
        """The owner and the length of each stretch that has an owner."""
        owned = np.flatnonzero(self.owners != NONE)
        return self.owners[owned], self.edges[owned + 1] - self.edges[owned]
