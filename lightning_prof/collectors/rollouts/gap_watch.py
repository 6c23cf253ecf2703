"""Files the time between two calls of an environment: the policy's, and the rest of the rollout's."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_prof._errors import Guard
from lightning_prof.collectors.rollouts.gaps import Gaps, UsualGap
from lightning_prof.collectors.rollouts.marks import COLLECTING, Marks, may_file_in
from lightning_prof.collectors.rollouts.policy import NetworkCall, Observations, PolicyWatch
from lightning_prof.hooks.env_results import elements_observed
from lightning_prof.hooks.events import send
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.marks import Mark
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.tree import Frame


class GapWatch:
    """A gap with no other phase in it belongs to the rollout. Of any other, only the policy's call at its end does.

    Where steps are quick, only some gaps are watched for that call, and the others are divided as those were.

    | the open gap | `is_watching` | `gaps.drawn_as` | the policy's hook | `no_grad` blocks |
    |---|---|---|---|---|
    | must be watched | True | None | is set | send events |
    | is drawn to be watched | True | its kind | is set | send events |
    | is to be interrupted | False | `interrupted` | is off | send events |
    | is to be whole | False | `whole` | is off | send none, by `recorder.quiet_gap` |
    | is to be whole, and calls are rare | True | `whole` | is set | send none, until the hook is called |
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
        self._has_filed_its_start = False  # of that gap, up to a call of a network
        self._before_the_network = 0.0  # the last boundary before the latest call of one
        self._policy_batch = 0  # of the latest call that was seen
        # The ends of a watched gap, on the program's clock. Watching can take as long as the policy does.
        self.began = self.ended = 0.0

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
            if is_whole and self.gaps.whole.are_calls_rare:
                self._recorder.quiet_gap = self.call_ended_at
            return
        if is_whole:
            self._recorder.quiet_gap = self.call_ended_at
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
        self.is_watching, self._began_at, self._has_filed_its_start = True, self.call_ended_at, False
        self.policy.start()

    def _expect_other_phases(self) -> None:
        self._recorder.quiet_gap = None
        if torch.is_grad_enabled():  # the loop looks out for its update from here on
            send("gradients_on")

    def _network_called(self, batch: int) -> None:
        """What led up to it is the rollout's if this looks like the policy again, and not like the first update."""
        recorder = self._recorder
        self._before_the_network = recorder.last
        if recorder.last in (self.call_ended_at, recorder.quiet_gap) and batch == self._policy_batch:
            recorder.refile_stretch(self.marks.between)
            self._has_filed_its_start = True
        else:
            recorder.refile_stretch(None)
            self._began_at = None
        self.call_ended_at = None

    def pass_over(self, gaps: int) -> int:
        """Catch up with so many quiet gaps, and return how often the policy is taken to have been called in them."""
        self.call_ended_at = self._recorder.quiet_gap
        if not self.is_watching:
            return self._count_calls(self.gaps.whole, gaps)
        self.gaps.whole.note_empty(gaps)
        if self._began_at is not None and self.call_ended_at is not None:
            self.began += self.call_ended_at - self._began_at
            self._began_at = self.call_ended_at
        return 0

    # As it ends

    def end_as_whole(self) -> bool:
        """At a step, divide a whole gap that was not watched. Return False, and do nothing, for any other."""
        if self.is_watching or self.call_ended_at != self._recorder.last or not self.gaps.whole.count:
            return False
        self._divide(self.gaps.whole, self.marks.between)
        return True

    def end(self, name: str, envs: int) -> None:
        """File the gap at the call of that `name`, which is for so many environments."""
        gaps = self.gaps
        if gaps.is_collecting != self.is_collecting():  # it is like no other gap
            gaps.drawn_as = None
        if self.is_watching:
            self._end_watched(name, envs)
        elif self.call_ended_at == self._recorder.last:
            if name != "step" or not self.end_as_whole():
                self._recorder.refile_stretch(self.marks.between)
        elif name == "step" and gaps.drawn_as is gaps.interrupted:
            gaps.note_interruption()
            self._divide(gaps.interrupted, None)
        else:  # it is too late for this gap, but what is left of it after a reset is watched
            gaps.note_interruption(was_missed=name == "step")
            self.is_watching, self._recorder.quiet_gap, gaps.drawn_as = True, None, None
            self._file_the_policy(name, envs)

    def _divide(self, usual: UsualGap, rest: Mark | None) -> None:
        """What is not the policy's goes to `rest`, or stays in the open phase."""
        recorder, calls = self._recorder, self._count_calls(usual, 1)
        if usual.share and may_file_in(recorder.frame):
            recorder.divide_stretch(rest, self.marks.policy, usual.share, usual.longest_s, calls > 0)
        elif rest is not None:
            recorder.refile_stretch(rest)

    def _count_calls(self, usual: UsualGap, gaps: int) -> int:
        """Return how often the policy is taken to have been called in so many gaps that were not watched."""
        calls = usual.calls_in(gaps)
        if self.gaps.is_collecting:
            self._counters.policy.calls += calls
            self._counters.policy.samples += calls * usual.batch
        return calls

    def _end_watched(self, name: str, envs: int) -> None:
        recorder, gaps, since = self._recorder, self.gaps, self._recorder.last
        is_whole = self._began_at is not None and since in (self._began_at, self.policy.latest_call_at)
        call, is_filed = self._file_the_policy(name, envs)
        policy_s = 0.0
        if call is not None and is_filed:
            policy_s = self.ended - call.began
            gap_s = call.at - self._before_the_network + policy_s
        elif self.call_ended_at == since:
            recorder.refile_stretch(self.marks.between)
            gap_s = recorder.last - since
        else:
            is_whole, gap_s = False, recorder.clock() - since
        if is_whole:
            gap_s = max(self.ended - self.began, policy_s)
        else:
            gaps.note_interruption()
            gaps.interruptions_follow_rollout_work = self._has_filed_its_start
        usual = gaps.whole if is_whole else gaps.interrupted
        if name == "step" and gaps.drawn_as is usual:
            variance = usual.note_watched(gap_s, policy_s, call.batch if call else 0)
            if variance:
                self._add_variance(variance, recorder.frame_of(self.marks.between) if is_whole else recorder.frame)

    def _file_the_policy(self, name: str, envs: int) -> tuple[NetworkCall | None, bool]:
        """Return its call, if one was seen, and whether the time since has been filed as its."""
        recorder = self._recorder
        self.policy.start()
        call = self.policy.take(envs, self.is_collecting()) if name == "step" else None
        if call is None:
            return None, False
        self._policy_batch = call.batch
        if call.at != recorder.last or not may_file_in(recorder.frame):
            return call, False
        recorder.refile_stretch(self.marks.policy, is_call=True)
        return call, True

    def _add_variance(self, variance: float, rest: Frame) -> None:
        """What the policy gets too much, the rest gets too little. Only a phase that holds both stays exact."""
        for node in self._recorder.frame_of(self.marks.policy).node.with_parents() ^ rest.node.with_parents():
            node.variance += variance
            node.is_sampled = True
