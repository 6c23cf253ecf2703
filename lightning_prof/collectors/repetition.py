"""Work that a step does more often than it must: second forward passes, hooks that pile up, and shared gradients."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof._inert import attributes_of
from lightning_prof._origins import FOUNDATIONS, library_of
from lightning_prof._patches import between
from lightning_prof.collectors.base import NEVER, Collector, Model, Section
from lightning_prof.hooks.dynamo import outside_dynamo
from lightning_prof.hooks.installer import bound, installed, wrapping
from lightning_prof.hooks.torch import CHECKPOINTED_CALL
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.clues import Clues
from lightning_prof.report.schema import Report
from lightning_prof.sampler.places import calling_place

_STEPS_WATCHED = 128
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass
class CheckpointedSegments(Collector):
    """Counts the parts of a step that activation checkpointing will run again, and finds the line that asks for it."""

    job = "following activation checkpointing"

    timeline: Timeline
    guard: Guard
    user_paths: Callable[[], tuple[str, ...]]
    _clues: Clues = field(default_factory=Clues)
    _hooks: ExitStack = field(default_factory=ExitStack)
    _step: int = -1
    _segments: int = 0  # of that step

    def start(self) -> None:
        @outside_dynamo
        def segment_begins() -> None:
            if self.job not in self.guard.warnings:
                self.guard.call(self.job, self._count)

        self._hooks.enter_context(installed(bound(CHECKPOINTED_CALL, wrapping(between(segment_begins))), self.guard))

    def _count(self) -> None:
        clues, step = self._clues, self.timeline.steps_done
        if step != self._step:
            self._step, self._segments = step, 0
        self._segments += 1
        if self._segments == 1 and (step < self.timeline.warmup_steps or not clues.segments):
            self._name_the_caller()  # in the first step, a library that runs the loop is not yet known
        clues.segments = max(clues.segments, self._segments)

    def _name_the_caller(self) -> None:
        clues, place = self._clues, calling_place(self.user_paths())
        if place is not None:
            clues.segment_file, clues.segment_line, clues.segment_function = place.file, place.line, place.function
        libraries = (library_of(frame.f_code.co_filename) for frame, _ in walk_stack(sys._getframe()))
        clues.segment_library = next((name for name in libraries if name not in FOUNDATIONS), None) or ""

    def stop(self, error: BaseException | None) -> None:
        self._hooks.close()

    def section(self, times: Report) -> Section:
        return self._clues.as_section()


@dataclass
class LayerHooks(Collector):
    """Finds the layer with the most hooks. One that is registered in every step runs once more in each."""

    job = "counting the layers' hooks"

    timeline: Timeline
    model: Model
    _clues: Clues = field(default_factory=Clues)

    def step_ended(self, span: Span) -> None:
        self.wake_at = 8 * self.timeline.steps_done + _STEPS_WATCHED
        self._count()

    def stop(self, error: BaseException | None) -> None:
        self._count()

    def _count(self) -> None:
        for module in self.model.modules():
            for name, layer in module.named_modules():
                hooks = sum(len(attributes_of(layer).get(table, ())) for table in _HOOK_TABLES)
                if hooks > self._clues.most_hooks:
                    self._clues.hooked_layer, self._clues.most_hooks = name or type(layer).__name__, hooks

    def section(self, times: Report) -> Section:
        return self._clues.as_section()


@dataclass
class GradientSharing(Collector):
    """Notices that DDP all-reduces the gradients of steps that only accumulate, and reads what that costs."""

    job = "following DDP's all-reduces"

    wrappers: Callable[[], Sequence[Any]]
    optimizer_steps: Callable[[], int]
    _updates: int = 0
    _steps: int = 0
    _needless: int = 0
    _exposed_s: float = 0.0

    def step_ended(self, span: Span) -> None:
        before, self._updates = self._updates, self.optimizer_steps()
        self._steps += 1
        # A forward pass under `no_sync` clears this flag. A model that did not run in this step still has it set.
        wrappers = self.wrappers()
        if wrappers and all(wrapper.require_forward_param_sync for wrapper in wrappers) and self._updates == before:
            self._needless += 1
            self._exposed_s = sum(map(_exposed_seconds, wrappers))
        if self._steps >= _STEPS_WATCHED:
            self.wake_at = NEVER

    def section(self, times: Report) -> Section:
        if not self._needless or not self._updates:
            return {}
        return Clues(needless_all_reduces=self._needless / self._steps, all_reduce_s=self._exposed_s).as_section()


def _exposed_seconds(wrapper: Any) -> float:
    """The part of one all-reduce that backward does not hide, by DDP's own timers."""
    figures = wrapper._get_ddp_logging_data()
    nanoseconds = figures.get("avg_backward_comm_time", 0) - figures.get("avg_backward_compute_comm_overlap_time", 0)
    return max(float(nanoseconds), 0.0) / 1e9
