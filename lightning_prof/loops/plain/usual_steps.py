"""The cheapest way to follow a plain loop's steps, for those between two close looks."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from lightning_prof.loops.inference import InferenceWatch
from lightning_prof.loops.plain.first_call import FirstCallWatch
from lightning_prof.loops.plain.sources import Source
from lightning_prof.loops.plain.steps import BACKWARD, FETCH, NO_BATCH, StepTracker
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.timeline import Timeline


@dataclass(slots=True)
class OpenCalls:
    """The calls that the loop is inside, outermost first."""

    fetches: list[Source] = field(default_factory=list)  # a loader may draw on other loaders
    backwards: list[bool] = field(default_factory=list)  # activation checkpointing runs backward inside backward
    updates: list[Any] = field(default_factory=list)  # the optimizer of the outermost, and None for each inside it


class UsualSteps:
    """Takes the events of steps that have one backward pass, and one fetch from the training loader or none.

    Its handlers leave out what the driver's do to find validation, inference and epochs: each of those begins with an
    event that is not taken here. A handler that returns False has changed nothing. The driver then takes that event,
    and all others up to the next `open`.
    """

    def __init__(
        self,
        timeline: Timeline,
        tracker: StepTracker,
        calls: OpenCalls,
        inference: InferenceWatch,
        first_call: FirstCallWatch,
    ) -> None:
        self._timeline, self._recorder, self._tracker, self._calls = timeline, timeline.recorder, tracker, calls
        self._inference, self._first_call = inference, first_call
        self._optimizer: weakref.ref[Any] | None = None
        self._forward = timeline.recorder.frame  # a call in any other phase than this or the one around it is unusual
        self.is_open = False
        self.handlers: dict[str, Callable[..., bool]] = {
            "fetch_begins": self._fetch_begins,
            "fetch_ended": self._fetch_ended,
            "backward_begins": self._backward_begins,
            "backward_ended": self._backward_ended,
            "update_begins": self._update_begins,
            "update_ended": self._update_ended,
            "gradients_off": self._gradients_off,
            "gradients_on": self._gradients_on,
        }

    def note_optimizer(self, optimizer: object) -> None:
        """The driver has seen an update of it."""
        self._optimizer = weakref.ref(optimizer)

    def open(self) -> None:
        """Call this where a step's forward pass may have begun."""
        tracker, calls = self._tracker, self._calls
        if self._timeline.looks.is_close or self._optimizer is None or not tracker.expects_one_backward():
            return
        if calls.fetches or calls.backwards or calls.updates:
            return
        step, self._forward = tracker.step, self._recorder.frame
        if step.lead is None:
            self.is_open = not step.sources
        else:
            is_settled = step.lead.trains and step.lead is tracker.epochs.source and step.uncounted is NO_BATCH
            self.is_open = is_settled and len(step.sources) == 1

    def _fetch_begins(self, iterator: object) -> bool:
        tracker = self._tracker
        source = tracker.step.lead
        if source is None or source.iterator != id(iterator) or self._recorder.frame is not self._forward.outer:
            return False
        tracker.begin_step(is_sure=True)
        tracker.step.sources[source] = None, source.batches
        tracker.open_fetch = FETCH
        self._recorder.enter(FETCH)
        self._calls.fetches.append(source)
        self.is_open = not self._timeline.looks.is_close
        return True

    def _fetch_ended(self, batch: Any, error: BaseException | None) -> bool:
        if error is not None or batch is None or not self._calls.fetches:
            return False
        timeline, tracker = self._timeline, self._tracker
        source = tracker.step.lead = tracker.step.counted = self._calls.fetches.pop()
        tracker.open_fetch = None
        self._recorder.leave(FETCH)
        source.batches += 1
        size = Span()
        timeline.notify("count_batch", batch, size, step=timeline.steps_done)
        source.ahead.append(size)
        tracker.enter_forward()
        timeline.notify("batch_fetched", batch)
        return True

    def _backward_begins(self, tensors: Any) -> bool:
        step, span = self._tracker.step, self._timeline.span
        if self._recorder.frame is not self._forward:
            return False
        if step.lead is None and not self._first_call.passes_over(span):
            return False
        if step.counted is not None:
            step.counted.use_batch(span)
        step.backwards = 1
        self._recorder.enter(BACKWARD)
        self._calls.backwards.append(True)
        return True

    def _backward_ended(self, result: None, error: BaseException | None) -> bool:
        if error is not None or not self._calls.backwards:
            return False
        self._calls.backwards.pop()
        self._tracker.backward_ended(None)
        return True

    def _update_begins(self, optimizer: object, has_closure: bool) -> bool:
        is_known = self._optimizer is not None and self._optimizer() is optimizer
        if has_closure or not is_known or self._recorder.frame is not self._forward.outer:
            return False
        self._tracker.update_begins(has_closure=False)
        self._calls.updates.append(optimizer)
        return True

    def _update_ended(self, result: Any, error: BaseException | None) -> bool:
        if error is not None or not self._calls.updates:
            return False
        self._tracker.update_ended(self._calls.updates.pop(), None)
        if self._tracker.step.lead is None:
            self.is_open = not self._timeline.looks.is_close
            self._first_call.look_out()
        return True

    def _gradients_off(self, caller: FrameType) -> bool:
        self._inference.block_begins(caller)
        return True

    def _gradients_on(self) -> bool:
        self._inference.block_ended()
        if self._tracker.step.lead is None and not self._calls.fetches:
            self._first_call.look_out()
        return True
