"""What each stretch of a step usually takes on the device, for dividing the steps that have no events inside them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, pairwise
from statistics import fmean
from typing import NamedTuple

from lightning_prof._phases import leaf_of
from lightning_prof.recording.tree import PhaseTree

# The index of a stretch's phase, and what ends the stretch: the next phase's index, or the name of something else. A
# phase may have several stretches in a step.
Key = tuple[int, int | str]

_LEAST_TIMINGS = 8
_TIMINGS_REMEMBERED = 32
_MOST_KEYS = 4096
_STALL_IN_A_ROLLOUT = 10  # times the usual. A step is no measure there, and the first rollout has had none
_DOUBTFUL_SHARE = 0.01  # of the run
_MOST_STEPS_IN_A_STALL = 100  # a longer one counts as that long, or it would end sampling for hours
_STEPS_SUMMED = 64
# The sum of their misses may be chance, up to two standard deviations. That is about so many times the mean change of
# the miss from one step to the next, if the usual times' own error is counted in.
_CHANCE_IN_CHANGES = 25


class Times(NamedTuple):
    device_s: float = 0.0
    exposed_s: float = 0.0  # this and the next are those of `Exposure`
    backlog_s: float = 0.0

    def scaled(self, factor: float) -> "Times":
        return Times(self.device_s * factor, self.exposed_s * factor, self.backlog_s * factor)


class Timing(NamedTuple):
    key: Key
    host_s: float
    times: Times


@dataclass
class _Usual:
    """Means that follow the latest timings."""

    count: int = 0
    host_s: float = 0.0
    times: Times = field(default_factory=Times)

    def add(self, host_s: float, times: Times) -> None:
        self.count += 1
        weight = 1 / min(self.count, _TIMINGS_REMEMBERED)
        self.host_s += weight * (host_s - self.host_s)
        self.times = Times(*(usual + weight * (now - usual) for usual, now in zip(self.times, times, strict=True)))


class Doubt:
    """The time of divided steps that was not as usual, and so may be in the wrong phase.

    Rare work on the device, and a phase that grows, show only so. While there is too much, no step should be divided.
    """

    def __init__(self) -> None:
        self._doubtful_s = self._run_s = 0.0
        self._open_s: float | None = None  # the open step's miss, if it has been divided
        self._misses_s: list[float] = []  # of the latest such steps

    @property
    def is_too_much(self) -> bool:
        return self._doubtful_s > _DOUBTFUL_SHARE * self._run_s

    def note_miss(self, miss_s: float) -> None:
        self._open_s = (self._open_s or 0.0) + miss_s

    def note_stall(self, excess_s: float, step_s: float) -> None:
        """The phase in which the host stalled has got this time, but may only have waited for an earlier one's work."""
        self._doubtful_s += min(excess_s, _MOST_STEPS_IN_A_STALL * step_s)

    def span_ended(self, span_s: float, step_s: float) -> None:
        self._run_s += span_s
        if self._open_s is not None:
            self._misses_s.append(self._open_s)
            self._open_s = None
        if len(self._misses_s) == _STEPS_SUMMED:
            misses_s, self._misses_s = self._misses_s, []
            # A trend hardly adds to these changes, and a step that stands out adds only so much.
            changes_s = [min(abs(later - earlier), step_s) for earlier, later in pairwise(misses_s)]
            self._doubtful_s += max(abs(sum(misses_s)) - _CHANCE_IN_CHANGES * fmean(changes_s), 0.0)


