"""A *row* holds the self seconds of each phase, by the phase's index. An older row may be shorter."""

from itertools import zip_longest
from operator import add


def plus(*rows: list[float]) -> list[float]:
    if len(rows) == 2 and len(rows[0]) == len(rows[1]):  # twice as fast
        return list(map(add, *rows))
    return list(map(sum, zip_longest(*rows, fillvalue=0.0)))


def minus(first: list[float], second: list[float]) -> list[float]:
    return [max(a - b, 0.0) for a, b in zip_longest(first, second, fillvalue=0.0)]
