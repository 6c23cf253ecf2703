"""Drives a run from a plain loop's calls to torch, and from `steps` and `iterations`."""

import os
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from lightning_prof._inert import length_of, weights_of
from lightning_prof._patches import Patches
from lightning_prof._report import Report
from lightning_prof.engine.config import Options
from lightning_prof.engine.loggers import time_loggers
from lightning_prof.engine.run import Position, Run
from lightning_prof.engine.standby import Standby
from lightning_prof.engine.trackers.base import Tracker
from lightning_prof.hardware.device import is_accelerator
from lightning_prof.hooks.events import following
from lightning_prof.hooks.installer import attach_to, installed
from lightning_prof.hooks.lightning import FABRIC_CHECKPOINT
from lightning_prof.hooks.table import PLAIN_LOOP_HOOKS
from lightning_prof.loops.inference import InferenceWatch
from lightning_prof.loops.plain.first_call import FirstCallWatch
from lightning_prof.loops.plain.loop import PlainLoop
from lightning_prof.loops.plain.reporting import Reporting
from lightning_prof.loops.plain.sources import LoaderFacts, Source
from lightning_prof.loops.plain.steps import NO_BATCH, StepTracker
from lightning_prof.loops.plain.usual_steps import OpenCalls, UsualSteps
from lightning_prof.recording.marks import this_thread

_Item = TypeVar("_Item")
_Line = tuple[CodeType, int]
_JOB = "following the loop"


@dataclass
class _CapturedWork:
    """What a CUDA graph does at each replay."""

    has_backward: bool = False
    optimizers: list[weakref.ref[Any]] = field(default_factory=list)


class Script(Protocol):
    """What watches an unmodified script. It may finish the run as an optimizer is made."""

    def first_backward(self) -> None: ...

    def optimizer_made(self, optimizer: Any) -> None: ...


@cache
def _handler_of(event: str) -> str:
    """Python finds a method several times as fast by a name that it has interned."""
    return sys.intern(f"_{event}")


