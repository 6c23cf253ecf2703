"""Sums the spans of a run on one timeline, in memory that does not grow with the run's length.

A *span* is the time between two cuts: a step, or a gap between steps. The host and the device each fill a
ledger from the same spans.
"""

import heapq
from collections import deque
from dataclasses import dataclass
from itertools import compress
from typing import Literal

from lightning_prof.recording.statistics import Distribution, Series, Stretch
from lightning_prof.recording.tree import PhaseTree, minus, plus
from lightning_prof.report.lines import Place

IterationUnit = Literal["epoch", "round"]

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
    ends_run: bool = False
    open_ended: bool = False  # nothing showed where this step ended, so its time in `other` is not step time
    is_unseen: bool = False  # its batch came from where the profiler cannot see, as from `itertools.cycle`'s copies
    samples: int = 0
    tokens: int = 0
    gc_s: float = 0.0
    collected_s: float = 0.0  # in rollouts, since the step before
    places: dict[tuple[str, Place], float] | None = None  # the seconds that the sampler saw, by phase and line


@dataclass(slots=True)
class Work:
    """Running totals of some kind of step."""

    steps: int = 0
    step_s: float = 0.0
    samples: int = 0
    tokens: int = 0

    def add(self, steps: int, step_s: float, samples: int, tokens: int) -> None:
        self.steps += steps
        self.step_s += step_s
        self.samples += samples
        self.tokens += tokens

    def copy(self) -> "Work":
        return Work(self.steps, self.step_s, self.samples, self.tokens)

    def since(self, earlier: "Work") -> "Work":
        return Work(
            self.steps - earlier.steps,
            self.step_s - earlier.step_s,
            self.samples - earlier.samples,
            self.tokens - earlier.tokens,
        )


