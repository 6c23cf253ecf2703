"""A run cut into equal stretches, which grow so that their number stays bounded."""

from dataclasses import dataclass, field

from lightning_prof.recording.rows import plus

MAX_STRETCHES = 256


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
    """When the stretches are too many, neighbours merge and `length` doubles."""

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
