"""Takes repeated calls of a model without gradients out of the forward pass.

They belong to no update, and so are a rollout, an evaluation or, where nothing says which, `inference`. A teacher or a
target network is called a few times in a step, and stays in it.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lightning_prof._inert import weights_of
from lightning_prof._phases import top_of
from lightning_prof.collectors.purposes import Purposes, phase_by_name
from lightning_prof.hooks.dynamo import uses_compile
from lightning_prof.hooks.gradient_mode import entered_block
from lightning_prof.hooks.module_calls import ModuleCallHook, is_inside_a_forward_pass
from lightning_prof.recording.marks import Mark, this_thread
from lightning_prof.recording.timeline import Timeline

# Several target networks, views or denoising steps can feed one update, but hardly more calls of one model than this.
LEAST_CALLS = 16
# Watching slows each layer's call. So it ends for a block that has been part of so many steps, none far from the last.
_STEPS_WATCHED = 4
_MOST_STEPS_APART = 8
_MOST_BLOCKS = 256
_UNCLAIMED = ("gradient/forward", "other")


@cache
def _mark(path: str) -> Mark:
    return Mark(path, automatic=True, floating=True)


@dataclass
class _Block:
    """What is known of one `no_grad` block, by its place in the code."""

    latest_step: int | None = None  # in which it called a module
    steps: int = 0  # how many such steps have come close to each other

    def note_step(self, step: int) -> None:
        is_frequent = self.latest_step is not None and step - self.latest_step <= _MOST_STEPS_APART
        self.steps = self.steps + 1 if is_frequent else 1
        self.latest_step = step


class InferenceWatch:
    """Counts each module's calls without gradients, until a phase boundary or a call with gradients.

    Once a model's count is high enough, the block that calls it is a phase of its own.
    """

    def __init__(self, timeline: Timeline, purposes: Purposes, send: Callable[..., None]) -> None:
        """`send` passes an event on through the driver's guard."""
        self._timeline, self._recorder, self._purposes, self._send = timeline, timeline.recorder, purposes, send
        self._hook = ModuleCallHook()
        self._blocks: dict[Hashable, _Block] = {}
        self._block: _Block | None = None  # the one that is open
        self._calls: Counter[int] = Counter()  # by the id of the module
        self._blocks_ended = 0  # since the first of them
        self._since: float | None = None  # the boundary at the first of them, or at the end of the latest block
        self._found: tuple[_Block | None, Mark] | None = None  # the block that has shown what it is
        self._open: Mark | None = None
        self._is_by_name = False  # whether only its function's name has made the open block a phase

    def block_begins(self, caller: FrameType) -> None:
        """Gradients are about to go off. `caller` is the frame that enters the block, or a wrapper's below that."""
        recorder = self._recorder
        if self._block is not None or self._is_claimed():
            return
        place, function = entered_block(caller)
        if place not in self._blocks:
            if len(self._blocks) >= _MOST_BLOCKS:
                return
            self._blocks[place] = _Block()
        block = self._block = self._blocks[place]
        if self._found is not None and self._found[0] is block and self._since == recorder.last:
            self._enter(self._found[1])
        elif block.steps >= _STEPS_WATCHED:
            return
        elif uses_compile():
            self._judge_by_name(block, function)
        elif not self._hook.is_set:
            self._hook.set(self._before_forward)

    def block_ended(self) -> None:
        """Gradients are on again. A count goes on, since each of a rollout's calls may have a block of its own."""
        if self._block is not None:
            self._blocks_ended += 1
        self._block, self._is_by_name = None, False
        if self._hook.is_set and not self._calls:
            self.stop_counting()
        if self._open is not None:
            mark, self._open = self._open, None
            self._recorder.leave(mark)
            self._since = self._recorder.last

    def fetch_begins(self) -> None:
        """A loader says more of an evaluation than a name does, and its phases count their own calls."""
        if not self._is_by_name or self._open is None:
            return
        mark, self._open = self._open, None
        self._is_by_name, self._found = False, None
        self._recorder.leave(mark)
        self._recorder.tree.by_path[mark.name].calls -= 1
        self._timeline.evaluations.take_back()

    def stop_counting(self) -> None:
        if self._hook.is_set:
            self._hook.remove()
            self._calls.clear()

    def training_goes_on(self) -> None:
        if self._hook.is_set or self._block is not None or self._open is not None:
            self.stop_counting()
            self.block_ended()

    def _is_claimed(self) -> bool:
        """Whether a loader, an environment or a mark has said what this time is."""
        frame, env_watch = self._recorder.frame, self._recorder.env_watch
        if env_watch is not None and env_watch.is_between_steps():
            return True
        return frame.is_marked or (frame.node.path not in _UNCLAIMED and not self._is_in_a_hook())

    def _is_in_a_hook(self) -> bool:
        frame = self._recorder.frame
        return frame.node.top == "hooks" and frame.evaluation is None

    def _judge_by_name(self, block: _Block, function: str) -> None:
        """A hook on all modules would have compiled code compiled anew. So only a rare, named block is taken."""
        step = self._timeline.steps_done
        is_rare = block.latest_step is None or step - block.latest_step > 1
        block.latest_step = step
        if not is_rare:
            block.steps += 1
        elif self._is_in_a_hook():
            return
        elif phase_by_name(function) == "validation" or self._purposes.is_evaluation():
            block.steps = 0
            self._recorder.refile_stretch(None)
            self._begin_phase("validation")
            self._is_by_name = True

    def _before_forward(self, module: object, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or this_thread.recorder is not self._recorder:
            return
        if torch.is_grad_enabled() or self._block is None:  # the calls so far have fed this one, as a teacher's do
            self.stop_counting()
            return
        if not self._calls or self._since != self._recorder.last:
            self._send("first_module_call")
        if self._hook.is_set:
            self._calls[id(module)] += 1
            if self._calls[id(module)] == LEAST_CALLS:
                self._send("repeated_module_call", module)

    def first_call(self) -> None:
        recorder = self._recorder
        if self._block is None or self._is_claimed():
            self.stop_counting()
            return
        self._block.note_step(self._timeline.steps_done)
        # The watch on the policy has just made a boundary for this call, and relies on its being the last.
        if recorder.env_watch is None or not recorder.env_watch.has_just_seen_a_call():
            recorder.refile_stretch(None)
        self._calls.clear()
        self._since, self._found, self._blocks_ended = recorder.last, None, 0

    def repeated_call(self, module: Any) -> None:
        # An activation has no weights, and may be shared by all layers.
        if self._block is not None and weights_of(module) and not is_inside_a_forward_pass():
            self.stop_counting()
            path = self._purposes.phase_of_model_calls()
            if path == "rollout" or not self._is_in_a_hook():  # a hook's own name says as much as `inference`
                self._block.steps = 0
                self._begin_phase(path)
                self._recorder.current.calls += self._blocks_ended  # their time is the phase's too

    def _begin_phase(self, path: str) -> None:
        mark = _mark("validation/forward" if path == "validation" else path)
        self._found = self._block, mark
        if path == "validation":
            self._timeline.evaluations.note_piece(self._timeline.steps_done)
        elif path == "rollout":
            self._timeline.evaluations.note_collection()
        elif "/" in path:
            self._recorder.tree.by_path[top_of(path)].calls += 1
        self._enter(mark)

    def _enter(self, mark: Mark) -> None:
        """The time since the last boundary is the mark's too."""
        self._recorder.refile_stretch(mark)
        self._recorder.enter(mark)
        self._open = mark
