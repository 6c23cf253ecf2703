"""Files environments' steps and resets under `rollout`, with the policy's calls between them, and counts them."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from lightning_prof._errors import Guard
from lightning_prof._phases import EVALUATION
from lightning_prof.collectors.actors import ActorWatch
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.collectors.gaps import Gaps, UsualGap
from lightning_prof.collectors.policy import Observations, PolicyWatch
from lightning_prof.collectors.purposes import Purposes
from lightning_prof.hardware.host import children_cpu_seconds
from lightning_prof.hooks.env_results import elements_observed, envs_in_result, episodes_ended
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS, envs_in, library_of_environment, unwrapped
from lightning_prof.hooks.events import BLOCKS, send
from lightning_prof.hooks.installer import installed
from lightning_prof.recording.counters import ENV_STEPS, EPISODES, Counters
from lightning_prof.recording.marks import Mark, automatic_phase, this_thread
from lightning_prof.recording.recorder import Shortcut
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.rollouts import Rollouts
from lightning_prof.report.schema import Report

_LEAST_CALLS_FOR_CPU_TIME = 128  # the system counts it in ticks of 10 ms
_LONGEST_NAME = 60
_MOST_KNOWN = 4096
_METHODS = ("step", "reset")
_UNDIVIDED = {"rollout", *EVALUATION, *(f"{name}/rollout" for name in EVALUATION)}


class _Marks:
    """The phases of the episodes that are filed under one path."""

    def __init__(self, path: str) -> None:
        self.between = automatic_phase(path)
        self.policy = automatic_phase(f"{path}/policy")
        # Only the outermost wrapper's call counts. A step may reset an environment, but a reset takes no steps.
        self.calls = {
            "step": automatic_phase(f"{path}/env_step", ignores=("step", *BLOCKS)),
            "reset": automatic_phase(f"{path}/env_reset", ignores=("step", "reset", *BLOCKS)),
        }


_COLLECTING, _EVALUATING = _Marks("rollout"), _Marks("validation/rollout")


class _Known(NamedTuple):
    env: weakref.ref[Any]
    size: int  # how many environments it steps at once
    marks: _Marks  # those of its latest call


# Its name, the environments that it is for, the phase that was opened for it, and the call that it is inside
_Call = tuple[str, int, Mark | None, "_Call | None"]


class RolloutWatch(Collector):
    """Time between two calls of an environment, with no other phase between them, belongs to the rollout too.

    Every call is timed and counted. Where steps are quick, only some of the gaps between them are watched for the
    policy's call, and the others are divided as those were.
    """

    job = "watching the environments"
    watches_actors = True
    _wake_at = NEVER

    def __init__(
        self,
        timeline: Timeline,
        counters: Counters,
        guard: Guard,
        user_paths: Callable[[], tuple[str, ...]],
        updates: Callable[[], int],
        purposes: Purposes,
        detects_envs: bool,
    ) -> None:
        self._timeline, self._recorder, self._counters, self._guard = timeline, timeline.recorder, counters, guard
        self._updates, self._purposes, self._detects_envs = updates, purposes, detects_envs
        self._policy = PolicyWatch(timeline.recorder, counters, guard, user_paths, self._network_called)
        self._undo = ExitStack()
        self._call: _Call | None = None
        self._call_ended_at: float | None = None
        self._marks = _COLLECTING
        self._evaluated_at: int | None = None  # the step of the latest evaluation
        self._envs = 1  # of the latest step
        self._step_calls = self._looked_at = 0
        self._workers_cpu_s: float | None = None  # at the latest look
        self._policy_batch = 0  # of the latest call that was seen
        self._round_began_at: int | None = None
        self._round_steps = 0  # the updates' steps, in the round before the open one
        self._known: dict[int, _Known] = {}  # by the id of the environment
        self._size = 0  # of the environment of the latest call
        self._gaps = Gaps(timeline.recorder.budget)
        self._is_watching = True  # the open gap
        self._gap_began_at: float | None = None  # of a watched one, as long as only the policy has come in it
        self._has_a_tail = False  # whether some of that gap has been filed before the next call
        self._before_the_policy = 0.0  # the last boundary before the latest call of a network
        self.unwatched_gap: float | None = None
        self.has_skipped_a_block = False
        self._actors = ActorWatch(timeline.recorder, guard, purposes, self._may_file)

    def start(self) -> None:
        if self._detects_envs:
            self._undo.callback(self._policy.stop)
            self._undo.callback(self._actors.stop)
            if self.watches_actors:
                self._actors.start()
            self._undo.enter_context(installed(ENVIRONMENT_HOOKS, self._guard))
            self._recorder.env_watch, self._counters.on_env_steps = self, self._steps_counted
            for name in _METHODS:
                self._recorder.shortcuts[name] = Shortcut(partial(self._call_begins, name), self._call_ended)

    def give_up(self) -> None:
        for name in _METHODS:
            self._recorder.shortcuts.pop(name, None)
        self._recorder.env_watch = self._counters.on_env_steps = None
        self._undo.close()

    def stop(self, error: BaseException | None) -> None:
        self.give_up()

    def section(self, times: Report) -> Section:
        if "rollout" not in times.phases and ENV_STEPS not in self._counters.totals():
            return {}
        policy, rollouts = self._counters.policy, Rollouts(self._updates(), self._counters.rounds or None)
        section = {"rollouts": rollouts, **self._counters.environment.as_section()}
        if self._policy.has_given_way:
            reason = "the policy is not watched in a run that uses torch.compile"
            return section | {"unmeasured": {"rollouts.policy_batch": reason}}
        if policy.calls:
            rollouts.policy_calls, rollouts.policy_place = policy.calls, policy.place
            rollouts.policy_batch = policy.samples / policy.calls
        return section

    # What the wrappers of `step` and `reset` call

    def _call_begins(self, name: str, env: object) -> bool:
        """Return True for a call that does not count."""
        recorder, outer = self._recorder, self._call
        if outer is not None and (name, outer[0]) != ("reset", "step"):
            return True
        budget = recorder.budget
        spent_s, began = budget.spent_s, recorder.clock()
        if outer is None and name == "step" and self.unwatched_gap == recorder.last and self._goes_on(env):
            self._divide_the_gap(self._gaps.whole, self._marks.between)
        elif outer is None:
            self._guarded(self._file_what_came_before, name, env)
        frame = recorder.frame
        mark = self._marks.calls[name] if not frame.is_marked or frame.node.path in _UNDIVIDED else None
        if mark is not None:
            recorder.enter(mark)
        self._call = (name, self._size, mark, outer)
        budget.spent_s = spent_s + recorder.clock() - began
        return False

    def _goes_on(self, env: object) -> bool:
        """Whether its latest call was for the present purpose too. A loop may step many environments in turn."""
        known = self._known.get(id(env))
        if known is None or known.marks is not self._marks or known.env() is not env:
            return False
        self._size = known.size
        return True

    def _call_ended(self, result: Any, error: BaseException | None) -> None:
        if self._call is None:  # a signal handler has raised as the call ended
            return
        recorder = self._recorder
        name, envs, mark, outer = self._call
        self._call = outer
        if mark is not None:
            recorder.leave(mark, None, error)
        self._call_ended_at = recorder.last if mark is not None and outer is None else None
        if error is not None or outer is not None:
            return
        try:
            self._note_result(name, envs, result)
        except Exception as fault:  # noqa: BLE001 - it becomes a warning
            self._guard.note_fault(self.job, fault)
            self.give_up()
        if mark is not None:
            recorder.budget.spent_s += recorder.clock() - recorder.last

    def is_between_steps(self) -> bool:
        return self._call_ended_at == self._recorder.last

    def has_just_seen_a_call(self) -> bool:
        return self._policy.has_just_seen_a_call()

    def actor_stepped(self, envs: int, result: Any) -> None:
        # A vector may step its environments on a pool of threads, and has then counted them itself.
        is_part_of_a_vector = self._call is not None
        if not is_part_of_a_vector and threading.get_ident() != self._counters.thread:
            self._guard.call(self.job, self._count_actors_step, envs, result)

    def _count_actors_step(self, envs: int, result: Any) -> None:
        if self._actors.collects_on_this_thread():
            self._count_step(envs, result, episodes_ended(result))

    # Filing and counting

    def _guarded(self, function: Callable[..., None], *args: Any) -> None:
        if not self._guard.call(self.job, function, *args):
            self.give_up()

    def _may_file(self) -> bool:
        """The user's marks win, unless they say no more than `rollout` or `validation`."""
        frame = self._recorder.frame
        return not frame.is_marked or frame.node.path in _UNDIVIDED

    def _is_evaluating(self) -> bool:
        return self._recorder.frame.evaluation is not None or self._marks is _EVALUATING

    def _choose_marks(self) -> None:
        """Where no phase says what the episodes are for, the function that plays them may."""
        frame = self._recorder.frame
        is_said = frame.evaluation is not None or frame.node.top == "rollout" or not self._may_file()
        marks = _EVALUATING if not is_said and self._purposes.is_evaluation() else _COLLECTING
        if marks is _EVALUATING and (self._marks is not marks or self._evaluated_at != self._timeline.steps_done):
            self._recorder.tree.by_path["validation"].calls += 1
            self._evaluated_at = self._timeline.steps_done
        if marks is not self._marks:  # what lies between an evaluation and a collection is part of neither
            self._marks, self._call_ended_at = marks, None

    def _file_what_came_before(self, name: str, env: object) -> None:
        recorder, gaps = self._recorder, self._gaps
        was_expected = gaps.drawn_as is gaps.interrupted and self._call_ended_at != recorder.last
        if name == "step" and not self._is_watching and was_expected and self._goes_on(env):
            gaps.note_interruption()
            self._divide_the_gap(gaps.interrupted, None)
            return
        self._choose_marks()
        if name == "reset" or not self._goes_on(env):
            self._get_to_know(env)
        if not self._is_watching and self._call_ended_at == recorder.last:
            if name == "step":
                self._divide_the_gap(gaps.whole, self._marks.between)
            else:
                recorder.refile_stretch(self._marks.between)
            return
        self._file_a_watched_gap(name)
        if name == "step" and not self._is_evaluating():
            self._step_calls += 1
            if self._step_calls >= 2 * self._looked_at:  # ever more rarely
                self._look_at_the_environment(env, self._size or self._envs)

    def _get_to_know(self, env: object) -> None:
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._size = envs_in(env)
        self._known[id(env)] = _Known(weakref.ref(env), self._size, self._marks)

    def _file_a_watched_gap(self, name: str) -> None:
        recorder, policy, gaps, began_at = self._recorder, self._policy, self._gaps, self._gap_began_at
        is_whole = began_at is not None and recorder.last in (began_at, policy.latest_call_at)
        since = recorder.last
        policy.start()
        call = policy.take(self._size or self._envs, not self._is_evaluating()) if name == "step" else None
        if call is not None:
            self._policy_batch = call.batch
        policy_s = 0.0
        if call is not None and call.at == recorder.last and self._may_file():
            recorder.refile_stretch(self._marks.policy, is_call=True)
            since, policy_s = self._before_the_policy, recorder.last - call.at
        elif self._call_ended_at == recorder.last:
            recorder.refile_stretch(self._marks.between)
        else:
            is_whole = False
        if not is_whole:
            gaps.note_interruption()
        if not is_whole and self._is_watching:
            gaps.note_tail(self._has_a_tail)
        usual = gaps.whole if is_whole else gaps.interrupted
        if not self._is_watching:  # it is too late for this gap, or for what is left of it after a reset
            gaps.drawn_as = None
        if name == "step" and gaps.drawn_as is usual:
            gap_s = (recorder.last if policy_s or is_whole else recorder.clock()) - since
            variance = usual.note_watched(gap_s, policy_s, 0 if call is None else call.batch)
            if variance:
                recorder.frame_of(self._marks.policy).node.variance += variance
        self._is_watching, self.unwatched_gap = True, None

    def _divide_the_gap(self, usual: UsualGap, rest: Mark | None) -> None:
        """The policy is taken to have been called as in the gaps that were watched. None stands for the open phase."""
        recorder, is_call = self._recorder, usual.next_has_a_call()
        if usual.share and (rest is not None or self._may_file()):
            recorder.divide_stretch(rest, self._marks.policy, usual.share, usual.longest_s, is_call)
        elif rest is not None:
            recorder.refile_stretch(rest)
        if recorder.frame.evaluation is None and self._marks is _COLLECTING:
            self._step_calls += 1
            if is_call:
                policy = self._counters.policy
                policy.calls += 1
                policy.samples += usual.batch

    def _look_at_the_environment(self, env: object, envs: int) -> None:
        clues = self._counters.environment
        clues.env_class = type(unwrapped(env)).__name__[:_LONGEST_NAME]
        clues.env_library, clues.envs = library_of_environment(env), envs
        calls_between = self._step_calls - self._looked_at
        self._looked_at = self._step_calls
        if envs > 1 and self._step_calls >= _LEAST_CALLS_FOR_CPU_TIME:
            earlier_s, self._workers_cpu_s = self._workers_cpu_s, children_cpu_seconds()
            if earlier_s is not None:
                clues.worker_cpu_s = max(self._workers_cpu_s - earlier_s, 0.0) / calls_between

    def _network_called(self, batch: int) -> None:
        """What led up to it is the rollout's if this looks like the policy again, and not like the first update."""
        self._before_the_policy = self._recorder.last
        is_between_steps = self._call_ended_at == self._recorder.last and batch == self._policy_batch
        self._recorder.refile_stretch(self._marks.between if is_between_steps else None)
        if is_between_steps:
            self._has_a_tail = True
        else:
            self._gap_began_at = None
        self._call_ended_at = None

    def _note_result(self, name: str, envs: int, result: Any) -> None:
        """Count a step, and choose whether the gap after the call is watched. A reset leaves that as it was."""
        gaps, is_watched = self._gaps, self._is_watching
        if name == "step":
            ended = episodes_ended(result)
            is_collecting = self._recorder.frame.evaluation is None and self._marks is _COLLECTING
            if is_collecting:
                if self._round_began_at != self._timeline.steps_done:
                    self._note_round()
                self._envs = self._count_step(envs, result, ended)
            is_watched = gaps.step_ended(self._recorder.last, ended != 0, is_collecting)
        is_whole = gaps.drawn_as is gaps.whole
        if is_watched or (is_whole and self._call_ended_at is None):
            self._watch_the_gap(envs, result)
            return
        if self._is_watching:
            self._policy.pause()
            self._is_watching, self._gap_began_at, gaps.has_skipped_any = False, None, True
        if is_whole:
            self.unwatched_gap = self._call_ended_at
        else:
            self._expect_other_phases()

    def _watch_the_gap(self, envs: int, result: Any) -> None:
        elements = elements_observed(result)
        self._policy.observations = Observations(elements, envs) if envs and elements is not None else None
        self._expect_other_phases()
        self._is_watching, self._gap_began_at, self._has_a_tail = True, self._call_ended_at, False
        self._policy.start()

    def _expect_other_phases(self) -> None:
        if not self._is_watching and self._call_ended_at is not None and self._recorder.listeners:
            self._recorder.refile_stretch(self._marks.between)  # a device needs to be told of it
            self._call_ended_at = self._recorder.last
        self.unwatched_gap = None
        if self.has_skipped_a_block and torch.is_grad_enabled():  # the loop looks out for its update from there on
            self.has_skipped_a_block = False
            send("gradients_on")

    def _count_step(self, envs: int, result: Any, ended: int | None) -> int:
        """Return how many environments took it."""
        envs = envs or envs_in_result(result)
        self._counters.add_seen(ENV_STEPS, envs)
        if ended or (ended == 0 and EPISODES not in self._counters.seen):
            self._counters.add_seen(EPISODES, ended)
        return envs

    def _steps_counted(self) -> None:
        """The user has counted steps, perhaps of an environment that cannot be seen."""
        if this_thread.recorder is self._recorder and self._recorder.frame.evaluation is None:
            self._guarded(self._note_counted_step)

    def _note_counted_step(self) -> None:
        self._note_round()
        if self._is_watching:
            self._policy.start()
            self._policy.take(1, is_counted=True)

    def _note_round(self) -> None:
        step, before = self._timeline.steps_done, self._round_began_at
        if step == before:
            return
        self._round_began_at, self._round_steps = step, 0 if before is None else step - before
        self._counters.rounds += 1
        self._gaps.note_update()
        # It hardly matters if the first of a long rollout's calls of the policy is missed.
        if self._round_steps > 1 and self._gaps.has_skipped_any and self._gaps.are_rollouts_long:
            self.wake_at = step

    def batch_done(self, batch: Any) -> None:
        """The policy is not watched for among a round's updates, as long as the round before has shown more to come."""
        last_step = (self._round_began_at or 0) + self._round_steps - 1
        if self._timeline.steps_done <= last_step:
            self._policy.pause()
            self.wake_at = last_step
        else:
            self._policy.start()
            self.wake_at = NEVER
