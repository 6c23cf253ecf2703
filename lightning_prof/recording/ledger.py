"""Sums the spans of a run on one timeline, in memory that does not grow with the run's length.

A *span* is the time between two cuts: a step, or a gap between steps. Its *row* holds the self seconds of each phase.
The host and the device each fill a ledger from the same spans.
"""

import heapq
from dataclasses import dataclass
from itertools import compress, zip_longest
from operator import add

from lightning_prof.recording.distribution import Distribution
from lightning_prof.recording.tree import PhaseTree

MAX_READINGS = 256
KEPT_STEPS = 200
_SUMMED_AT_ONCE = 64  # between steps the caches are cold, so summing in batches is several times cheaper


@dataclass(slots=True)
class Span:
    step: int | None = None  # None for a gap, and for a step that did not finish its batch
    logger_step: int | None = None
    epoch: int | None = None
    warmup: bool = False
    captured: bool = False
    completes_epoch: bool = False
    samples: int = 0
    tokens: int = 0
    gc_s: float = 0.0
    # The watchdog's sightings, by the phase's index and the user's (file, line, function), if any.
    places: dict[tuple[int, tuple[str, int, str] | None], int] | None = None


@dataclass(slots=True)
class Work:
    """Running totals of some kind of step."""

    steps: int = 0
    step_s: float = 0.0
    samples: int = 0
    tokens: int = 0

    def copy(self) -> "Work":
        return Work(self.steps, self.step_s, self.samples, self.tokens)

    def since(self, earlier: "Work") -> "Work":
        return Work(
            self.steps - earlier.steps,
            self.step_s - earlier.step_s,
            self.samples - earlier.samples,
            self.tokens - earlier.tokens,
        )


@dataclass(slots=True)
class Reading:
    """The ledger's totals at the end of a step or an iteration. The difference of two describes the time between."""

    last: int  # the step or epoch that had just ended
    count: int  # timed steps, or iterations, so far
    row: list[float]
    work: Work
    slowest_s: float = 0.0  # since the reading before
    untimed_steps: int = 0


class Readings:
    """Evenly spaced readings: when they are too many, every other one goes and the spacing doubles."""

    def __init__(self) -> None:
        self.kept: list[Reading] = []
        self.spacing = 1

    def add(self, reading: Reading) -> None:
        self.kept.append(reading)
        if len(self.kept) == MAX_READINGS:
            pairs = zip(self.kept[::2], self.kept[1::2], strict=True)
            for first, second in pairs:
                second.slowest_s = max(first.slowest_s, second.slowest_s)
            self.kept = self.kept[1::2]
            self.spacing *= 2


def plus(*rows: list[float]) -> list[float]:
    if len(rows) == 2 and len(rows[0]) == len(rows[1]):  # twice as fast
        return list(map(add, *rows))
    return list(map(sum, zip_longest(*rows, fillvalue=0.0)))


def minus(first: list[float], second: list[float]) -> list[float]:
    return [max(a - b, 0.0) for a, b in zip_longest(first, second, fillvalue=0.0)]


