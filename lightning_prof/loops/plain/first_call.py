"""Finds where an update begins, and its batch, in a loop that collects its own data and has no loader.

The sign is the step's first call of a module with gradients. Elsewhere that call's first dimension could as well be
time or the nodes of a graph, so no other loop is read this way.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from lightning_prof._origins import PROFILER, library_of
from lightning_prof._phases import GENERATE
from lightning_prof.collectors.rollouts.gaps import LONG_ROLLOUT
from lightning_prof.collectors.rollouts.policy import batch_of
from lightning_prof.hooks.dynamo import uses_compile
from lightning_prof.hooks.module_calls import ModuleCallHook, is_inside_a_forward_pass
from lightning_prof.loops.plain.steps import StepTracker
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.marks import this_thread
from lightning_prof.recording.timeline import Timeline

_MOST_MODULES = 64
_MOST_CALLS = 256

_Site = tuple[int, int, int]  # the ids of a module and of the code that calls it, and the offset there
_Call = tuple[_Site | None, int]  # with its batch


class _PolicyWithGradients:
    """Tells such a policy's calls from an update's, by what has followed them before."""

    def __init__(self) -> None:
        self.has_acted = False  # since the latest backward pass
        self.latest: _Call | None = None  # unless the rollout has gone on since
        self._is_its_call: dict[_Call, bool] = {}

    def takes(self, call: _Call) -> bool:
        if not self._is_its_call.get(call):
            return False
        self.has_acted, self.latest = True, call
        return True

    def is_still_acting(self, batch: int) -> bool:
        """Whether the module that is now called is one of its layers, or a critic beside it."""
        return self.latest is not None and (batch == self.latest[1] or is_inside_a_forward_pass())

    def note_rollout_after(self, call: _Call) -> None:
        """An update's call stays one, as PPO may call an update off."""
        if len(self._is_its_call) < _MOST_CALLS:
            self._is_its_call.setdefault(call, True)

    def note_backward_after(self, call: _Call) -> None:
        if call in self._is_its_call or len(self._is_its_call) < _MOST_CALLS:
            self._is_its_call[call] = False


