"""Measurements that need the first step to be run again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from lightning_prof.collectors.base import NEVER, Collector
from lightning_prof.recording.timeline import Timeline


class Pass(Protocol):
    """One run on a copy of the model."""

    def step(self, batch: Any, on_backward: Callable[[], None] = ...) -> None:
        """The loop's step: in training, forward and backward."""

    def infer(self, batch: Any) -> None:
        """Forward only, in eval mode with no gradients."""


class Replay(Protocol):
    """A loop's way of running its first step again."""

    def why_not(self) -> str | None: ...

    def watch(self) -> None:
        """Copy the first batch before the real step, which may change it."""

    def take_batch(self, done: Any) -> Any:
        """Stop watching, and return the copy. `done` is the batch that the step has just used, if it is known."""

    def extra_pass(self) -> AbstractContextManager[Pass]: ...


@dataclass
class FirstBatch(Collector):
    """Hands the first batch to the other collectors after the real step, when lazy layers have their shapes."""

    job = "copying the first batch"

    timeline: Timeline
    replay: Replay
    outside_peak: Callable[[], AbstractContextManager[object]]  # keeps their passes out of the run's peak of memory

    def start(self) -> None:
        if self.replay.why_not() is None:
            self.replay.watch()
        else:
            self.wake_at = NEVER

    def batch_done(self, batch: Any) -> None:
        first = self.replay.take_batch(batch)
        if first is None:
            self.replay.watch()
            return
        self.wake_at = NEVER
        with self.timeline.own_work(), self.outside_peak():
            self.timeline.notify("first_batch", first)

    def stop(self, error: BaseException | None) -> None:
        self.replay.take_batch(None)
