"""The cheapest way to time and count an environment's steps, for those whose gaps need no close look."""

from collections.abc import Callable
from typing import Any, Protocol

from lightning_prof.collectors.rollouts.gap_watch import GapWatch
from lightning_prof.hooks.env_results import episodes_ended, is_truncated
from lightning_prof.recording.counters import ENV_STEPS, EPISODES, Counters
from lightning_prof.recording.recorder import Recorder


class GeneralWay(Protocol):
    """It must close the quick steps before it follows a call."""

    def call_begins(self, name: str, env: object) -> bool: ...

    def call_ended(self, result: Any, error: BaseException | None) -> None: ...

    def fail(self, fault: Exception) -> None: ...


class QuickSteps:
    """Takes a run of ordinary steps, with two readings of the clock for each, and passes any other call on.

    A step is ordinary if neither a phase nor a sample has come in the gap before it, and the one after it is as usual.
    """

    def __init__(
        self,
        recorder: Recorder,
        counters: Counters,
        watch: GapWatch,
        general: GeneralWay,
        size_of: Callable[[object], int | None],
    ) -> None:
        """`size_of` says how many environments one's step is for, or None if it serves another purpose."""
        self._recorder, self._counters, self._watch = recorder, counters, watch
        self._general, self._size_of = general, size_of
        self.is_open = self.is_in_a_step = False
        self.size = 0  # of the latest step
        self.env_id: int | None = None  # that of its environment
        self._gap: float | None = None  # the boundary at which the open gap began, while it may be ordinary
        self._steps = self._most_steps = 0  # those that have ended, and how many may
        self._between = self._policy = self._step = recorder.frame
        self._share, self._longest_s, self._is_collecting = 0.0, 0.0, False
        self._takes_episode_ends = False

    def open(self) -> None:
        """Call this as a quiet gap begins. A listener would have to be told of each boundary."""
        recorder, watch = self._recorder, self._watch
        usual, marks = watch.gaps.whole, watch.marks
        self._most_steps = watch.gaps.whole_ahead()
        if not self._most_steps or recorder.listeners:
            return
        self._between, self._step = recorder.frame_of(marks.between), recorder.frame_of(marks.calls["step"])
        self._share = 0.0 if watch.is_watching else usual.share
        self._policy = recorder.frame_of(marks.policy) if self._share else self._between
        self._longest_s, self._is_collecting = usual.longest_s, watch.gaps.is_collecting
        self._takes_episode_ends = not watch.gaps.may_end_with_an_episode()
        self.is_open, self._steps, self.env_id, self._gap = True, 0, None, recorder.quiet_gap

    def close(self) -> int:
        """Leave all as the general way would have. Return how many steps have collected."""
        watch = self._watch
        gaps = self._steps + 1 if self.is_in_a_step else self._steps
        self.is_open = self.is_in_a_step = False
        self._gap = None
        calls = watch.pass_over(gaps)
        if gaps and self._share:
            self._policy.node.calls += calls
            self._policy.node.is_sampled = True
        watch.gaps.pass_over(self._steps)
        return self._steps if self._is_collecting else 0

    def begins(self, env: object) -> bool:
        recorder = self._recorder
        since, samples = recorder.last, recorder.phase_samples
        if since != self._gap or recorder.listeners or (samples and samples[-1]["since"] >= since):
            return self._general.call_begins("step", env)
        if id(env) != self.env_id:
            size = self._size_of(env)
            if not size:
                return self._general.call_begins("step", env)
            self.env_id, self.size = id(env), size
        now = recorder.clock()
        gap_s, row = now - since, recorder.row
        policy_s = self._share * (gap_s if gap_s < self._longest_s else self._longest_s)
        row[self._between.index] += gap_s - policy_s
        row[self._policy.index] += policy_s
        recorder.last, recorder.frame = now, self._step
        self._step.node.calls += 1
        self._gap, self.is_in_a_step = None, True
        return False

    def ended(self, result: Any, error: BaseException | None) -> None:
        recorder = self._recorder
        if not self.is_in_a_step or error is not None or self._steps == self._most_steps:
            self._general.call_ended(result, error)
            return
        now, frame = recorder.clock(), recorder.frame
        try:
            episodes = episodes_ended(result)
        except Exception as fault:  # noqa: BLE001 - it becomes a warning
            self._general.fail(fault)
            self._general.call_ended(result, error)
            return
        is_a_special_end = episodes and (not self._takes_episode_ends or is_truncated(result))
        if frame is not self._step or recorder.listeners or is_a_special_end:
            self._general.call_ended(result, error)
            return
        recorder.row[frame.index] += now - recorder.last
        recorder.last = recorder.quiet_gap = self._gap = now
        recorder.frame, self.is_in_a_step = frame.outer, False
        self._steps += 1
        if self._is_collecting:
            self._counters.seen[ENV_STEPS] += self.size
            if episodes:
                self._counters.add_seen(EPISODES, episodes)
        recorder.budget.spent_s += recorder.clock() - now
