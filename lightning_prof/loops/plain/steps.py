"""Finds a plain loop's steps and validation, from its fetches, backward passes and updates.

A step begins at a fetch that follows a backward pass or, in a loop with no loader, at the end of an update. What
follows the fetch is `forward` until the step's last backward pass. Much shows only later: a loop that has run no
backward by its end was validation, and the time before a second backward was a second forward. That time is refiled.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_prof._phases import GRAPH_REPLAY, outside_steps, top_of
from lightning_prof.hooks.events import BLOCKS
from lightning_prof.loops.plain.sources import Epochs, LastBatch, LoaderFacts, Source
from lightning_prof.recording.bookmark import Bookmark
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.marks import Mark
from lightning_prof.recording.timeline import Timeline

_FORWARD = Mark("gradient/forward", automatic=True, floating=True)
_VALIDATION = Mark("validation", automatic=True, floating=True)
_VALIDATION_FORWARD = Mark("validation/forward", automatic=True, floating=True)
BACKWARD = Mark("gradient/backward", automatic=True)
_OPTIMIZER = Mark("gradient/optimizer", automatic=True, ignores=[BLOCKS])
_GRAPH_REPLAY = Mark(GRAPH_REPLAY, automatic=True)
FETCH = Mark("gradient/data", automatic=True)
# By the loop, and by whether the call is the `iter` that starts a pass.
_FETCHES = {
    ("gradient", False): FETCH,
    ("gradient", True): Mark("gradient/data/start", automatic=True),
    ("validation", False): Mark("validation/data", automatic=True),
    ("validation", True): Mark("validation/data/start", automatic=True),
}
_MOST_UPDATES_A_BATCH = 32  # past this, the loop has left its loader and goes on without one
_MOST_DELAYED_UPDATES = 8
_UPDATES_OF_A_STRETCH = 5  # in a row, by one optimizer. An actor that makes up for its delay takes fewer
_NOT_STEPS = outside_steps("fit")
NO_BATCH = object()


@dataclass(slots=True)
class Step:
    """What the open step has seen so far."""

    began: Bookmark | None = None  # None between steps
    is_sure: bool = False  # to be a step
    lead: Source | None = None  # the source of its first batch
    counted: Source | None = None  # the lead or, where its item has no samples, the loader that the step draws on
    sources: dict[Source, tuple[Bookmark | None, int]] = field(default_factory=dict)  # with their batches until then
    uncounted: Any = NO_BATCH  # the latest batch, while it may yet be validation's
    backwards: int = 0
    updates: int = 0
    updated: dict[int, int] = field(default_factory=dict)  # by the id of the optimizer

    @property
    def is_explicit(self) -> bool:
        return self.lead is not None and self.lead.is_explicit and self.lead.trains


class StepTracker:
    def __init__(self, timeline: Timeline, step_done: Callable[[int], None], is_evaluating: Callable[[], bool]) -> None:
        self._is_evaluating = is_evaluating
        self._has_seen_backward = False
        self.epochs = Epochs(timeline)
        self.updates = 0
        self.steps_with_update = 0
        self.has_trained = False
        self.counted_loader: LoaderFacts | None = None
        self.validation_loader: LoaderFacts | None = None
        self.validation_batches: Counter[bool] = Counter()  # by whether they are the training loader's
        self.awaited_optimizers: set[int] = set()  # with no loader, a step ends when all of these have updated
        self._timeline, self._recorder, self._step_done = timeline, timeline.recorder, step_done
        self.step = Step()
        self._stands_alone: set[int] = set()  # the optimizers of which each update is a step
        self._in_forward = False
        self._has_loader = True
        self._usual_backwards = 0
        self._validating: Source | None = None
        self.open_fetch: Mark | None = None
        self._last_batch = LastBatch(timeline)

    def is_outside_steps(self) -> bool:
        """Inside a rollout, validation or a checkpoint nothing is a step, so the user's own marks win."""
        return self._recorder.frame.node.top in _NOT_STEPS

    def expects_one_backward(self) -> bool:
        """Whether the open step is in a forward pass that its first backward pass will end."""
        return self._recorder.frame.opener is _FORWARD and self._usual_backwards == 1 and not self.step.backwards

    # Fetches

    def fetch_begins(self, source: Source, starts: bool) -> None:
        """Before `next`, or with `starts` before `iter`."""
        if not torch.is_grad_enabled() and not source.trains:
            self._notice_training_without_gradients(source)
        wants_gradients = torch.is_grad_enabled() or source.trains
        if wants_gradients and source is not self._validating:
            self.end_validation()
        if not wants_gradients and not self.is_outside_steps():
            self._validating = source
            self._recorder.enter(_VALIDATION)
        if source is self._validating:
            self._recorder.leave(_VALIDATION_FORWARD)
        if self.is_outside_steps():
            is_validation = top_of(self._recorder.current.path) == "validation"
            self.open_fetch = _FETCHES["validation", starts] if is_validation else None
        else:
            self._place_fetch(source, starts)
            self.open_fetch = _FETCHES["gradient", starts]
        if self.open_fetch is not None:
            self._recorder.enter(self.open_fetch)

    def _notice_training_without_gradients(self, source: Source) -> None:
        step, earlier = self._timeline.steps_done, self.epochs.source
        is_in_each_step = not self._has_loader and source.fetched_without_gradients_at == step - 1
        was_so = earlier is not None and earlier.trains_without_gradients and self.epochs.is_training_loader(source)
        source.trains_without_gradients = is_in_each_step or was_so
        source.trains = source.trains_without_gradients
        source.fetched_without_gradients_at = step

    def _place_fetch(self, source: Source, starts: bool) -> None:
        """End the open step and begin the next, unless this fetch is part of it."""
        lead = self.step.lead
        if lead is not None and lead is not source and self._batches_in_step(lead) > 1:
            self._file_as_validation(lead)  # the script has left it with `break`, and kept the iterator
        step = self.step
        is_next_epoch = starts and (
            source.trains or (self.epochs.is_training_loader(source) and not self._is_evaluating())
        )
        if step.is_explicit:
            is_over = source is step.lead
        elif step.lead is None:
            is_over = starts or step.backwards > 0
        else:
            is_over = step.backwards > 0 or is_next_epoch or (step.lead.has_ended and step.lead is not source)
        if is_over and not starts:
            self.begin_step(is_sure=source.trains)
        elif is_over:
            self.end_step(open_ended=True)
        if is_next_epoch and not self._timeline.in_step:
            self.epochs.pass_begins(source)  # the loader starts up between two steps
            return
        if not self._timeline.in_step:
            self.begin_step(is_sure=source.trains)
        if source not in self.step.sources:
            self.step.sources[source] = (None if source.trains else Bookmark(self._recorder), source.batches)
        if self.step.lead in (None, source) or not source.trains:
            self._leave_forward()

    def fetch_ended(self, source: Source, batch: Any, error: BaseException | None) -> None:
        mark, self.open_fetch = self.open_fetch, None
        if mark is not None:
            node = self._recorder.current
            self._recorder.leave(mark, None, error)
            if isinstance(error, StopIteration):  # it gave no batch, and so was no call
                node.calls -= 1
            if top_of(mark.name) == "validation":
                self._note_validation(source, int(batch is not NO_BATCH))
        if batch is not NO_BATCH:
            source.batches += 1
            self._last_batch.batch_fetched(source)
        if isinstance(error, StopIteration):
            self.source_ended(source, is_exhausted=True)
        elif batch is NO_BATCH or mark is None:
            return
        elif source is self._validating:
            self._recorder.enter(_VALIDATION_FORWARD)
        elif source in self.step.sources and top_of(mark.name) == "gradient":
            self._take_batch(source, batch)
            self.enter_forward()

    def _take_batch(self, source: Source, batch: Any) -> None:
        step, span = self.step, self._timeline.span
        step.lead = step.lead or source
        if step.is_explicit and source is step.lead:
            self._count(source, batch, span)
            step.counted = source if span.samples else None  # a step's number, for one, has no samples
            return
        if step.counted is None and (source is step.lead or step.is_explicit) and (source.trains or not step.backwards):
            step.counted = source
        if source is step.counted and (source.trains or self.epochs.is_training_loader(source)):
            source.ahead.append(self._count(source, batch, Span()))
        elif source is step.counted:
            step.uncounted = batch

    def _count(self, source: Source, batch: Any, span: Span) -> Span:
        self.counted_loader = source.loader
        if batch is not None:
            self._timeline.notify("count_batch", batch, span, step=self._timeline.steps_done)
        return span

    def source_ended(self, source: Source, is_exhausted: bool = False) -> None:
        """It has run out, or the script has let go of it, as by `break`."""
        if source.has_ended:
            return
        source.has_ended = True
        step = self.step
        if is_exhausted:
            self.epochs.pass_is_exhausted(source)
        # One batch from an iterator that is dropped at once is `next(iter(loader))`, and has yet to be used.
        if source is self._validating:
            if is_exhausted or source.batches > 1:
                self.end_validation()
                self._last_batch.loader_ran_out(source)
        elif not source.trains:
            least_batches = 1 if is_exhausted else 2
            if self._batches_in_step(source) >= least_batches:
                self._file_as_validation(source)
                if is_exhausted:
                    self._last_batch.loader_ran_out(source)
        elif source in step.sources and step.lead in (None, source):
            if is_exhausted and source.ahead and not step.backwards:
                step.lead = step.counted = source
                self.enter_forward()  # a batch that was fetched ahead is still to come
            else:
                # An item that `break` or an error cut off before its backward pass is not a step.
                self.end_step(is_cut_off=self.has_trained)

    def _batches_in_step(self, source: Source) -> int:
        return source.batches - self.step.sources.get(source, (None, source.batches))[1]

    # Validation

    def _note_validation(self, source: Source, batches: int) -> None:
        self.validation_loader = source.loader
        if batches:
            self.validation_batches[self.epochs.is_training_loader(source)] += batches

    def gradients_on(self) -> None:
        self.end_validation()
        self._last_batch.block_ended()

    def end_validation(self) -> None:
        if self._validating is not None:
            self._validating = None
            self._recorder.leave(_VALIDATION_FORWARD)
            self._recorder.leave(_VALIDATION)

    def _file_as_validation(self, source: Source) -> None:
        step = self.step
        began, _ = step.sources[source]
        if source.trains or began is None:
            return
        self._note_validation(source, self._batches_in_step(source))
        del step.sources[source]
        self._leave_forward()
        began.refile("gradient", "validation")
        began.refile("rollout", "validation/rollout")
        began.refile("inference", "validation")
        began.take_counts_back()
        self._recorder.tree.by_path["validation"].calls += 1
        if step.counted is source:
            step.counted, step.uncounted = None, NO_BATCH
        if step.lead is source:
            self.end_step()
            if not self._has_loader:
                self.next_step()
        elif not step.backwards:
            self.enter_forward()
            self._recorder.current.calls -= 1  # the step's own forward goes on

    # Backward passes and updates

    def backward_begins(self, is_replayed: bool = False) -> bool:
        """Return whether it belongs to a step, and so `backward_ended` must follow. It may be part of a CUDA graph."""
        self.end_validation()
        if self.is_outside_steps():
            return False
        self._has_seen_backward = True
        self._last_batch.training_goes_on()
        step = self.step
        forward_seemed_over = step.backwards >= self._usual_backwards or not self._in_forward
        if step.backwards and forward_seemed_over and step.began is not None:
            step.began.refile("other", "gradient/forward")
        self._note_training()
        self._recorder.enter(_GRAPH_REPLAY if is_replayed else BACKWARD)
        return True

    def _note_training(self) -> None:
        """The open step is shown to be one, and uses up a batch."""
        if not self._timeline.in_step:
            self.begin_step(is_sure=True)
        step, span = self.step, self._timeline.span
        for source in step.sources:
            source.trains = True
        counted = step.counted
        if counted is not None:
            if step.uncounted is not NO_BATCH:
                size = self._count(counted, step.uncounted, Span())
                counted.ahead.extend(replace(size) for _ in range(self._batches_in_step(counted)))
            step.uncounted = NO_BATCH
            counted.use_batch(span)
        if step.lead is not None:
            self.epochs.pass_trains(step.lead)
        step.backwards += 1
        self.has_trained = True

    def backward_ended(self, error: BaseException | None, is_replayed: bool = False) -> None:
        self._recorder.leave(_GRAPH_REPLAY if is_replayed else BACKWARD, None, error)
        if self.step.backwards >= self._usual_backwards:
            self._leave_forward()

    def update_begins(self, has_closure: bool) -> None:
        if not self._has_seen_backward and not has_closure and not self.step.backwards:
            self._note_training()  # its gradients came from `autograd.grad`, or from inside a compiled graph
            self._leave_forward()
        if has_closure:  # that opens a forward of its own, and to end this one from inside it would be dear
            self._leave_forward()
        self._recorder.enter(_OPTIMIZER)

    def update_ended(self, optimizer: object, error: BaseException | None) -> None:
        self._recorder.leave(_OPTIMIZER, None, error)
        self.count_update(optimizer, error)

    def count_update(self, optimizer: object, error: BaseException | None) -> None:
        step = self.step
        self.updates += 1
        step.updates += 1
        step.updated[id(optimizer)] = step.updated.get(id(optimizer), 0) + 1
        if error is None and step.backwards and self._lacks_loader() and self._ends_step(id(optimizer)):
            self.next_step()

    def _ends_step(self, optimizer: int) -> bool:
        """Whether its update does, in a loop with no loader."""
        step, awaited = self.step, self.awaited_optimizers
        # One that is not awaited may make a few delayed updates in a row, as an actor does in SAC.
        if step.updated[optimizer] > (1 if optimizer in awaited else _MOST_DELAYED_UPDATES):
            awaited.intersection_update(step.updated)  # the others update less often, or never
        is_alone = len(step.updated) == 1
        if is_alone and step.updates >= _UPDATES_OF_A_STRETCH:
            self._stands_alone.add(optimizer)  # it trains in stretches, as the value network does in Spinning Up's PPO
        return (is_alone and optimizer in self._stands_alone) or awaited.issubset(step.updated)

    # Steps and epochs

    def next_step(self) -> None:
        """In a loop with no loader, the next step begins where this one ends."""
        if self._lacks_loader():
            self.begin_step(is_sure=False)
            self.enter_forward()

    def _lacks_loader(self) -> bool:
        """Whether no fetch will come to end the open step."""
        step = self.step
        if step.lead is None:
            return True
        return (step.lead.has_ended or step.updates > _MOST_UPDATES_A_BATCH) and not step.is_explicit

    def begin_step(self, is_sure: bool) -> None:
        """A step that is open ends at the same instant, with no gap to record between the two."""
        if self._timeline.in_step and not self._count_step(open_ended=False, is_cut_off=False):
            self._timeline.end_step()
        if not self.epochs.count:
            self.epochs.pass_begins(None)
        self._timeline.begin_step()
        self.step = Step(Bookmark(self._recorder, is_at_the_cut=True), is_sure and self._has_loader)

    def end_step(self, open_ended: bool = False, is_cut_off: bool = False) -> None:
        if self._timeline.in_step:
            self._count_step(open_ended, is_cut_off)
            self.step = Step()
            self._timeline.end_step()

    def _count_step(self, open_ended: bool, is_cut_off: bool) -> bool:
        """Return whether the open step was one. With no backward pass, it is only if it is an item of `steps`."""
        step, timeline = self.step, self._timeline
        self._leave_forward()
        if step.backwards or (step.is_explicit and not is_cut_off):
            if step.backwards:
                self._usual_backwards = min(self._usual_backwards or step.backwards, step.backwards)
            self._has_loader = step.lead is not None
            if step.updated:
                self.steps_with_update += 1
            self._recorder.tree.by_path["gradient"].calls += 1
            timeline.span.open_ended = open_ended
            timeline.span.is_unseen = step.lead is None and not timeline.span.samples
            timeline.batch_done(None, timeline.steps_done)
            self._step_done(timeline.steps_done)
            return True
        if step.began is not None and not step.is_sure:
            step.began.refile("gradient/forward", "other")
        return False

    def enter_forward(self) -> None:
        if not self._in_forward:
            self._in_forward = True
            self._recorder.enter(_FORWARD)

    def _leave_forward(self) -> None:
        if self._in_forward:
            self._in_forward = False
            self._recorder.leave(_FORWARD)

    def iteration_begins(self, left: int) -> None:
        self.settle()
        self.epochs.iteration_begins(left)
        if not self._has_loader:
            self.next_step()

    def iteration_ended(self, is_complete: bool) -> None:
        self.settle()
        self._timeline.end_epoch(is_complete)

    def settle(self) -> None:
        """End whatever the loop has left open."""
        self.end_validation()
        lead = self.step.lead
        if lead is not None and self._batches_in_step(lead) > 1:
            self._file_as_validation(lead)
        self.end_step(open_ended=True, is_cut_off=self.has_trained)