class FirstCallWatch:
    """Sets a hook on all modules wherever an update may begin. The first module that is called takes it off again.

    Where every step has had the same number of samples, a step that gets no close look is taken to have that many.
    """

    def __init__(self, timeline: Timeline, tracker: StepTracker, send: Callable[..., None]) -> None:
        """`send` passes an event on through the driver's guard."""
        self._timeline, self._recorder, self._tracker, self._send = timeline, timeline.recorder, tracker, send
        self._hook = ModuleCallHook()
        self._has_collected = False
        self._looked_into: set[int] = set()  # the ids of modules
        self._is_recurrent = False  # then a batch's first dimension may be time, or one step of it
        self._calls = 0  # of the rollouts' phases, up to the latest call with gradients
        self._calls_before_update = 0  # the same, up to the latest backward pass
        self._calls_at_look_out = 0  # the same, up to the latest `look_out`
        self._collected_at: int | None = None  # the latest step whose backward pass followed a rollout
        self._follows_a_rollout = False  # the open step, and so it begins anew with its update
        self._policy = _PolicyWithGradients()
        self._site: _Site | None = None  # of the open step's first call
        self._usual_site: _Site | None = None  # that of the step before
        self._batch = 0  # of a call that no backward pass has followed yet
        self._watched: Span | None = None  # the latest step whose first call was seen
        self._samples: set[int] = set()  # of such steps, up to two different counts
        self._is_taken_as_usual = False  # the step of the latest backward pass

    def look_out(self) -> None:
        """A step has begun, a backward pass has ended, gradients are on again, or a rollout may be over."""
        if self._tracker.step.sources:
            return
        calls = self._recorder.tree.collection_calls()
        self._has_collected, self._calls_at_look_out = self._has_collected or calls > 0, calls
        is_needed = self._has_collected and not self._is_as_usual(calls)
        if not is_needed:
            self._hook.remove()
        elif not self._hook.is_set and not uses_compile():
            self._hook.set(self._before_forward)

    def _is_as_usual(self, calls: int) -> bool:
        timeline = self._timeline
        if timeline.looks.is_close or timeline.span is self._watched or len(self._samples) != 1:
            return False
        return calls == self._calls or self._is_part_of_the_step(calls)

    def _is_part_of_the_step(self, calls: int) -> bool:
        """Whether the rollout up to so many calls is a short one, and the step before had one too.

        What follows it is then the update's own sampling and targets, as in DQN and SAC.
        """
        is_in_each_step = self._collected_at is not None and self._timeline.steps_done - self._collected_at <= 1
        is_short = calls - self._calls_before_update < LONG_ROLLOUT
        return is_in_each_step and is_short and GENERATE not in self._recorder.tree.by_path

    def passes_over(self, span: Span) -> bool:
        """In place of the three calls around a step's first backward pass. It returns False where they are needed."""
        calls, step = self._recorder.tree.collection_calls(), self._timeline.steps_done
        if not calls:
            return True
        if self._hook.is_set or self._batch or not self._is_as_usual(calls):
            return False
        if calls != self._calls:
            self._calls, self._calls_before_update, self._collected_at = calls, calls, step
        [span.samples] = self._samples
        return True

    def stop(self) -> None:
        self._hook.remove()

    def _before_forward(self, module: object, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or this_thread.recorder is not self._recorder:
            return
        if not torch.is_grad_enabled() or self._tracker.is_outside_steps():
            self._hook.remove()
            return
        caller = sys._getframe()
        while caller.f_back is not None and library_of(caller.f_code.co_filename) in ("torch", PROFILER):
            caller = caller.f_back
        self._send("call_with_gradients", module, args, (id(module), id(caller.f_code), caller.f_lasti))

    def note_call(self, module: nn.Module, args: tuple[Any, ...], site: _Site) -> None:
        self._notice_a_rollout()
        batch = batch_of(args, None)
        if not batch:  # it takes keywords, and a layer inside it will show the batch
            return
        if self._policy.takes((site, batch)):
            # The hook stays for the rest of the gap in which it was set, as the update may follow a last value.
            if self._calls != self._calls_at_look_out:
                self._hook.remove()
            return
        if self._policy.is_still_acting(batch):
            return
        if id(module) not in self._looked_into and len(self._looked_into) < _MOST_MODULES:
            self._looked_into.add(id(module))
            self._is_recurrent |= any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in module.modules())
        if self._tracker.step.backwards:
            # Any other call shares the batch, as an actor's does after its critic, or in a second update of its own.
            is_accumulating = site == self._site and not self._tracker.step.updates
            self._batch = batch if is_accumulating else self._batch
            self._hook.remove()
            return
        if not self._batch or (site == self._usual_site and site != self._site):
            self._site, self._batch = site, batch
            if self._follows_a_rollout:
                self._tracker.next_step()  # what came since the rollout, such as advantages, is between steps
        # An unusual call may only prepare the update, as TorchRL's advantages do.
        if self._usual_site in (None, self._site):
            self._hook.remove()

    def _notice_a_rollout(self) -> None:
        calls = self._recorder.tree.collection_calls()
        if calls <= self._calls:
            return
        self._follows_a_rollout = not self._is_part_of_the_step(calls)
        if self._batch:
            self._policy.has_acted = True
            counters = self._recorder.counters
            if counters is not None and self._batch <= counters.environment.envs:
                self._policy.note_rollout_after((self._site, self._batch))
        self._calls, self._batch, self._policy.latest = calls, 0, None

    def before_backward(self) -> None:
        """A policy that keeps its graph, as in REINFORCE, needs no call between its rollout and this."""
        tracker = self._tracker
        if not self._has_collected or self._recorder.tree.collection_calls() == self._calls_before_update:
            return
        if tracker.step.sources or tracker.is_outside_steps():
            return
        self._notice_a_rollout()
        calls, self._calls_before_update = self._calls - self._calls_before_update, self._calls
        is_unseen = self._policy.has_acted and not (self._batch or self._policy.latest or tracker.step.backwards)
        self._collected_at, self._policy.has_acted = self._timeline.steps_done, False
        if is_unseen and calls >= LONG_ROLLOUT:
            tracker.next_step()

    def backward_begins(self) -> None:
        policy = self._policy
        if self._batch:
            policy.note_backward_after((self._site, self._batch))
        elif policy.latest and self._collected_at != self._timeline.steps_done:  # updates make the very same call
            policy.note_backward_after(policy.latest)
        batch, self._batch, policy.latest = self._batch, 0, None
        self._usual_site, self._follows_a_rollout = self._site, False
        self._hook.remove()
        span = self._timeline.span
        self._is_taken_as_usual = False
        if not self._has_collected or self._tracker.step.sources or self._is_recurrent:
            return
        if batch and span is not self._watched:
            if self._watched is not None and len(self._samples) < 2:
                self._samples.add(self._watched.samples)
            self._watched = span
        elif not span.samples and self._is_as_usual(self._calls):
            [batch] = self._samples
            self._is_taken_as_usual = True
        span.samples += batch

    def backward_ended(self) -> None:
        """Gradients may accumulate over another batch."""
        if not self._is_taken_as_usual:
            self.look_out()