class Ledger:
    """Takes spans one at a time, and sums them in batches. Read it through `summed()`."""

    def __init__(self, tree: PhaseTree) -> None:
        self._tree = tree
        self.steady: list[float] = []  # rows are replaced, never changed, so readings can share them
        self.disturbed: list[float] = []  # the step time of warm-up, and all that a capture slowed
        self.timed = Work()
        self.untimed = Work()
        self.warmup_steps = 0
        self.gc_s = 0.0
        self.step_times = Distribution()
        self.slowest: list[tuple[float, int, Span, list[float]]] = []  # a heap
        self.blocks = Readings()
        self.iterations = Iterations()
        self._last_timed_step = -1
        self._slowest_in_block = 0.0
        self._unsummed: list[tuple[Span, list[float]]] = []

    def add(self, span: Span, row: list[float]) -> None:
        self._unsummed.append((span, row))
        if len(self._unsummed) >= _SUMMED_AT_ONCE:
            self.summed()

    def summed(self) -> "Ledger":
        spans, self._unsummed = self._unsummed, []
        timed: list[tuple[int, Span, list[float]]] = []
        for span, row in spans:
            if span.epoch != self.iterations.epoch:
                self._take_timed_steps(timed)
                self.iterations.turn_to(span.epoch, self.totals(), self.timed, self.untimed.steps)
            if span.step is None or span.warmup or span.captured:
                self._take_timed_steps(timed)
                self._add_untimed(span, row)
            else:
                timed.append((span.step, span, row))
            if span.completes_epoch:
                self.iterations.complete = True
        self._take_timed_steps(timed)
        return self

    def totals(self) -> list[float]:
        return plus(self.steady, self.disturbed)

    def block_so_far(self) -> Reading:
        return Reading(self._last_timed_step, self.timed.steps, self.steady, self.timed.copy(), self._slowest_in_block)

    def _take_timed_steps(self, steps: list[tuple[int, Span, list[float]]]) -> None:
        """Sum `steps`, and empty the list."""
        if not steps:
            return
        durations, rows, slowest = [], [self.steady], self.slowest
        for step, span, row in steps:
            step_s = self._count(self.timed, span, row)
            durations.append(step_s)
            rows.append(row)
            self.gc_s += span.gc_s
            if len(slowest) < KEPT_STEPS:
                heapq.heappush(slowest, (step_s, -step, span, row))
            elif step_s > slowest[0][0]:
                heapq.heapreplace(slowest, (step_s, -step, span, row))
            self._last_timed_step = step
            if step_s > self._slowest_in_block:
                self._slowest_in_block = step_s
            if self.timed.steps % self.blocks.spacing == 0:
                self.steady = plus(*rows)
                self.blocks.add(self.block_so_far())
                rows, self._slowest_in_block = [self.steady], 0.0
        self.steady = plus(*rows)
        self.step_times.extend(durations)
        steps.clear()

    def _add_untimed(self, span: Span, row: list[float]) -> None:
        if span.step is not None:
            step_s = self._count(self.untimed, span, row)
            if span.warmup:
                self.warmup_steps += 1
                self.iterations.disturbed = True
                self.disturbed = plus(self.disturbed, [0.0] * self._tree.by_path["warmup"].index + [step_s])
                row = [0.0 if in_step else seconds for seconds, in_step in zip(row, self._tree.in_step, strict=False)]
        if span.captured:
            self.iterations.disturbed = True
            self.disturbed = plus(self.disturbed, row)
        else:
            self.gc_s += 0.0 if span.warmup else span.gc_s
            self.steady = plus(self.steady, row)

    def _count(self, work: Work, span: Span, row: list[float]) -> float:
        step_s = sum(compress(row, self._tree.in_step))
        work.steps += 1
        work.step_s += step_s
        work.samples += span.samples
        work.tokens += span.tokens
        return step_s


class Iterations:
    """Sums epochs, keeping apart those that are whole and undisturbed."""

    def __init__(self) -> None:
        self.epoch: int | None = None
        self.complete = False
        self.disturbed = False
        self.readings = Readings()
        self.first: Reading | None = None  # the totals before the first iteration
        self.latest: Reading | None = None
        self._sums: dict[tuple[bool, bool], tuple[int, list[float]]] = {}
        self._before: list[float] = []

    def turn_to(self, epoch: int | None, totals: list[float], timed: Work, untimed_steps: int) -> None:
        if self.epoch is not None:
            self._sums = self._sums_at(totals)
            count = sum(count for count, _ in self._sums.values())
            self.latest = Reading(self.epoch, count, totals, timed.copy(), untimed_steps=untimed_steps)
            if count % self.readings.spacing == 0:
                self.readings.add(self.latest)
        elif self.first is None and epoch is not None:
            self.first = Reading(epoch - 1, 0, totals, timed.copy())
        self.epoch, self._before = epoch, totals
        self.complete = self.disturbed = False

    def mean(self, totals: list[float]) -> tuple[int, int, list[float]]:
        """How many iterations there were, how many of them the mean is over, and the mean row."""
        sums = self._sums_at(totals)
        if not sums:
            return 0, 0, []
        count, row = sums[min(sums)]
        return sum(count for count, _ in sums.values()), count, [seconds / count for seconds in row]

    def _sums_at(self, totals: list[float]) -> dict[tuple[bool, bool], tuple[int, list[float]]]:
        if self.epoch is None:
            return self._sums
        kind = (not self.complete, self.disturbed)  # sorts the most telling kind first
        count, row = self._sums.get(kind, (0, []))
        return {**self._sums, kind: (count + 1, plus(row, minus(totals, self._before)))}
