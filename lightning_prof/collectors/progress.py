"""The run's place in the whole job: how much of its time went into training, where it resumed, and the time left."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_prof._phases import OWN_WORK, outside_steps
from lightning_prof.collectors.base import Collector, Metrics, Section
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.progress import Progress
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in

_LOOKS = 50  # the next look comes after 1/50 of the steps so far, so that looking costs next to nothing
_LEAST_S_BETWEEN_LOOKS = 0.05
_SHARE_FOR_LOOKS = 0.0002  # of the run's time
_LIKE_VALIDATION = ("gradient/data", "gradient/transfer", "gradient/forward")


class Origin(NamedTuple):
    """What ties a resumed run to the one before it."""

    resumed_in: str | None = None
    folders: Sequence[str] = ()
    earlier_updates: int = 0  # before this run


@dataclass
class Goodput(Collector):
    """Measures how much of the job's time went into training, and notes where a resumed run began."""

    job = "measuring goodput"

    lead: Callable[[], float]  # the job's seconds before the run's start-up
    updates: Callable[[], int]
    origin: Callable[[], Origin]
    _lead_s: float = 0.0

    def set_up(self) -> None:
        self._lead_s = self.lead()

    def section(self, times: Report) -> Section:
        progress = Progress(self._lead_s + (times.startup_s or 0.0) + times.wall_s)
        if times.stage == "fit" and not self.failed:
            origin = self.origin()
            progress.resumed_in, progress.folders = origin.resumed_in, sorted(set(origin.folders))
            progress.first_update = origin.earlier_updates
            progress.last_update = origin.earlier_updates + self.updates()
            if times.steps.timed > 0 and progress.elapsed_s > 0:
                progress.training_s = min(_training_seconds(times), times.wall_s)
                progress.goodput = progress.training_s / progress.elapsed_s
        return {"progress": progress}


def _training_seconds(report: Report) -> float:
    """Warm-up and captured steps count as usual ones, so that compiling and tracing are not taken for training."""
    phases, steps = report.phases, report.steps
    in_timed_steps = seconds_in(phases, "gradient") - seconds_in(phases, "gradient/data")
    return in_timed_steps * steps.count / steps.timed + (phases["rollout"].seconds if "rollout" in phases else 0.0)


class Length(NamedTuple):
    """What a loop knows of its own length, as a step begins."""

    steps_left: int | None = None
    epoch_steps: int | None = None
    validation_batches: float = 0.0  # for each training step
    seconds_left: float | None = None  # until a limit on the run's time


class _Reading(NamedTuple):
    """A phase's total time, as a step began."""

    step: int
    seconds: float


class _Recurring:
    """A phase that comes between steps now and then, such as validation."""

    def __init__(self) -> None:
        self.times = 0
        self.first = self.last = _Reading(0, 0.0)

    def add(self, reading: _Reading) -> None:
        """All that the phase gains between the same two steps counts as one time."""
        if reading.seconds <= self.last.seconds:
            return
        if not self.times or reading.step > self.last.step:
            self.times += 1
        if self.times == 1:
            self.first = reading
        self.last = reading

    def seconds_left(self, now: int, total: int, epoch_steps: int | None) -> float:
        first, last = self.first, self.last
        if last.step > first.step:  # the first time is left out, as it often loads or compiles something
            period = (last.step - first.step) / (self.times - 1)
            seconds = (last.seconds - first.seconds) / (self.times - 1)
        else:
            period, seconds = first.step or epoch_steps or math.inf, last.seconds
        # What came before the first step, as a rollout does, does not come after the last.
        end = total - 1 if first.step == 0 else total + min(total / _LOOKS, period / 2)
        passed = max(math.ceil((now - last.step) / period) - 1, 0)
        return seconds * max(math.floor((end - last.step) / period) - passed, 0)


class TimeLeft(Collector):
    """Estimates the time left from what steps have cost so far, and from how often the work between them recurs."""

    job = "estimating the time left"

    def __init__(
        self, timeline: Timeline, length: Callable[[int], Length], total_steps: int | None, logs: bool
    ) -> None:
        """`total_steps` is the user's word, which stands above the loop's."""
        self._timeline, self._ask, self._given_total, self._logs = timeline, length, total_steps, logs
        self._tree = timeline.recorder.tree
        self._recurring = {name: _Recurring() for name in outside_steps(self._tree.stage)}
        self._length, self._total, self._deadline = Length(), total_steps, math.inf

    def epoch_begins(self, epoch: int) -> None:
        self.wake_at = 0

    def epoch_ended(self) -> None:
        self._look(self._timeline.steps_done)

    def step_begins(self, step: int) -> None:
        recorder = self._timeline.recorder
        began = recorder.clock()
        self._look(step)
        self._length = length = self._ask(step)
        if self._given_total is None and length.steps_left is not None:
            self._total = step + length.steps_left
        if length.seconds_left is not None:
            self._deadline = recorder.last + length.seconds_left
        steps_a_second = step / max(recorder.last - recorder.started, _LEAST_S_BETWEEN_LOOKS)
        pause_s = max(_LEAST_S_BETWEEN_LOOKS, (recorder.clock() - began) / _SHARE_FOR_LOOKS)
        self.wake_at = step + max(1 + step // _LOOKS, int(pause_s * steps_a_second))

    def _look(self, step: int) -> None:
        totals = self._tree.with_children(self._timeline.recorder.ledger.totals())  # the device's would lag
        for name, recurring in self._recurring.items():
            recurring.add(_Reading(step, totals[name]))

    def _seconds_left(self) -> float | None:
        limit = max(self._deadline - self._timeline.recorder.last, 0.0)
        left = min(self._seconds_of_the_steps_left(), limit)
        return left if left < math.inf else None

    def _seconds_of_the_steps_left(self) -> float:
        ledger, now = self._timeline.ledger, self._timeline.steps_done
        if self._total is None or not ledger.timed.steps or now > self._total:
            return math.inf
        steady = self._tree.with_children(ledger.steady)
        in_steps = sum(seconds for path, seconds in steady.items() if "/" not in path and path not in self._recurring)
        in_steps -= steady.get(OWN_WORK, 0.0)
        between = 0.0
        for recurring in self._recurring.values():
            between += recurring.seconds_left(now, self._total, self._length.epoch_steps)
        if self._length.validation_batches and not self._recurring["validation"].times:
            # Until validation has run, a batch of it is taken to cost what a training step does before backward.
            batch_s = sum(steady.get(path, 0.0) for path in _LIKE_VALIDATION) / ledger.timed.steps
            between += self._length.validation_batches * self._total * batch_s
        return in_steps / ledger.timed.steps * (self._total - now) + between

    def add_metrics(self, metrics: Metrics) -> None:
        left_s = self._seconds_left() if self._logs else None
        if left_s is not None:
            metrics["prof/time_left_s"] = left_s

    def section(self, times: Report) -> Section:
        if self.failed:
            return {}
        steps, total = times.steps.count, None
        if times.status == "finished":
            total = max(self._given_total or 0, steps)
            if total == steps:
                return {"progress.total_steps": total, "progress.left_s": 0.0}
        elif self._total is not None and self._total >= steps:
            total = self._total
        with self._timeline.recorder.lock:
            section: Section = {"progress.total_steps": total, "progress.left_s": self._seconds_left()}
        if total is None:
            section["unmeasured"] = {"progress.total_steps": "the loop does not say how long it is; pass total_steps"}
        return section