class PlainDriver:
    """Recording starts when this is made, and ends with `finish` or `discard`."""

    def __init__(
        self, loop: PlainLoop, requested: Sequence[Options], standby: Standby, script: Script | None = None
    ) -> None:
        """`script` is given for the loop of an unmodified script, which has been watched from its start."""
        self.report: Report | None = None
        self._loop, self._requested = loop, requested
        self._script = script
        self._sources: dict[int, tuple[Source, weakref.ref[Any]]] = {}  # by the id of a DataLoader's iterator
        self._calls = OpenCalls()
        self._graphs: weakref.WeakKeyDictionary[Any, _CapturedWork] = weakref.WeakKeyDictionary()
        self._latest_capture: _CapturedWork | None = None
        self._replay: _CapturedWork | None = None  # the one under way, if it is a step's
        self._training_lines: dict[_Line, Source] = {}
        self._left_loop_at: tuple[_Line, Position] | None = None
        self._is_busy = False
        self._process = os.getpid()
        self._updates_by_hand = script is not None and not loop.optimizers()  # then each backward pass ends a step
        self._patches, self._undo = Patches(), ExitStack()
        if script is None:  # a script's run may begin inside its first evaluation
            loop.purposes.note_training()
        self._start_run(standby)

    def _start_run(self, standby: Standby) -> None:
        self.run = run = Run(self._loop, self._requested, standby)
        self._recorder = run.timeline.recorder
        self._tracker = StepTracker(run.timeline, self._step_done, self._loop.is_evaluating)
        self._loop.follow(self._tracker, lambda: run.timeline.steps_done)
        self._inference = InferenceWatch(run.timeline, self._loop.purposes, self.on_event)
        self._first_call = FirstCallWatch(run.timeline, self._tracker, self.on_event)
        self._usual = UsualSteps(run.timeline, self._tracker, self._calls, self._inference, self._first_call)
        self._undo.callback(self._inference.training_goes_on)
        self._undo.callback(self._first_call.stop)
        self._undo.callback(self._patches.undo)
        run.set_up()
        run.start()
        self._undo.enter_context(following(run.timeline.recorder, self))
        self._undo.enter_context(installed(PLAIN_LOOP_HOOKS, run.guard))
        self._reporting = Reporting(self._loop, run, self.on_event, self._undo)
        run.guard.call("timing the loggers", self._wrap_writers)
        if self._script is not None:  # it has no `iterations`, and its first rollout belongs to its first epoch
            self._tracker.epochs.pass_begins(None)

    def _start_anew_on(self, device: torch.device) -> None:
        """The weights were not where the work is: they have moved since, or the optimizer's are offloaded."""
        self._undo.close()
        self.run.discard()
        self._loop.device = device
        standby = Standby(self.run.began, self._requested)
        standby.compiled_before = self.run.compiled_before
        self._start_run(standby)

    def holds_any(self, weights: Iterable[torch.Tensor]) -> bool:
        """Whether any of them is the model's, even if it has not been trained so far."""
        own = {id(weight) for module in self._loop.modules() for weight in weights_of(module)}
        return not own.isdisjoint(map(id, weights))

    def begin_report(self) -> None:
        """From here on the run leaves a report, however it ends."""
        self.run.claim_folder()
        self.run.save_running()

    # The end of the run

    def finish(self, error: BaseException | None) -> None:
        run = self.run
        if os.getpid() != self._process:  # a forked child is leaving the block, and the report is not its to write
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        position = run.guard.ask(_JOB, partial(self._position_of, error), None)
        self.on_event("settle", error)
        self._undo.close()
        if not run.finish(error, at=position):
            return
        if run.report is not None:
            self.report = Report(**vars(run.report))
            for options in self._requested:
                options._receive(self.report, False)
        run.show()

    def discard(self) -> None:
        """End the run with no report, unless it is worth one."""
        if self.run.is_substantial:
            self.finish(None)
            return
        self._undo.close()
        self.run.discard()

    def _settle(self, error: BaseException | None) -> None:
        if error is not None:
            return
        self._tracker.settle()
        if self.run.timeline.steps_done:
            self.run.metrics.catch_up()
            self.run.metrics.flush()

    def _position_of(self, error: BaseException | None) -> Position:
        """An error ends its `for` loop, and so its step, before it gets here. The line shows that it was this one."""
        if error is not None and self._left_loop_at is not None:
            loop_line, position = self._left_loop_at
            for frame, line in traceback.walk_tb(error.__traceback__):
                if (frame.f_code, line) == loop_line:
                    return position
        return self.run.position()

    # Events

    def on_event(self, event: str, *args: Any) -> None:
        """The one way in. An iterator can be freed at any moment, even in the middle of another event."""
        recorder = self._recorder
        if self._is_busy or this_thread.recorder is not recorder:
            return
        if event == "optimizer_made" and self._script is not None:  # it has no handler, since `finish` sends events
            self._script.optimizer_made(*args)
            return
        budget, usual = recorder.budget, self._usual
        spent_s, began = budget.spent_s, budget.clock()
        self._is_busy = True
        try:
            if not (usual.is_open and event in usual.handlers and usual.handlers[event](*args)):
                usual.is_open = False
                handler = getattr(self, _handler_of(event), None)
                if handler is not None:
                    handler(*args)
        except Exception as error:  # noqa: BLE001 - it becomes a warning
            self.run.guard.note_fault(_JOB, error)
            self._inference.stop_counting()
            self._first_call.stop()
            self.run.give_up()  # the thread has no recorder from then on
        finally:
            self._is_busy = False
        budget.spent_s = spent_s + budget.clock() - began

    def takes_marks(self) -> bool:
        return not self._calls.fetches and not self._tracker.is_outside_steps()

    def _iter_begins(self, loader: DataLoader[Any]) -> None:
        self._source_begins(Source(LoaderFacts(loader)), True)

    def _iter_ended(self, iterator: Any, error: BaseException | None) -> None:
        if error is None and self._calls.fetches:
            self._remember(iterator, self._calls.fetches[-1])
        self._source_ended(NO_BATCH, error)

    def _fetch_begins(self, iterator: object) -> None:
        if id(iterator) not in self._sources:  # it is older than the run
            self._remember(iterator, Source())
        self._source_begins(self._sources[id(iterator)][0], False)

    def _fetch_ended(self, batch: Any, error: BaseException | None) -> None:
        self._source_ended(batch if error is None else NO_BATCH, error)

    def _remember(self, iterator: object, source: Source) -> None:
        if id(iterator) in self._sources:  # persistent workers keep one iterator for every pass
            self._sources[id(iterator)][0].has_ended = True
        source.iterator = id(iterator)
        self._sources[id(iterator)] = source, weakref.ref(iterator, partial(self._iterator_freed, id(iterator)))

    def _iterator_freed(self, key: int, _: object) -> None:
        source, _ = self._sources.pop(key)
        self.on_event("loop_left", source, sys._getframe().f_back)

    def _source_begins(self, source: Source, starts: bool) -> None:
        if not self._calls.fetches:
            self._inference.fetch_begins()
            self._tracker.fetch_begins(source, starts)
        elif self._calls.fetches[0].loader is None:  # `steps` learns so of its loader, even under `enumerate` or a bar
            self._calls.fetches[0].loader = source.loader
        self._calls.fetches.append(source)

    def _source_ended(self, batch: Any, error: BaseException | None) -> None:
        if not self._calls.fetches:  # a signal handler has raised before the fetch began, or as it ended
            return
        source = self._calls.fetches.pop()
        if not self._calls.fetches:
            self._tracker.fetch_ended(source, batch, error)
            if batch is not NO_BATCH and error is None:
                self.run.timeline.notify("batch_fetched", batch)
                self._try_usual_steps()

    def _try_usual_steps(self) -> None:
        if self._open_capture() is None:
            self._usual.open()

    def _loop_left(self, source: Source | None, frame: FrameType | None) -> None:
        position = self.run.position()
        if frame is not None and (position.step is not None or self._tracker.is_outside_steps()):
            self._left_loop_at = (frame.f_code, frame.f_lineno), position
        if source is not None and not self._calls.fetches:
            self._tracker.source_ended(source)

    def _backward_begins(self, tensors: Any) -> None:
        self._inference.training_goes_on()
        capture = self._open_capture()
        if capture is not None:
            capture.has_backward = True
            self._calls.backwards.append(False)
            return
        is_first = not self._tracker.has_trained
        if is_first and not self._calls.fetches and not is_accelerator(self._loop.device):
            device = getattr(tree_leaves(tensors)[0], "device", self._loop.device)  # an edge of the graph has none
            if is_accelerator(device):
                self._start_anew_on(device)
        is_outermost = not self._calls.backwards
        if is_outermost:
            self._first_call.before_backward()
        is_a_steps = is_outermost and not self._calls.fetches and self._tracker.backward_begins()
        self._calls.backwards.append(is_a_steps)
        if is_a_steps:
            self._first_call.backward_begins()
        if is_first and is_a_steps:
            with self.run.timeline.own_work():
                # A list would hold this very frame, and that cycle would keep the step's tensors alive.
                frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
                loss = tree_leaves(tensors)[0]
                self.run.guard.call("reading the precision", self._loop.note_first_backward, loss, frames)
                if self._script is not None:
                    self._script.first_backward()
                if not self.run.has_claimed:
                    self.begin_report()

    def _backward_ended(self, result: None, error: BaseException | None) -> None:
        if self._calls.backwards and self._calls.backwards.pop():
            self._tracker.backward_ended(error)
            if self._updates_by_hand and error is None:
                self._tracker.next_step()
                self._first_call.look_out()
            else:
                self._first_call.backward_ended()

    def _update_begins(self, optimizer: Any, has_closure: bool) -> None:
        self._inference.training_goes_on()
        if self._calls.updates or not self.takes_marks():
            self._calls.updates.append(None)
            return
        capture = self._open_capture()
        if capture is not None and capture.has_backward:
            capture.optimizers.append(weakref.ref(optimizer))
            self._calls.updates.append(None)
            return
        self._calls.updates.append(optimizer)
        self._updates_by_hand = False
        self._tracker.update_begins(has_closure)
        if self._tracker.has_trained and not self.run.has_claimed:
            with self.run.timeline.own_work():
                self.begin_report()

    def _update_ended(self, result: Any, error: BaseException | None) -> None:
        optimizer = self._calls.updates.pop() if self._calls.updates else None
        if optimizer is not None:
            # The first update may bring an optimizer whose model has to be searched for.
            if self._tracker.updates:
                self._loop.note_optimizer(optimizer)
            else:
                with self.run.timeline.own_work():
                    self._loop.note_optimizer(optimizer)
            self._tracker.update_ended(optimizer, error)
            self._first_call.look_out()
            self._usual.note_optimizer(optimizer)
            self._try_usual_steps()

    def _capture_begins(self, graph: Any) -> None:
        self._latest_capture = self._graphs[graph] = _CapturedWork()

    def _open_capture(self) -> _CapturedWork | None:
        """While a graph is captured nothing is computed, so its backward pass and updates are only noted."""
        if self._latest_capture is not None and not self.run.device.is_capturing_graph():
            self._latest_capture = None
        return self._latest_capture

    def _replay_begins(self, graph: Any) -> None:
        work = self._graphs.get(graph)
        if work is not None and work.has_backward and self._tracker.backward_begins(is_replayed=True):
            self._replay = work

    def _replay_ended(self, result: None, error: BaseException | None) -> None:
        work, self._replay = self._replay, None
        if work is None:
            return
        self._tracker.backward_ended(error, is_replayed=True)
        for optimizer in work.optimizers:
            self._tracker.count_update(optimizer(), error)
        if self._updates_by_hand and error is None:
            self._tracker.next_step()

    def _gradients_off(self, caller: FrameType) -> None:
        if self._open_capture() is None:
            self._inference.block_begins(caller)

    def _first_module_call(self) -> None:
        self._inference.first_call()

    def _repeated_module_call(self, module: object) -> None:
        self._inference.repeated_call(module)

    def _compile_begins(self, backend: object) -> None:
        # Dynamo would guard on their hooks.
        self._inference.stop_counting()
        self._first_call.stop()

    def _call_with_gradients(self, module: Any, args: tuple[Any, ...], site: tuple[int, int, int]) -> None:
        self._first_call.note_call(module, args, site)

    def _gradients_on(self) -> None:
        self._inference.block_ended()
        if not self._calls.fetches:
            self._tracker.gradients_on()
            self._first_call.look_out()

    def _drawing_a_batch(self) -> None:
        """A library says so, in a loop with no loader. What came since the last update is between steps."""
        if self.takes_marks() and not self._tracker.step.backwards:
            self._tracker.next_step()
            self._first_call.look_out()

    def _saving(self, content: Any) -> None:
        timeline = self.run.timeline
        if timeline.recorder.current.path != "checkpoint":  # or else it is one piece of what a library saves
            timeline.notify("checkpoint_begins", content)

    def _step_done(self, steps: int) -> None:
        self._calls.updates.clear()  # an update that raised has no end
        if steps % self._loop.log_every_n_steps == 0:
            self._reporting.watch_endings()
            self.run.metrics.write_after_step()

    def _wrap_writers(self) -> None:
        time_loggers(self._loop.given_loggers, self._patches, self.run.guard)
        for fabric in self._loop.fabrics:
            attach_to(fabric, FABRIC_CHECKPOINT, self._patches, self.run.guard)
        self._reporting.watch_endings()

    def _tracker_ends(self, tracker: Tracker) -> None:
        self._settle(None)
        self.run.publish_early(tracker)

    # Loops that the user has wrapped

    def steps(self, items: Iterable[_Item], line: _Line) -> Iterator[_Item]:
        """`line` is where `steps` was called, which tells the training loop from a validation loop."""
        earlier = self._training_lines.get(line)
        may_train = not self._tracker.has_trained or (earlier is not None and earlier.trains)
        trains = may_train and torch.is_grad_enabled() and not self._loop.is_evaluating()
        source = Source(is_explicit=True, trains=trains)
        if earlier is None or not earlier.trains:
            self._training_lines[line] = source
        try:
            iterator = self._fetched(source, partial(iter, items), starts=True)
            while True:
                try:
                    yield self._fetched(source, partial(next, iterator), starts=False)
                except StopIteration:
                    return
        finally:
            self.on_event("loop_left", source, sys._getframe().f_back)

    def _fetched(self, source: Source, fetch: Any, starts: bool) -> Any:
        self.on_event("source_begins", source, starts)
        try:
            result = fetch()
        except BaseException as error:
            self.on_event("source_ended", NO_BATCH, error)
            raise
        self.on_event("source_ended", NO_BATCH if starts else result, None)
        return result

    def iterations(self, items: Iterable[_Item]) -> Iterator[_Item]:
        count = length_of(items) or 0
        for done, item in enumerate(items):
            self.on_event("iteration_begins", max(count - done, 0))
            is_complete = False
            try:
                yield item
                is_complete = True
            finally:
                self.on_event("iteration_ended", is_complete, sys._getframe().f_back)

    def _iteration_begins(self, left: int) -> None:
        self._tracker.iteration_begins(left)

    def _iteration_ended(self, is_complete: bool, frame: FrameType | None) -> None:
        if not is_complete:
            self._loop_left(None, frame)
        self._tracker.iteration_ended(is_complete)