class Ledger:
    """Takes spans one at a time, and sums them in batches. Read it through `summed()`."""

    def __init__(self, tree: PhaseTree, recent_steps: int = 0) -> None:
        self._tree = tree
        self.recent: deque[tuple[int, list[float]]] = deque(maxlen=recent_steps)  # timed steps, with their rows
        self.steady: list[float] = []  # rows are replaced, never changed, so they can be shared
        self.disturbed: list[float] = []  # the step time of warm-up, and all that a capture slowed
        self.timed = Work()
        self.unseen = Work()  # those of the timed steps that rates must leave out
        self.untimed = Work()
        self.warmup_steps = 0
        self.gc_s = 0.0
        self.collected_s = 0.0
        self._collected_since_step_s = 0.0
        self.step_times = Distribution()
        self.slowest: list[tuple[float, int, Span, list[float]]] = []  # a heap
        self.blocks = Series()
        self.epochs = Iterations()
        self.rounds = Rounds()
        self._unsummed: list[tuple[Span, list[float]]] = []

    def add(self, span: Span, row: list[float]) -> None:
        self._unsummed.append((span, row))
        if span.open_ended:
            other = self._tree.by_path["other"].index
            self._unsummed.append(
                (Span(epoch=span.epoch, captured=span.captured), [0.0] * other + row[other : other + 1])
            )
            row[other] = 0.0
        if len(self._unsummed) >= _SUMMED_AT_ONCE:
            self.summed()

    def summed(self) -> "Ledger":
        spans, self._unsummed = self._unsummed, []
        timed: list[tuple[Span, list[float]]] = []
        collected = [sum(compress(row, self._tree.in_collection)) for _, row in spans]
        last_turn = _last_turn_of_ordinary_rounds([span for span, _ in spans], collected)
        for index, entry in enumerate(spans):
            (span, row), collected_s = entry, collected[index]
            if span.epoch != self.epochs.number:
                self._take_timed_steps(timed)
                self.epochs.turn_to(span.epoch, self.totals(), self.timed.copy(), self.untimed.steps)
            self.collected_s += collected_s
            self._collected_since_step_s += collected_s
            if collected_s and self.rounds.may_turn():
                if index < last_turn and self.rounds.has_room():
                    self.rounds.run_on()
                else:
                    self._take_timed_steps(timed)
                    self.rounds.turn(self.totals(), self.timed.copy(), self.untimed.steps)
            if span.step is not None:
                self.rounds.add_step()
                span.collected_s, self._collected_since_step_s = self._collected_since_step_s, 0.0
            if span.step is None or span.warmup or span.captured:
                self._take_timed_steps(timed)
                self._add_untimed(span, row)
            else:
                timed.append(entry)
            if span.ends_run and self.rounds.steps:
                self._take_timed_steps(timed)
                self.rounds.turn_to(None, self.totals(), self.timed.copy(), self.untimed.steps)
            if span.completes_epoch:
                self.epochs.complete = True
        self._take_timed_steps(timed)
        return self

    def totals(self) -> list[float]:
        return plus(self.steady, self.disturbed)

    def iterations(self, unit: IterationUnit | None) -> "Iterations":
        """Without a `unit`, they are the rounds where rollouts and updates alternate, if those say more than epochs."""
        if unit is None:
            epochs, _, _ = self.epochs.mean(self.totals())
            rounds, _, _ = self.rounds.mean(self.totals())
            are_single_steps = rounds == self.timed.steps + self.untimed.steps
            is_no_gain = rounds == epochs or (are_single_steps and epochs > 1)
            unit = "epoch" if rounds < 2 or is_no_gain else "round"
        return self.rounds if unit == "round" else self.epochs

    def _take_timed_steps(self, entries: list[tuple[Span, list[float]]]) -> None:
        """Sum the steps in `entries`, and empty the list."""
        if not entries:
            return
        spans, rows = [span for span, _ in entries], [row for _, row in entries]
        entries.clear()
        in_step = self._tree.in_step
        durations = [sum(compress(row, in_step)) for row in rows]
        numbers, samples = [span.step or 0 for span in spans], [span.samples for span in spans]
        self.timed.add(len(spans), sum(durations), sum(samples), sum([span.tokens for span in spans]))
        unseen = [step_s for step_s, span in zip(durations, spans, strict=True) if span.is_unseen]
        self.unseen.add(len(unseen), sum(unseen), 0, 0)
        self.gc_s += sum([span.gc_s for span in spans])
        self.steady = plus(self.steady, *rows)
        self.step_times.extend(durations)
        if self.recent.maxlen:
            self.recent.extend(zip(numbers, rows, strict=True))

        for step_s, step, span, row in zip(durations, numbers, spans, rows, strict=True):
            if len(self.slowest) < KEPT_STEPS:
                heapq.heappush(self.slowest, (step_s, -step, span, row))
            elif step_s > self.slowest[0][0]:
                heapq.heapreplace(self.slowest, (step_s, -step, span, row))

        start = 0
        while start < len(spans):
            if self.blocks.room == 1:  # as for each of a run's first steps, which need no sums
                block = Stretch(
                    numbers[start], 1, 1, durations[start], samples[start], durations[start], 0, rows[start]
                )
            else:
                part = slice(start, start + self.blocks.room)
                times = durations[part]
                work = (len(times), len(times), sum(times), sum(samples[part]), max(times))
                block = Stretch(numbers[part][-1], *work, 0, plus(*rows[part]))
            self.blocks.add(block)
            start += block.count

    def _add_untimed(self, span: Span, row: list[float]) -> None:
        if span.step is not None:
            step_s = sum(compress(row, self._tree.in_step))
            self.untimed.add(1, step_s, span.samples, span.tokens)
            if span.warmup:
                self.warmup_steps += 1
                self.epochs.disturbed = self.rounds.disturbed = True
                self.disturbed = plus(self.disturbed, [0.0] * self._tree.by_path["warmup"].index + [step_s])
                row = [0.0 if in_step else seconds for seconds, in_step in zip(row, self._tree.in_step, strict=False)]
        if span.captured:
            self.epochs.disturbed = self.rounds.disturbed = True
            self.disturbed = plus(self.disturbed, row)
        else:
            if not span.warmup:
                self.gc_s += span.gc_s
            self.steady = plus(self.steady, row)
            self.blocks.add(Stretch(row=row))