class UsualTimes:
    def __init__(self, tree: PhaseTree) -> None:
        self._tree = tree
        self._stretches: dict[Key, _Usual] = {}
        self._steps = 0
        self._step_s = 0.0
        self.doubt = Doubt()

    def is_usual(self, key: Key, host_s: float) -> bool:
        """Whether such a stretch has been timed often enough, and this one is no stall."""
        usual = self._stretches.get(key)
        return usual is not None and usual.count >= _LEAST_TIMINGS and not self.is_stall(key, host_s)

    def is_stall(self, key: Key, host_s: float) -> bool:
        usual = self._stretches.get(key)
        if usual is None or usual.count < _LEAST_TIMINGS:
            return False
        longest_s = usual.host_s if self._tree.in_step[key[0]] else _STALL_IN_A_ROLLOUT * usual.host_s
        return host_s > longest_s + self._step_s

    def note_span(self, row: list[float], is_a_step: bool) -> None:
        self.doubt.span_ended(sum(row), self._step_s)
        if is_a_step:
            self._steps += 1
            step_s = sum(compress(row, self._tree.in_step))
            self._step_s += (step_s - self._step_s) / min(self._steps, _TIMINGS_REMEMBERED)

    def learn(self, timings: Sequence[Timing], rate: float) -> None:
        """Take the stretches of one span that had an event at each end. Such spans are drawn at this `rate`."""
        timings = [timing for timing in timings if not self.is_stall(timing.key, timing.host_s)]
        if rate < 1:
            self._add_variance([timing for timing in timings if self._tree.nodes[timing.key[0]].is_sampled], rate)
        for key, host_s, times in timings:
            if key in self._stretches or len(self._stretches) < _MOST_KEYS:
                self._stretches.setdefault(key, _Usual()).add(host_s, times)

    def _add_variance(self, timings: Sequence[Timing], rate: float) -> None:
        """See how far off `divide` would have been. It is the variance of a sum whose terms are drawn at that rate."""
        if not timings:
            return
        total_s = sum(timing.times.device_s for timing in timings)
        misses = [0.0] * len(self._tree.nodes)
        usual = [self._times_of(timing.key, timing.host_s) for timing in timings]
        guesses = _scaled_to(usual, total_s, ends_unusually=False)
        for timing, guess in zip(timings, guesses, strict=True):
            misses[timing.key[0]] += timing.times.device_s - guess.device_s
        for path, miss_s in self._tree.with_children(misses).items():
            self._tree.by_path[path].variance += (1 - rate) * (miss_s / rate) ** 2

    def _times_of(self, key: Key, host_s: float) -> Times:
        usual = self._stretches.get(key)
        if usual is None:  # as in a first rollout. The device is taken to keep pace with the host
            return Times(host_s, host_s)
        times = usual.times
        if self._tree.in_step[key[0]] or not usual.host_s or not times.device_s:
            return times
        # A rollout's stretches of one key are not alike: the first of a round is brief. Where the device waits for the
        # host, it follows that.
        waiting_share = times.exposed_s / times.device_s
        return times.scaled(1 + waiting_share * (host_s / usual.host_s - 1))

    def divide(self, on_host: Sequence[tuple[Key, float]], device_s: float) -> list[Times]:
        """Divide the time of consecutive stretches as usual. Each is given as its key and its time on the host."""
        usual = [self._times_of(key, host_s) for key, host_s in on_host]
        last_key, last_host_s = on_host[-1]
        ends_unusually = not self.is_usual(last_key, last_host_s)
        if self._tree.in_step[last_key[0]]:
            miss_s = device_s - sum(times.device_s for times in usual)
            if not ends_unusually or miss_s < self._step_s / 2:
                self.doubt.note_miss(miss_s)
            elif leaf_of(self._tree.nodes[last_key[0]].path) != "data":  # a loader does not wait for the device
                self.doubt.note_stall(miss_s, self._step_s)
        return _scaled_to(usual, device_s, ends_unusually)


def _scaled_to(usual: Sequence[Times], device_s: float, ends_unusually: bool) -> list[Times]:
    """An unusual last stretch gets all that is above the usual."""
    usual_s = sum(times.device_s for times in usual)
    if usual_s and (device_s <= usual_s or not ends_unusually):
        return [times.scaled(device_s / usual_s) for times in usual]
    excess_s, last = device_s - usual_s, usual[-1]
    return [*usual[:-1], Times(last.device_s + excess_s, last.exposed_s + excess_s, last.backlog_s)]
