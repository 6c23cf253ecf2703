"""Chooses which gaps between an environment's steps are watched for the policy's call, and learns from those."""

import math
from collections import deque

from lightning_prof.recording.budget import Budget, Looks

LONG_ROLLOUT = 16  # steps. What follows one is work of its own, such as advantages, and no part of the first update
_MEMORY = 31 / 32  # how much of its weight a watched gap keeps when the next one comes
_LONGEST_IN_USUAL_GAPS = 4  # what a gap takes beyond this is a pause, and no work of the policy's
# Below so many calls in a gap, too few would be drawn to say what they take. That ends only well above it, or the gaps
# would be sampled just while the estimate is too high.
_RARE_CALLS, _FREQUENT_CALLS = 0.4, 0.8
_MOST_GAPS_AHEAD = 128
_FREE_MISSES = 2
_MOST_MISSED_UPDATES = 0.05  # of the rounds
_MOST_MISSED_INTERRUPTIONS = 0.005  # of the steps. Each loses a call of the policy


class UsualGap:
    """One kind of gap. Some are drawn at random to be watched, and these say what the policy does in the others.

    A gap's seconds are those since its last phase boundary, since only they can be the policy's. Where calls are rare,
    as when one serves many environments that step in turn, every gap is watched.
    """

    def __init__(self, budget: Budget) -> None:
        self.looks = Looks(budget)
        self.share = 0.0  # the policy's
        self.longest_s = math.inf
        self.batch = 0
        self.are_calls_rare = False
        self.count = 0.0  # this and the next four are fading sums
        self._policy_s = self._gap_s = self._calls = self._samples = 0.0
        self._calls_a_gap = self._calls_owed = 0.0
        self._was_a_pause = False

    def note_watched(self, gap_s: float, policy_s: float, batch: int) -> float:
        """Return what it adds to the variance of the policy's time. `batch` is 0 for a gap with no call."""
        is_a_pause = gap_s > self.longest_s and not self._was_a_pause
        self._was_a_pause = is_a_pause  # two in a row are the loop's new pace
        if is_a_pause:
            return 0.0
        miss_s, rate = policy_s - gap_s * self.share, 1.0 if self.are_calls_rare else self.looks.rate
        self._policy_s = _MEMORY * self._policy_s + policy_s
        self._gap_s = _MEMORY * self._gap_s + gap_s
        self._calls = _MEMORY * self._calls + (1 if batch else 0)
        self._samples = _MEMORY * self._samples + batch
        self.count = _MEMORY * self.count + 1
        self._calls_a_gap = self._calls / self.count
        self.are_calls_rare = self._calls_a_gap < (_FREQUENT_CALLS if self.are_calls_rare else _RARE_CALLS)
        if batch:
            self.batch = round(self._samples / self._calls)
        if self._gap_s:
            self.share = self._policy_s / self._gap_s
            self.longest_s = _LONGEST_IN_USUAL_GAPS * self._gap_s / max(self._calls, 1)
        return (1 - rate) * (miss_s / rate) ** 2

    def note_empty(self, gaps: int) -> None:
        """So many were watched, and had no call. Their seconds are left out, until calls are frequent again."""
        fading = _MEMORY**gaps
        self._policy_s, self._gap_s = fading * self._policy_s, fading * self._gap_s
        self._calls, self._samples = fading * self._calls, fading * self._samples
        self.count = fading * self.count + (1 - fading) / (1 - _MEMORY)

    def calls_in(self, gaps: int) -> int:
        """Of so many that were not watched. A policy that explores at random is called in only some gaps."""
        self._calls_owed += gaps * self._calls_a_gap
        calls = round(self._calls_owed)
        self._calls_owed -= calls
        return calls


