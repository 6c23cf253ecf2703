"""A run's peak and its history, from readings of a counter that others share."""

from typing import Generic, TypeVar

HIDES_THE_PEAK = 1.02  # an earlier peak this far above the present use
_MAX_POINTS = 256

Point = TypeVar("Point", bound=tuple[int, ...])  # a step, then the values read at it


class RunningPeak:
    """The highest value of a global high-water mark, which may predate the run and which others may reset."""

    def __init__(self, current: int, mark: int | None) -> None:
        self.was_reset = False
        self.start_anew(current, mark)

    def start_anew(self, current: int, mark: int | None) -> None:
        self.value = current
        self._mark = mark
        self._inherited: int | None = None  # a mark from before the run, for as long as it hides the run's own
        if mark is not None and mark > HIDES_THE_PEAK * current:
            self._inherited = mark

    @property
    def is_exact(self) -> bool:
        """False while an earlier, higher peak hides this run's, and `value` is only the highest reading."""
        return self._mark is not None and self._inherited is None

    def update(self, current: int, mark: int | None) -> None:
        if mark is not None and self._mark is not None:
            if mark < 0.99 * self._mark:  # Linux's mark is approximate, and can slip back a little
                self.was_reset = True
            if self._inherited is not None and not 0.99 * self._inherited <= mark <= 1.01 * self._inherited:
                self._inherited = None
        self._mark = mark
        self.value = max(self.value, current)
        if mark is not None and self._inherited is None:
            self.value = max(self.value, mark)

    def expect_reset(self) -> None:
        """Call after a reset of our own."""
        self._inherited = None
        self._mark = 0


class Readings(Generic[Point]):
    """Readings by step. When they are too many, the ones that are closest together go."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._spacing = 1

    def add(self, point: Point) -> None:
        points = self.points
        if len(points) > 1 and points[-1][0] - points[-2][0] < self._spacing:
            points[-1] = point
            return
        points.append(point)
        if len(points) > _MAX_POINTS:
            self._spacing = max(2 * self._spacing, 2 * point[0] // _MAX_POINTS)
            last_of_each_interval = {kept[0] // self._spacing: kept for kept in points}
            self.points = list(last_of_each_interval.values())