def _last_turn_of_ordinary_rounds(spans: list[Span], collected: list[float]) -> int:
    """The index of the last span that begins a round; 0 if any of the spans may set its round apart from the others."""
    if any(span.warmup or span.captured or span.ends_run for span in spans):
        return 0
    indices = range(len(spans) - 1, 0, -1)
    return next((index for index in indices if collected[index] and spans[index - 1].step is not None), 0)


class Iterations:
    """Sums epochs or rounds, keeping apart those that are whole and undisturbed."""

    def __init__(self) -> None:
        self.number: int | None = None  # of the one that is open
        self.began: list[float] = []  # the ledger's totals as it began
        self.complete = False
        self.disturbed = False
        self.blocks = Series()
        self._together = 1  # how many are summed as one, up to the open one
        self._block_began: tuple[list[float], Work, int] | None = None
        self._sums: dict[tuple[bool, bool], tuple[int, list[float]]] = {}

    def turn_to(self, number: int | None, totals: list[float], timed: Work, untimed_steps: int) -> None:
        if self.number is not None and self._block_began is not None:
            self._sums = self._sums_at(totals)
            totals_then, timed_then, untimed_then = self._block_began
            work, row = timed.since(timed_then), minus(totals, totals_then)
            untimed = untimed_steps - untimed_then
            block = Stretch(self.number, self._together, work.steps, work.step_s, work.samples, 0.0, untimed, row)
            self.blocks.add(block)
        if self.number is not None or self._block_began is None:  # time between two epochs goes with the later
            self._block_began = (totals, timed, untimed_steps)
        self.number, self.began, self._together = number, totals, 1
        self.complete = self.disturbed = False

    def mean(self, totals: list[float]) -> tuple[int, int, list[float]]:
        """How many iterations there were, how many of them the mean is over, and the mean row."""
        sums = self._sums_at(totals)
        if not sums:
            return 0, 0, []
        count, row = sums[min(sums)]
        return sum(count for count, _ in sums.values()), count, [seconds / count for seconds in row]

    def _is_open(self) -> bool:
        return self.number is not None

    def _sums_at(self, totals: list[float]) -> dict[tuple[bool, bool], tuple[int, list[float]]]:
        if not self._is_open():
            return self._sums
        kind = (not self.complete, self.disturbed)  # sorts the most telling kind first
        count, row = self._sums.get(kind, (0, []))
        return {**self._sums, kind: (count + self._together, plus(row, minus(totals, self.began)))}


class Rounds(Iterations):
    """Each is a collection, with the steps that follow it. A collection that no step follows is no round."""

    def __init__(self) -> None:
        super().__init__()
        self.begun = 0
        self.steps = 0  # of the open one
        self.earlier_steps = 0  # of the one before it

    @property
    def finished(self) -> int:
        return max(self.begun - 1, 0)

    def may_turn(self) -> bool:
        return self.number is None or self.steps > 0

    def turn(self, totals: list[float], timed: Work, untimed_steps: int) -> None:
        if self.number is not None:
            self.complete = True
            self.earlier_steps = self.steps
        self.turn_to(self.begun, totals, timed, untimed_steps)
        self.begun += 1
        self.steps = 0

    def has_room(self) -> bool:
        """Whether the next round can be summed as one with the open one, which saves time where rounds are tiny."""
        return self.number is not None and not self.disturbed and self._together < self.blocks.room

    def run_on(self) -> None:
        """Begin that round. It must stay undisturbed, and end with a `turn` before the ledger is read."""
        self.number, self.earlier_steps = self.begun, self.steps
        self.begun += 1
        self._together += 1
        self.steps = 0

    def add_step(self) -> None:
        self.steps += 1
        self.complete = self.steps >= self.earlier_steps

    def _is_open(self) -> bool:
        return self.number is not None and self.steps > 0
