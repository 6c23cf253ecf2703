"""Files environments' steps and resets under `rollout`, with the policy's calls between them, and counts them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from lightning_prof._errors import Guard
from lightning_prof._phases import EVALUATION
from lightning_prof.collectors.base import Collector, Section
from lightning_prof.collectors.policy import PolicyWatch
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS
from lightning_prof.hooks.installer import installed
from lightning_prof.recording.counters import ENV_STEPS, EPISODES, Counters
from lightning_prof.recording.marks import Mark, automatic_phase, this_thread
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.rollouts import Rollouts
from lightning_prof.report.schema import Report

_CALLS = {name: automatic_phase(f"rollout/env_{name}") for name in ("step", "reset")}
_ROLLOUT, _POLICY = automatic_phase("rollout"), automatic_phase("rollout/policy")
_UNDIVIDED = {"rollout", *EVALUATION, *(f"{name}/rollout" for name in EVALUATION)}

_Call = tuple[str, int, Mark | None]  # its name, the environments that it is for, and the phase that was opened for it


class RolloutWatch(Collector):
    """Time between two calls of an environment, with no other phase between them, belongs to the rollout too."""

    job = "watching the environments"

    def __init__(
        self,
        timeline: Timeline,
        counters: Counters,
        guard: Guard,
        user_paths: Callable[[], tuple[str, ...]],
        updates: Callable[[], int],
        detects_envs: bool,
    ) -> None:
        self._timeline, self._recorder, self._counters, self._guard = timeline, timeline.recorder, counters, guard
        self._updates, self._detects_envs = updates, detects_envs
        self._policy = PolicyWatch(timeline.recorder, guard, user_paths, self._network_called)
        self._undo = ExitStack()
        self._call: _Call | None = None
        self._call_ended_at: float | None = None
        self._policy_batch = 0
        self._rounds = 0
        self._round_began_at: int | None = None

    def start(self) -> None:
        if self._detects_envs:
            self._undo.callback(self._policy.stop)
            self._undo.enter_context(installed(ENVIRONMENT_HOOKS, self._guard))
            self._recorder.env_watch, self._counters.on_env_steps = self, self._steps_counted

    def give_up(self) -> None:
        self._recorder.env_watch = self._counters.on_env_steps = None
        self._undo.close()

    def stop(self, error: BaseException | None) -> None:
        self.give_up()

    def section(self, times: Report) -> Section:
        if "rollout" not in times.phases and ENV_STEPS not in self._counters.totals():
            return {}
        policy, rollouts = self._policy, Rollouts(self._updates(), self._rounds or None)
        if policy.has_given_way:
            reason = "the policy is not watched in a run that uses torch.compile"
            return {"rollouts": rollouts, "unmeasured": {"rollouts.policy_batch": reason}}
        if policy.calls:
            rollouts.policy_calls, rollouts.policy_place = policy.calls, policy.place
            rollouts.policy_batch = policy.samples / policy.calls
        return {"rollouts": rollouts}

    # What the wrappers of `step` and `reset` call

    def follows(self, name: str) -> bool:
        """Only the outermost wrapper's call counts. A step may reset an environment, but a reset takes no steps."""
        return self._call is None or (name, self._call[0]) == ("reset", "step")

    def call_begins(self, name: str, envs: int) -> _Call | None:
        outer = self._call
        mark = _CALLS[name] if self._may_file() else None
        if outer is None:
            self._guarded(self._file_what_came_before, name, envs)
        if mark is not None:
            self._recorder.enter(mark)
        self._call = (name, envs, mark)
        return outer

    def call_ended(self, outer: _Call | None, result: Any, error: BaseException | None) -> None:
        if self._call is None:  # a signal handler has raised as the call ended
            return
        (name, envs, mark), self._call = self._call, outer
        if mark is not None:
            self._recorder.leave(mark, None, error)
        self._call_ended_at = self._recorder.last if mark is not None and outer is None else None
        if name == "step" and error is None and not self._is_evaluating():
            self._guarded(self._count_step, envs, result)

    # Filing and counting

    def _guarded(self, function: Callable[..., None], *args: Any) -> None:
        if not self._guard.call(self.job, function, *args):
            self.give_up()

    def _may_file(self) -> bool:
        """The user's marks win, unless they say no more than `rollout` or `validation`."""
        frame = self._recorder.frame
        return frame.opener is None or frame.opener.automatic or frame.node.path in _UNDIVIDED

    def _is_evaluating(self) -> bool:
        return self._recorder.frame.evaluation is not None

    def _file_what_came_before(self, name: str, envs: int) -> None:
        recorder = self._recorder
        self._policy.start()
        call = self._policy.take(envs, not self._is_evaluating()) if name == "step" else None
        if call is not None:
            self._policy_batch = call.batch
        if call is not None and call.at == recorder.last and self._may_file():
            recorder.refile_stretch(_POLICY, is_call=True)
        elif self._call_ended_at == recorder.last:
            recorder.refile_stretch(_ROLLOUT)

    def _network_called(self, batch: int) -> None:
        """What led up to it is the rollout's if this looks like the policy again, and not like the first update."""
        is_between_steps = self._call_ended_at == self._recorder.last and batch == self._policy_batch
        self._recorder.refile_stretch(_ROLLOUT if is_between_steps else None)
        self._call_ended_at = None

    def _count_step(self, envs: int, result: Any) -> None:
        self._note_round()
        seen = self._counters.seen
        seen[ENV_STEPS] = seen.get(ENV_STEPS, 0) + int(envs)
        ended = _episodes_ended(result)
        if ended is not None:
            seen[EPISODES] = seen.get(EPISODES, 0) + ended

    def _steps_counted(self) -> None:
        """The user has counted steps, perhaps of an environment that cannot be seen."""
        if this_thread.recorder is self._recorder and not self._is_evaluating():
            self._guarded(self._note_counted_step)

    def _note_counted_step(self) -> None:
        self._note_round()
        self._policy.start()
        self._policy.take(1, is_counted=True)

    def _note_round(self) -> None:
        if self._round_began_at != self._timeline.steps_done:
            self._round_began_at = self._timeline.steps_done
            self._rounds += 1


def _episodes_ended(result: Any) -> int | None:
    """From `terminated` and `truncated`, or from `dones`. Flags on a GPU are not read, as that would wait for it."""
    flags = result[2:-1] if isinstance(result, tuple) else ()
    if all(isinstance(flag, bool | np.bool_) for flag in flags):
        return int(any(flags)) if flags else None
    if all(isinstance(flag, np.ndarray | int) or getattr(flag, "is_cpu", False) for flag in flags):
        return int(np.count_nonzero(np.logical_or(np.asarray(flags[0]), np.asarray(flags[-1]))))
    return None
