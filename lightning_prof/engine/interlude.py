"""Records the collection between two fits, which belongs to the later one's report."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from lightning_prof._errors import Guard
from lightning_prof._phases import is_collection
from lightning_prof.collectors.base import Dispatcher
from lightning_prof.collectors.generation import GenerationWatch
from lightning_prof.collectors.metrics import Counts
from lightning_prof.collectors.purposes import Purposes
from lightning_prof.collectors.rollouts.collector import RolloutWatch
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.marks import this_thread
from lightning_prof.recording.recorder import Listener, Recorder, running
from lightning_prof.recording.timeline import Timeline
from lightning_prof.recording.tree import Node


@dataclass
class Collection:
    """What an interlude has seen of rollouts."""

    phases: dict[str, tuple[float, int]]  # each one's own seconds, and its calls
    counters: Counters

    @property
    def seconds(self) -> float:
        return sum(seconds for seconds, _ in self.phases.values())


class Interlude(Listener):
    """Hears the main thread's marks after a fit. It starts no thread, and writes nothing.

    No later fit may come to take the hooks off again. So they are attached only where collection is expected, or once
    a rollout has been marked.
    """

    def __init__(self, clock: Callable[[], float], purposes: Purposes, detects_envs: bool, is_expected: bool) -> None:
        self._guard = Guard()
        quiet = Guard(is_silent=True)  # marks and counts outside a run are none of our business
        self._recorder, self._counters = Recorder(clock, quiet), Counters(quiet)
        self._purposes, self._detects_envs, self._wants_hooks = purposes, detects_envs, is_expected
        self._dispatcher: Dispatcher | None = None  # while the hooks are attached
        self._outer: Recorder | None = None

    def listen(self) -> None:
        if this_thread.recorder is self._recorder:
            return
        self._outer, this_thread.recorder = this_thread.recorder, self._recorder
        self._recorder.listeners = (self, *(self._outer.listeners if self._outer else ()))
        self._recorder.refile_stretch(None)  # or a run's time would pass for that between two environment steps
        if self._wants_hooks:
            self._attach()

    def entered(self, node: Node) -> None:
        if self._dispatcher is None and is_collection(node.path):
            self._wants_hooks = True
            self._attach()

    def _attach(self) -> None:
        recorder, counters, guard, purposes = self._recorder, self._counters, self._guard, self._purposes
        self._dispatcher = dispatcher = Dispatcher(guard)
        timeline = Timeline(recorder, 0, dispatcher.notify)
        rollouts = RolloutWatch(timeline, counters, guard, lambda: (), lambda: 0, purposes, self._detects_envs)
        rollouts.watches_actors = False
        dispatcher.connect([Counts(timeline, counters), rollouts, GenerationWatch(recorder, counters, guard, purposes)])
        dispatcher.notify("start")

    def step_aside(self) -> None:
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            dispatcher.notify("stop", None)
        if this_thread.recorder is self._recorder:
            self._recorder.close_all(failed=True)
            this_thread.recorder = self._outer

    def collection(self) -> Collection | None:
        phases = {}
        for node, seconds in zip(self._recorder.tree.nodes, self._recorder.row, strict=True):
            if is_collection(node.path) and (seconds or node.calls):
                phases[node.path] = seconds, node.calls
        return Collection(phases, self._counters) if phases else None


_current: Interlude | None = None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def begin(interlude: Interlude) -> None:
    """A fit has ended. Inside another run, what follows is that one's."""
    global _current
    if _is_main_thread() and not running:
        _current = interlude
        interlude.listen()


def pause() -> None:
    """A run is about to start."""
    if _current is not None and _is_main_thread():
        _current.step_aside()


def resume() -> None:
    """A run that was no fit, such as `validate`, has ended."""
    if _current is not None and _is_main_thread() and not running:
        _current.listen()


def end() -> Collection | None:
    global _current
    if _current is None or not _is_main_thread():
        return None
    interlude, _current = _current, None
    interlude.step_aside()
    return interlude.collection()