class Gaps:
    """A gap is *whole*, or *interrupted* by another phase, such as an update or a mark of the user's.

    Its kind is foretold from the gaps before, and it is drawn as one of that kind. The gap that leads from a long
    rollout to its updates is always watched. So is every gap while too many have not been as was foretold.
    """

    def __init__(self, budget: Budget) -> None:
        # An evaluation often has fewer environments than collection has, and does not explore.
        self._by_purpose = {is_collecting: (UsualGap(budget), UsualGap(budget)) for is_collecting in (True, False)}
        self.is_collecting = True  # this and the next three are of the open gap
        self.whole, self.interrupted = self._by_purpose[True]
        self.drawn_as: UsualGap | None = None  # None where it had to be watched
        self.interruptions_follow_rollout_work = False  # as a last value does, which only watching can file
        self._collected = 0  # steps since the latest update
        self._rollout_lengths: deque[int] = deque([0, 0], maxlen=2)  # the latest
        self._steps = self._rounds = self._missed_updates = self._missed_interruptions = 0
        self._interrupted_at = self._period = self._next_interruption = 0
        self._is_ready_for_an_update = True

    @property
    def are_rollouts_long(self) -> bool:
        return self._rollout_lengths[-1] >= LONG_ROLLOUT

    def step_ended(self, now: float, ends_episode: bool, is_collecting: bool) -> bool:
        """Return whether the gap that begins now is to be watched."""
        self._steps += 1
        if is_collecting:
            self._collected += 1
        self.is_collecting = is_collecting
        self.whole, self.interrupted = self._by_purpose[is_collecting]
        ends_rollout = is_collecting and self._collected in self._rollout_lengths
        usual, must_watch = self.whole, ends_episode and self.may_end_with_an_episode()
        if ends_rollout or self._steps == self._next_interruption:
            usual = self.interrupted
            must_watch |= self.interruptions_follow_rollout_work or (ends_rollout and self._collected >= LONG_ROLLOUT)
        if must_watch or self._has_missed_too_many():
            self.drawn_as, is_watched = None, True
        elif usual.are_calls_rare:
            self.drawn_as, is_watched = usual, True
        else:
            usual.looks.choose(now)
            self.drawn_as, is_watched = usual, usual.looks.is_close or not usual.count
        if is_collecting:
            self._is_ready_for_an_update = is_watched or ends_rollout
        return is_watched

    def may_end_with_an_episode(self) -> bool:
        """Whether the open rollout may, as an evaluation does and as rollouts of uneven length do."""
        before, latest = self._rollout_lengths
        return not self.is_collecting or before != latest

    def _has_missed_too_many(self) -> bool:
        return (
            self._missed_updates > _FREE_MISSES + _MOST_MISSED_UPDATES * self._rounds
            or self._missed_interruptions > _FREE_MISSES + _MOST_MISSED_INTERRUPTIONS * self._steps
        )

    def whole_ahead(self) -> int:
        """How many of the gaps after a whole one need no more watching than it does, if the rollout goes on."""
        ahead = [length - self._collected for length in self._rollout_lengths]
        ahead.append(self._next_interruption - self._steps)
        ahead.append(_MOST_GAPS_AHEAD if self.whole.are_calls_rare else self.whole.looks.steps_to_a_look)
        return min(steps for steps in ahead if steps > 0) - 1

    def pass_over(self, steps: int) -> None:
        """In place of `step_ended`, for some of those."""
        if not self.whole.are_calls_rare:
            self.whole.looks.pass_over(steps)
        self._steps += steps
        if self.is_collecting:
            self._collected += steps

    def note_interruption(self, was_missed: bool = False) -> None:
        """Another phase has come in the open gap. Once two such gaps have come equally far apart, a third is due."""
        if was_missed:
            self._missed_interruptions += 1
        period = self._steps - self._interrupted_at
        if period:
            self._next_interruption = self._steps + period if period == self._period else 0
            self._interrupted_at, self._period = self._steps, period

    def note_update(self) -> None:
        """One has come since the latest step that collected."""
        if not self._collected:
            return
        self._rollout_lengths.append(self._collected)
        self._collected = 0
        self._rounds += 1
        if not self._is_ready_for_an_update:
            self._missed_updates += 1
