"""Files environments' steps and resets under `rollout`, with the policy's calls between them, and counts them."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from lightning_prof._errors import Guard
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.collectors.purposes import Purposes
from lightning_prof.collectors.rollouts.actors import ActorWatch
from lightning_prof.collectors.rollouts.gap_watch import GapWatch
from lightning_prof.collectors.rollouts.inner_envs import InnerEnvs
from lightning_prof.collectors.rollouts.marks import COLLECTING, EVALUATING, Marks, may_file_in
from lightning_prof.collectors.rollouts.quick_steps import QuickSteps
from lightning_prof.hardware.host import children_cpu_seconds
from lightning_prof.hooks.env_results import envs_in_result, episodes_ended, is_truncated
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS, envs_in, library_of_environment, unwrapped
from lightning_prof.hooks.installer import installed
from lightning_prof.recording.counters import ENV_STEPS, EPISODES, Counters
from lightning_prof.recording.marks import Mark, this_thread
from lightning_prof.recording.recorder import Shortcut
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.rollouts import Rollouts
from lightning_prof.report.schema import Report

_LEAST_CALLS_FOR_CPU_TIME = 128  # the system counts it in ticks of 10 ms
_LEAST_CALLS_TO_UNHOOK = 256  # before that, it would take longer than it saves
_LONGEST_NAME = 60
_MOST_KNOWN = 4096


class _Known(NamedTuple):
    env: weakref.ref[Any]
    size: int  # how many environments it steps at once
    marks: Marks  # those of its latest call


# Its name, its environment's id and size, the phase that was opened for it, and the call that it is inside
_Call = tuple[str, int | None, int, Mark | None, "_Call | None"]


class RolloutWatch(Collector):
    """Times and counts every call of an environment, and tells collection from evaluation."""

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
        self._undo = ExitStack()
        self._call: _Call | None = None
        self._collection: Mark | None = None  # the phase of a library's collector, while that runs
        self._envs = 1  # of the latest step
        self._step_calls = self._looked_at = 0
        self._workers_cpu_s: float | None = None  # at the latest look
        self._round_began_at: int | None = None
        self._round_steps = 0  # the updates' steps, in the round before the open one
        self._known: dict[int, _Known] = {}  # by the id of the environment
        self._inner_envs = InnerEnvs()
        self._size = 0  # of the environment of the latest call
        self._truncated: tuple[int | None, int] | None = None  # the id and the calls so far, at the latest such step
        self._watch = GapWatch(timeline.recorder, counters, guard, user_paths)
        self._policy, self._gaps = self._watch.policy, self._watch.gaps
        self._quick = QuickSteps(timeline.recorder, counters, self._watch, self, self._known_size)
        self._actors = ActorWatch(timeline.recorder, guard, purposes, lambda: may_file_in(timeline.recorder.frame))

    def start(self) -> None:
        if self._detects_envs:
            self._undo.callback(self._policy.stop)
            self._undo.callback(self._actors.stop)
            if self.watches_actors:
                self._actors.start()
            self._undo.enter_context(installed(ENVIRONMENT_HOOKS, self._guard))
            self._undo.callback(self._inner_envs.hook)  # a script may go on to another run
            self._recorder.env_watch, self._counters.on_env_steps = self, self._steps_counted
            self._recorder.shortcuts["step"] = Shortcut(self._quick.begins, self._quick.ended)
            self._recorder.shortcuts["reset"] = Shortcut(partial(self.call_begins, "reset"), self.call_ended)
            self._recorder.shortcuts["collect"] = Shortcut(self._collection_begins, self._collection_ended)

    def give_up(self) -> None:
        if self._quick.is_open:
            self._close_quick_steps()
        for name in ("step", "reset", "collect"):
            self._recorder.shortcuts.pop(name, None)
        self._recorder.env_watch = self._recorder.quiet_gap = self._counters.on_env_steps = None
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

    def call_begins(self, name: str, env: object) -> bool:
        """Return True for a call that does not count."""
        recorder, budget = self._recorder, self._recorder.budget
        spent_s, began = budget.spent_s, recorder.clock()
        if self._quick.is_open:
            self._close_quick_steps()
        outer = self._call
        if outer is not None and (name, outer[0]) != ("reset", "step"):
            return True
        if name == "reset":
            self._truncated = None
        self._watch.ended = began - spent_s
        try:
            if outer is None:
                self._file_what_came_before(name, env)
        except Exception as fault:  # noqa: BLE001 - it becomes a warning
            self.fail(fault)
        mark = self._watch.marks.calls[name] if may_file_in(recorder.frame) else None
        if mark is not None:
            recorder.enter(mark)
        self._call = (name, id(env), self._size, mark, outer)
        budget.spent_s = spent_s + recorder.clock() - began
        return False

    def call_ended(self, result: Any, error: BaseException | None) -> None:
        recorder, budget = self._recorder, self._recorder.budget
        spent_s, began = budget.spent_s, recorder.clock()
        if self._quick.is_open:
            self._close_quick_steps()
        if self._call is None:  # a signal handler has raised as the call ended
            return
        name, env_id, envs, mark, outer = self._call
        self._call = outer
        if mark is not None:
            recorder.leave(mark, None, error)
        self._watch.call_ended_at = recorder.last if mark is not None and outer is None else None
        if error is not None or outer is not None:
            return
        try:
            if name == "step":
                self._note_step(env_id, envs, result)
            else:  # a reset leaves the gap as it was
                self._watch.begin(self._watch.is_watching, envs, result)
        except Exception as fault:  # noqa: BLE001 - it becomes a warning
            self.fail(fault)
        self._watch.began = began - spent_s
        budget.spent_s = spent_s + recorder.clock() - began

    def fail(self, fault: Exception) -> None:
        self._guard.note_fault(self.job, fault)
        self.give_up()

    def is_between_steps(self) -> bool:
        return self._recorder.last in (self._watch.call_ended_at, self._recorder.quiet_gap)

    def has_just_seen_a_call(self) -> bool:
        return self._policy.has_just_seen_a_call()

    def actor_calls(self) -> None:
        self._guard.call(self.job, self._inner_envs.note_actor)

    def actor_stepped(self, envs: int, result: Any) -> None:
        # A vector may step its environments on a pool of threads, and has then counted them itself.
        is_part_of_a_vector = self._quick.is_in_a_step or self._call is not None
        if not is_part_of_a_vector and threading.get_ident() != self._counters.thread:
            self._guard.call(self.job, self._count_actors_step, envs, result)

    def _count_actors_step(self, envs: int, result: Any) -> None:
        if self._actors.collects_on_this_thread():
            self._count_step(envs, result, episodes_ended(result))

    # What the wrapper of a library's collector calls

    def _collection_begins(self, collector: object) -> bool:
        """Return True for a call that does not count."""
        if self._collection is not None or not may_file_in(self._recorder.frame):
            return True
        if self._quick.is_open:
            self._close_quick_steps()
        if not self._guard.call(self.job, self._choose_marks):
            self.give_up()
            return True
        self._collection = self._watch.marks.between
        self._recorder.enter(self._collection)
        return False

    def _collection_ended(self, result: Any, error: BaseException | None) -> None:
        mark, self._collection = self._collection, None
        if mark is not None:
            self._recorder.leave(mark, None, error)

    # Filing and counting

    def _close_quick_steps(self) -> None:
        if self._quick.is_in_a_step:
            self._call = ("step", self._quick.env_id, self._quick.size, self._watch.marks.calls["step"], None)
        self._step_calls += self._quick.close()

    def _file_what_came_before(self, name: str, env: object) -> None:
        size = self._known_size(env) if name == "step" else None
        if size is not None and self._watch.end_as_whole():
            self._size = size
            return
        self._choose_marks()
        size = self._known_size(env)
        # A vector may have another size after a reset. A single environment resets far more often, and stays single.
        self._size = self._get_to_know(env) if size is None or (name == "reset" and size != 1) else size
        self._watch.end(name, self._size or self._envs)
        if name == "step" and self._step_calls >= 2 * self._looked_at and self._watch.is_collecting():
            self._look_at_the_environment(env, self._size or self._envs)  # ever more rarely

    def _choose_marks(self) -> None:
        """Where no phase says what the episodes are for, the function that plays them may."""
        if self._collection is not None:  # they were chosen as it began
            return
        frame = self._recorder.frame
        is_said = frame.evaluation is not None or frame.node.top == "rollout" or not may_file_in(frame)
        marks = EVALUATING if not is_said and self._purposes.is_evaluation() else COLLECTING
        if marks is EVALUATING:
            self._timeline.evaluations.note_piece(self._timeline.steps_done)
        elif frame.evaluation is None:
            self._timeline.evaluations.note_collection()
        self._watch.change_to(marks)

    def _known_size(self, env: object) -> int | None:
        """None unless its latest call was for the present purpose too. A loop may step many environments in turn."""
        known = self._known.get(id(env))
        if known is None or known.marks is not self._watch.marks or known.env() is not env:
            return None
        return known.size

    def _get_to_know(self, env: object) -> int:
        """Return its size."""
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._inner_envs.note_env(env)
        size = envs_in(env)
        self._known[id(env)] = _Known(weakref.ref(env), size, self._watch.marks)
        return size

    def _look_at_the_environment(self, env: object, envs: int) -> None:
        clues = self._counters.environment
        clues.env_class = type(unwrapped(env)).__name__[:_LONGEST_NAME]
        clues.env_library, clues.envs = library_of_environment(env), envs
        calls_between = self._step_calls - self._looked_at
        self._looked_at = self._step_calls
        if self._step_calls >= _LEAST_CALLS_TO_UNHOOK:
            self._inner_envs.unhook_if_unneeded()
        if envs > 1 and self._step_calls >= _LEAST_CALLS_FOR_CPU_TIME:
            earlier_s, self._workers_cpu_s = self._workers_cpu_s, children_cpu_seconds()
            if earlier_s is not None:
                clues.worker_cpu_s = max(self._workers_cpu_s - earlier_s, 0.0) / calls_between

    def _note_step(self, env_id: int | None, envs: int, result: Any) -> None:
        """Count it, and choose whether the gap after it is watched."""
        ended, is_collecting = episodes_ended(result), self._watch.is_collecting()
        if is_collecting:
            if self._round_began_at != self._timeline.steps_done:
                self._note_round()
            if ended and is_truncated(result) and self._goes_on_past_the_limit(env_id):
                ended = 0
            self._envs = self._count_step(envs, result, ended)
            self._step_calls += 1
        self._watch.begin(self._gaps.step_ended(self._recorder.last, ended != 0, is_collecting), envs, result)
        if self._recorder.quiet_gap is not None:
            self._quick.open()

    def _goes_on_past_the_limit(self, env_id: int | None) -> bool:
        """A loop may ignore `truncated`. Each further step then says so again, though it ends no other episode."""
        before, self._truncated = self._truncated, (env_id, self._step_calls)
        return before == (env_id, self._step_calls - 1)

    def _count_step(self, envs: int, result: Any, ended: int | None) -> int:
        """Return how many environments took it."""
        envs = envs or envs_in_result(result)
        self._counters.add_seen(ENV_STEPS, envs)
        if ended or (ended == 0 and EPISODES not in self._counters.seen):
            self._counters.add_seen(EPISODES, ended)
        return envs

    def _steps_counted(self) -> None:
        """The user has counted steps, perhaps of an environment that cannot be seen."""
        if this_thread.recorder is not self._recorder or self._recorder.frame.evaluation is not None:
            return
        if not self._guard.call(self.job, self._note_counted_step):
            self.give_up()

    def _note_counted_step(self) -> None:
        self._note_round()
        if self._watch.is_watching or not self._step_calls:  # or else the gaps' division counts its calls
            self._policy.start()
            self._policy.take(1, is_counted=True)

    def _note_round(self) -> None:
        step, before = self._timeline.steps_done, self._round_began_at
        if step == before:
            return
        if self._quick.is_open:
            self._close_quick_steps()
        self._round_began_at, self._round_steps = step, 0 if before is None else step - before
        self._counters.rounds += 1
        self._gaps.note_update()
        # It hardly matters if the first of a long rollout's calls of the policy is missed.
        if self._round_steps > 1 and self._watch.has_skipped_any and self._gaps.are_rollouts_long:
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
