"""Tells steady growth of memory from allocator warm-up and from a buffer that fills and stops."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import mean, median

_PARTS = 6
MIN_READINGS = 2 * _PARTS
_LEAST_GROWTH_BYTES = 8e6
_LEAST_LATE_SLOPE = 0.4  # of the slope over the whole run
_LEAST_SLOPE_IN_A_PART = 0.2  # of that same slope


def steady_growth(readings: Sequence[tuple[int, int]]) -> float | None:
    """Bytes a step if memory rose through the run and still rises; 0 if not; None for too few readings."""
    if len(readings) < MIN_READINGS:
        return None
    first, length = readings[0][0], readings[-1][0] - readings[0][0] + 1
    parts: dict[int, list[tuple[int, int]]] = {}
    for step, used in readings:
        parts.setdefault((step - first) * _PARTS // length, []).append((step, used))
    levels = [(median(step for step, _ in part), median(used for _, used in part)) for part in parts.values()]
    slopes = [(after[1] - before[1]) / (after[0] - before[0]) for before, after in pairwise(levels)]
    # One fall is allowed, in the middle: a garbage collection can free more than a leak took.
    if len(slopes) < 3 or sum(slope <= 0 for slope in slopes) > (len(slopes) > 3):
        return 0.0
    slope = median(slopes)
    # A last part that is level within itself is a buffer that has just filled, unless growth comes in such stairs.
    rises_within = [_slope_of_later_half(part, readings) > _LEAST_SLOPE_IN_A_PART * slope for part in parts.values()]
    has_levelled = all(rises_within[:-1]) and not rises_within[-1]
    has_slowed = slopes[-1] < _LEAST_LATE_SLOPE * max(slope, mean(slopes))
    # Memory that is filled and cleared can seem to rise, by less than it swings.
    tops = [max(used for _, used in part) for part in parts.values()]
    swing = median(top - min(used for _, used in part) for top, part in zip(tops, parts.values(), strict=True))
    # So can memory that was cleared once, but it ends no higher than it was before the fall.
    fall = next((index for index, each in enumerate(slopes) if each <= 0), None)
    has_levelled |= fall is not None and tops[-1] < max(tops[: fall + 2]) + 0.03 * slope * length
    return 0.0 if has_levelled or has_slowed or slope * length < max(_LEAST_GROWTH_BYTES, 2 * swing) else slope


def _slope_of_later_half(part: Sequence[tuple[int, int]], readings: Sequence[tuple[int, int]]) -> float:
    """It starts at the reading before that half, which lies in an earlier part if this one has only one."""
    before = max(readings.index(part[len(part) // 2]) - 1, 0)
    (start, used_then), (end, used) = readings[before], part[-1]
    return (used - used_then) / max(end - start, 1)


def sparse_steady_growth(readings: Sequence[tuple[int, int]]) -> float | None:
    """The same for few and uneven readings. They are joined by lines, unless a gap could hide a jump."""
    if len(readings) < _PARTS:
        return None
    first, length = readings[0][0], readings[-1][0] - readings[0][0]
    if any(after[0] - before[0] > length / 3 for before, after in pairwise(readings)):
        return None
    steps = {first + length * index // (4 * MIN_READINGS) for index in range(4 * MIN_READINGS)}
    joined = [
        (step, before + (after - before) * (step - start) // (end - start))
        for (start, before), (end, after) in pairwise(readings)
        for step in sorted(steps)
        if start <= step < end
    ]
    return steady_growth(joined)


def growth_over_epochs(readings: Sequence[tuple[int, int]]) -> float:
    """Bytes a step if each epoch added about as much as the others, from a reading at the end of each; 0 if not."""
    rises = [after[1] - before[1] for before, after in pairwise(readings)]
    if len(rises) < 2 or min(rises) < max(_LEAST_GROWTH_BYTES, max(rises) / 2):
        return 0.0
    return sum(rises) / (readings[-1][0] - readings[0][0])
