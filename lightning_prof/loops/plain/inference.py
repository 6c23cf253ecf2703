"""Takes repeated calls of a model without gradients out of a plain loop's forward pass.

They belong to no update, and so are a rollout, an evaluation or, where nothing says which, `inference`. A teacher or a
target network is called a few times in a step, and stays in it.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from traceback import walk_stack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_prof._inert import weights_of
from lightning_prof._phases import top_of
from lightning_prof.collectors.policy import uses_compile
from lightning_prof.collectors.purposes import Purposes, phase_by_name
from lightning_prof.recording.marks import Mark, this_thread
from lightning_prof.recording.timeline import Timeline

# Several target networks, views or denoising steps can feed one update, but hardly more calls of one model than this.
LEAST_CALLS = 16
# A block that has been part of a step so many times is not watched any more, since that slows each layer's call.
_STEPS_WATCHED = 4
_MOST_BLOCKS = 256
_UNCLAIMED = ("gradient/forward", "other")


@cache
def _mark(path: str) -> Mark:
    return Mark(path, automatic=True, floating=True)


def _is_inside_another_module() -> bool:
    """Whether the module that is now being called was called by another."""
    return sum(frame.f_code.co_name == "_call_impl" for frame, _ in walk_stack(sys._getframe())) > 1


class InferenceWatch:
    """Counts the calls of the first model that each `no_grad` block calls, from one phase boundary to the next.

    A block is known by its place in the code. Once the count is high enough, the block is a phase of its own.
    """

    def __init__(self, timeline: Timeline, purposes: Purposes, send: Callable[..., None]) -> None:
        """`send` passes an event on through the driver's guard."""
        self._timeline, self._recorder, self._purposes, self._send = timeline, timeline.recorder, purposes, send
        self._hook: RemovableHandle | None = None
        self._block: Hashable | None = None  # the one that is open
        self._steps_by_block: Counter[Hashable] = Counter()
        self._latest_step: dict[Hashable, int] = {}  # in which each block was entered
        self._model: int | None = None  # the id of the one whose calls are counted
        self._calls = 0
        self._since: float | None = None  # the boundary at the first of them, or at the end of the latest block
        self._found: tuple[Hashable, Mark] | None = None  # the block that has shown what it is
        self._open: Mark | None = None

    def block_begins(self, block: Hashable, function: str) -> None:
        """Gradients are about to go off. `function` holds the block, or is decorated with it."""
        recorder = self._recorder
        if self._block is not None or recorder.current.path not in _UNCLAIMED:
            return
        if recorder.env_watch is not None and recorder.env_watch.is_between_steps():
            return  # it is the policy's
        self._block = block
        if self._found is not None and self._found[0] == block and self._since == recorder.last:
            self._enter(self._found[1])
        elif uses_compile():
            self._judge_by_name(block, function)
        elif self._steps_by_block[block] < _STEPS_WATCHED:
            self._hook = register_module_forward_pre_hook(self._before_forward)

    def block_ended(self) -> None:
        """Gradients are on again, or training has gone on without that."""
        self._block = None
        self._remove_hook()
        if self._open is not None:
            mark, self._open = self._open, None
            self._recorder.leave(mark)
            self._since = self._recorder.last

    def _judge_by_name(self, block: Hashable, function: str) -> None:
        """A hook on all modules would have compiled code compiled anew. So only a rare, named block is taken."""
        step = self._timeline.steps_done
        is_rare = step - self._latest_step.get(block, -2) > 1
        if block in self._latest_step or len(self._latest_step) < _MOST_BLOCKS:
            self._latest_step[block] = step
        if is_rare and (phase_by_name(function) == "validation" or self._purposes.is_evaluation()):
            self._recorder.refile_stretch(None)
            self._begin_phase("validation")

    def _before_forward(self, module: object, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or this_thread.recorder is not self._recorder or torch.is_grad_enabled():
            return
        if self._model in (None, id(module)) or self._since != self._recorder.last:
            self._send("model_called", module)

    def model_called(self, module: Any) -> None:
        recorder = self._recorder
        if recorder.current.path not in _UNCLAIMED:  # a loader, an environment or a mark has said what this is
            self._remove_hook()
            return
        if self._model is None or self._since != recorder.last:
            if not weights_of(module):  # an activation may be shared by all layers
                return
            self._count_from_here(module)
        self._calls += 1
        if self._calls < LEAST_CALLS:
            return
        self._remove_hook()
        if _is_inside_another_module():  # it is part of that one's forward pass, as the search for a fixed point is
            self._steps_by_block[self._block] = _STEPS_WATCHED
        else:
            self._steps_by_block.pop(self._block, None)
            self._begin_phase(self._purposes.phase_of_model_calls())

    def _count_from_here(self, module: object) -> None:
        recorder = self._recorder
        if len(self._steps_by_block) < _MOST_BLOCKS:
            self._steps_by_block[self._block] += 1
        # The watch on the policy has just made a boundary for this call, and relies on its being the last.
        if recorder.env_watch is None or not recorder.env_watch.has_just_seen_a_call():
            recorder.refile_stretch(None)
        self._model, self._calls, self._since, self._found = id(module), 0, recorder.last, None

    def _begin_phase(self, path: str) -> None:
        mark = _mark("validation/forward" if path == "validation" else path)
        self._found, self._model = (self._block, mark), None
        if "/" in mark.name:
            self._recorder.tree.by_path[top_of(path)].calls += 1
        self._enter(mark)

    def _enter(self, mark: Mark) -> None:
        """The time since the last boundary is the mark's too."""
        self._recorder.refile_stretch(mark)
        self._recorder.enter(mark)
        self._open = mark

    def _remove_hook(self) -> None:
        hook, self._hook = self._hook, None
        if hook is not None:
            hook.remove()
