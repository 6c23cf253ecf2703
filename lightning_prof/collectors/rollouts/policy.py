"""Notices the network's call that comes before each step of an environment, which is the policy's."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from lightning_prof._errors import Guard
from lightning_prof._origins import is_a
from lightning_prof._patches import between
from lightning_prof._phases import ORACLE_PATTERN, leaf_of
from lightning_prof.hooks.dynamo import uses_compile
from lightning_prof.hooks.installer import bound, installed, wrapping
from lightning_prof.hooks.module_calls import ModuleCallHook
from lightning_prof.hooks.torch import COMPILATIONS
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.marks import this_thread
from lightning_prof.recording.recorder import Listener, Recorder
from lightning_prof.recording.tree import Node
from lightning_prof.report.lines import Place
from lightning_prof.sampler.places import calling_place
from lightning_prof.tensors.batches import count_samples

_CALLS_BETWEEN_STEPS = 16  # those of an update may come before the policy's


class NetworkCall(NamedTuple):
    batch: int
    at: float  # the phase boundary that was made for it
    began: float  # on the program's clock, which stands still while the profiler works
    has_gradients: bool
    is_in_rollout: bool
    place: Place | None


class Observations(NamedTuple):
    elements: int
    envs: int


class PolicyWatch(Listener):
    """A hook on all modules is set at each phase boundary, and the first module that is called takes it off again.

    So the layers inside that module run as ever, and so does a script that steps no environment.
    """

    job = "watching the policy"

    def __init__(
        self,
        recorder: Recorder,
        counters: Counters,
        guard: Guard,
        user_paths: Callable[[], tuple[str, ...]],
        on_call: Callable[[int], None],
    ) -> None:
        """`on_call` gets the batch, and must make a phase boundary."""
        self.observations: Observations | None = None  # the latest
        self._recorder, self._guard, self._user_paths, self._on_call = recorder, guard, user_paths, on_call
        self._counters = counters
        self._latest: NetworkCall | None = None
        self._places_to_read = _CALLS_BETWEEN_STEPS
        self._hooks = ExitStack()
        self._hook = ModuleCallHook()
        self._has_started = self._is_watching = self._has_stopped = False
        self.has_given_way = False  # to torch.compile

    def start(self) -> None:
        """Start, or go on after a pause."""
        if self._is_watching or self._has_stopped:
            return
        if not self._has_started:
            self._has_started = True
            # The hook waits for a call after the last rollout too, and Dynamo would trace it.
            giving_way = bound(COMPILATIONS, wrapping(between(self._wait_for_a_boundary)))
            self._hooks.enter_context(installed(giving_way, self._guard))
        self._is_watching = True
        self._set_hook()

    def pause(self) -> None:
        self._latest, self._is_watching = None, False
        self._recorder.unlisten(self)
        self._hook.remove()

    def stop(self) -> None:
        self._has_stopped = True
        self.pause()
        self._hooks.close()

    def left(self, node: Node) -> None:
        self._set_hook()

    def cut(self, span: Span) -> None:
        self._set_hook()

    def take(self, envs: int, is_counted: bool) -> NetworkCall | None:
        """At a step of `envs` environments, the call that chose its actions, if one was seen."""
        call, self._latest = self._latest, None
        self._set_hook()
        if call is None:
            return None
        # In training, a larger batch with gradients is a loss that was computed just before the step.
        is_a_loss = call.has_gradients and call.batch > envs and self._recorder.frame.evaluation is None
        chose_actions = call.at == self._recorder.last and not is_a_loss
        if not (call.is_in_rollout or chose_actions):
            return None
        self._places_to_read = 0
        if is_counted:
            policy = self._counters.policy
            policy.calls += 1
            policy.samples += call.batch
            policy.place = call.place or policy.place
            if policy.calls.bit_count() == 1:  # reading the stack is dear, so it is done ever more rarely
                self._places_to_read = _CALLS_BETWEEN_STEPS
        return call

    @property
    def latest_call_at(self) -> float | None:
        return None if self._latest is None else self._latest.at

    def has_just_seen_a_call(self) -> bool:
        return self.latest_call_at == self._recorder.last

    def _set_hook(self) -> None:
        if not self._hook.is_set and not self._has_stopped and not (self._latest and self._latest.is_in_rollout):
            if uses_compile():
                self.has_given_way = True
                self.stop()
            else:
                self._hook.set(self._before_forward)
                self._recorder.unlisten(self)

    def _wait_for_a_boundary(self) -> None:
        """A listener slows each boundary, so this is one only while its hook is off."""
        if self._hook.is_set:
            self._hook.remove()
            self._recorder.listen(self)

    def _before_forward(self, module: object, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or this_thread.recorder is not self._recorder:
            return
        budget = self._recorder.budget
        spent_s, began = budget.spent_s, budget.clock()
        if not _only_passes_on(module):
            self._wait_for_a_boundary()
            self._guard.call(self.job, self._note_call, args, began - spent_s)
        budget.spent_s = spent_s + budget.clock() - began

    def _note_call(self, args: tuple[Any, ...], began: float) -> None:
        node = self._recorder.frame.node
        path, is_in_rollout = node.path, node.top == "rollout"
        if leaf_of(path) in ("env_step", "env_reset"):  # TorchRL's environments are made of modules
            return
        batch = batch_of(args, self.observations)
        if not batch:  # it takes keywords, and a layer inside it will show the batch
            self._set_hook()
        elif not (is_in_rollout and re.search(ORACLE_PATTERN, path)):
            self._on_call(batch)
            place = None
            if self._places_to_read:
                self._places_to_read -= 1
                place = calling_place(self._user_paths())
            self._latest = NetworkCall(batch, self._recorder.last, began, torch.is_grad_enabled(), is_in_rollout, place)


def _only_passes_on(module: Any) -> bool:
    """Under DDP, Lightning calls `training_step` through the wrapper, and through a `forward` that it has replaced."""
    return isinstance(module, DistributedDataParallel) or (
        "forward" in vars(module) and hasattr(module, "training_step")
    )


def batch_of(args: tuple[Any, ...], observations: Observations | None) -> int:
    """Observations may come with no batch dimension, or with time before it."""
    if args and is_a(args[0], "TensorDictBase"):
        return math.prod(args[0].batch_size)
    if not args or not isinstance(args[0], torch.Tensor):
        return count_samples(args)
    if observations is not None and args[0].numel() == observations.elements:
        return observations.envs
    dimensions_of_one = 1 if args[0].is_floating_point() else 0  # a vector of features, or a state's number
    return 1 if args[0].ndim <= dimensions_of_one else args[0].shape[0]
