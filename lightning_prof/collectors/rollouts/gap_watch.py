"""Files the time between two calls of an environment: the policy's, and the rest of the rollout's."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_prof._errors import Guard
from lightning_prof.collectors.rollouts.gaps import Gaps, UsualGap
from lightning_prof.collectors.rollouts.marks import COLLECTING, Marks, may_file_in
from lightning_prof.collectors.rollouts.policy import Observations, PolicyWatch
from lightning_prof.hooks.env_results import elements_observed
from lightning_prof.hooks.events import send
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.marks import Mark
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.tree import Frame


class GapWatch:
    """A gap with no other phase in it belongs to the rollout. Of any other, only the policy's call at its end does.

    Where steps are quick, only some gaps are watched for that call, and the others are divided as those were.
    """

    def __init__(
        self, recorder: Recorder, counters: Counters, guard: Guard, user_paths: Callable[[], tuple[str, ...]]
    ) -> None:
        self._recorder, self._counters = recorder, counters
        self.policy = PolicyWatch(recorder, counters, guard, user_paths, self._network_called)
        self.gaps = Gaps(recorder.budget)
        self.marks = COLLECTING
        self.call_ended_at: float | None = None  # the boundary at the end of the latest call, if that had a phase
        self.is_watching = True  # the open gap
        self.has_skipped_any = False
        self._began_at: float | None = None  # of a watched gap, as long as only the policy has come in it
        self._has_a_tail = False  # whether some of that gap has been filed before its end
        self._before_the_network = 0.0  # the last boundary before the latest call of one
        self._policy_batch = 0  # of the latest call that was seen

    def is_collecting(self) -> bool:
        return self._recorder.frame.evaluation is None and self.marks is COLLECTING

    def change_to(self, marks: Marks) -> None:
        """What lies between an evaluation and a collection is part of neither."""
        if marks is not self.marks:
            self.marks, self.call_ended_at = marks, None

    # As a gap begins

    def begin(self, is_watched: bool, envs: int, result: Any) -> None:
        """`result` is that of the call before it, which was for so many environments."""
        is_whole = self.gaps.drawn_as is self.gaps.whole
        # A device divides by what such stretches usually take, and the open phase has others that are not alike.
        can_be_divided = self.call_ended_at is not None if is_whole else not self._recorder.listeners
        if not is_watched and not can_be_divided:
            self.gaps.drawn_as, is_watched = None, True
        if is_watched:
            self._watch(envs, result)
            return
        if is_whole:
            self._recorder.unwatched_gap = self.call_ended_at
        else:
            self._expect_other_phases()
        if self.is_watching:
            self.policy.pause()
            self.is_watching, self._began_at, self.has_skipped_any = False, None, True

    def _watch(self, envs: int, result: Any) -> None:
        elements = elements_observed(result)
        self.policy.observations = Observations(elements, envs) if envs and elements is not None else None
        if not self.is_watching and self.call_ended_at is not None:  # a device needs to be told of it
            self._recorder.refile_stretch(self.marks.between)
            self.call_ended_at = self._recorder.last
        self._expect_other_phases()
        self.is_watching, self._began_at, self._has_a_tail = True, self.call_ended_at, False
        self.policy.start()

    def _expect_other_phases(self) -> None:
        recorder = self._recorder
        recorder.unwatched_gap = None
        if recorder.has_skipped_a_block and torch.is_grad_enabled():  # the loop looks out for its update from there on
            recorder.has_skipped_a_block = False
            send("gradients_on")

    def _network_called(self, batch: int) -> None:
        """What led up to it is the rollout's if this looks like the policy again, and not like the first update."""
        recorder = self._recorder
        self._before_the_network = recorder.last
        if self.call_ended_at == recorder.last and batch == self._policy_batch:
            recorder.refile_stretch(self.marks.between)
            self._has_a_tail = True
        else:
            recorder.refile_stretch(None)
            self._began_at = None
        self.call_ended_at = None

    # As it ends

    def end_as_usual(self) -> bool:
        """At a step, divide a gap that was not watched. Return False, and do nothing, if it is not as was foretold."""
        gaps = self.gaps
        if self.is_watching:
            return False
        if self.call_ended_at == self._recorder.last:
            if not gaps.whole.count:
                return False
            self._divide(gaps.whole, self.marks.between)
            return True
        if gaps.drawn_as is not gaps.interrupted:
            return False
        gaps.note_interruption()
        self._divide(gaps.interrupted, None)
        return True

    def _divide(self, usual: UsualGap, rest: Mark | None) -> None:
        """What is not the policy's goes to `rest`, or stays in the open phase."""
        recorder, calls = self._recorder, self.count_calls(usual, 1, self.is_collecting())
        if usual.share and may_file_in(recorder.frame):
            recorder.divide_stretch(rest, self.marks.policy, usual.share, usual.longest_s, calls > 0)
        elif rest is not None:
            recorder.refile_stretch(rest)

    def count_calls(self, usual: UsualGap, gaps: int, is_collecting: bool) -> int:
        """Return how often the policy is taken to have been called in so many gaps that were not watched."""
        calls = usual.calls_in(gaps)
        if is_collecting:
            self._counters.policy.calls += calls
            self._counters.policy.samples += calls * usual.batch
        return calls

    def end(self, name: str, envs: int) -> None:
        """At the call of that `name`, file the gap by what has been seen of it."""
        recorder, policy, gaps = self._recorder, self.policy, self.gaps
        if not self.is_watching and self.call_ended_at == recorder.last:
            if name != "step" or not self.end_as_usual():
                recorder.refile_stretch(self.marks.between)
            return
        is_whole = self._began_at is not None and recorder.last in (self._began_at, policy.latest_call_at)
        since, policy_s = recorder.last, 0.0
        policy.start()
        call = policy.take(envs, self.is_collecting()) if name == "step" else None
        if call is not None:
            self._policy_batch = call.batch
        if call is not None and call.at == recorder.last and may_file_in(recorder.frame):
            recorder.refile_stretch(self.marks.policy, is_call=True)
            since, policy_s = self._before_the_network, recorder.last - call.at
        elif self.call_ended_at == recorder.last:
            recorder.refile_stretch(self.marks.between)
        else:
            is_whole = False
        if not is_whole:
            gaps.note_interruption()
        if not self.is_watching:  # it is too late for this gap, or for what is left of it after a reset
            gaps.drawn_as = None
        elif not is_whole:
            gaps.note_tail(self._has_a_tail)
        usual = gaps.whole if is_whole else gaps.interrupted
        if name == "step" and gaps.drawn_as is usual:
            gap_s = (recorder.last if policy_s or is_whole else recorder.clock()) - since
            variance = usual.note_watched(gap_s, policy_s, 0 if call is None else call.batch)
            if variance:
                self._add_variance(variance, recorder.frame_of(self.marks.between) if is_whole else recorder.frame)
        self.is_watching, recorder.unwatched_gap = True, None

    def _add_variance(self, variance: float, rest: Frame) -> None:
        """What the policy gets too much, the rest gets too little. Only a phase that holds both stays exact."""
        for node in self._recorder.frame_of(self.marks.policy).node.with_parents() ^ rest.node.with_parents():
            node.variance += variance
            node.is_sampled = True
