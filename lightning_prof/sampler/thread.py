"""The thread that samples the training thread, and whatever that waits for."""

import threading
from collections import deque
from collections.abc import Callable, Collection
from contextlib import closing
from itertools import count
from typing import Any, Literal, NamedTuple

from lightning_prof._atomic import Step, at_once
from lightning_prof._errors import Guard
from lightning_prof._threads import OwnThread
from lightning_prof.hardware.threads import State, StateProbe, wake_precisely
from lightning_prof.sampler.garbage import CollectionLog, Interval, before_full_collections, collection_behind
from lightning_prof.sampler.neighbours import Neighbours, autograds_stack
from lightning_prof.sampler.sites import Site
from lightning_prof.sampler.stacks import Stack, StackReading, read_stack
from lightning_prof.sampler.switch_interval import switch_interval
from lightning_prof.sampler.ticks import Alarm, Schedule
from lightning_prof.sampler.workers import Workers

JOB = "sampling stacks"
_MAX_UNREAD = 8192
_PROBE_EVERY = 4  # a probe costs twice what the rest of a sample does
# Workers are sampled for a while after a wait too, or the part of a batch that overlaps the step would never be seen.
_SAMPLES_AFTER_A_WAIT = 8
_AWAITED_KEPT = 16
_COSTS_AVERAGED = 16
_HELD_UP_S = 0.02
_LONG_COLLECTION_S = 0.05

# A GIL holder is a thread that competes with training for the GIL. Its time runs beside training's.
Where = Literal["main", "thread", "worker", "gil_holder"]


class Sample(NamedTuple):
    stack: Stack | Site  # a worker has read its own
    seconds: float
    where: Where
    state: State | None
    moment: Any  # from the `Locator`
    was_held_up: bool = False  # whether it stands for one long pause, such as a call that held the GIL


class Locator(NamedTuple):
    """Says where the run is. `read` runs at once with the reading of the stack, and `moment` gets its result."""

    read: Step
    moment: Callable[[Any], Any]


class Sampler:
    """Make it on the training thread. It can start before there is a run, which takes its samples over later."""

    def __init__(self, guard: Guard, entry_functions: Collection[str] = ()) -> None:
        """`entry_functions` are the loop's outermost, where they are a library's."""
        self.samples: deque[Sample] = deque(maxlen=_MAX_UNREAD)
        self.awaited: deque[Sample] = deque(maxlen=_AWAITED_KEPT)  # the latest from others, while training waits
        self.longest_collection: Sample | None = None
        self.locator = Locator(tuple, lambda _: None)
        self.user_paths: Callable[[], tuple[str, ...]] = tuple
        self.guard = guard
        self.has_run = False
        self.cpu_s = 0.0  # its thread's
        self._sample_cost_s = 0.0  # a running mean
        self._entry_functions = entry_functions
        self._ident, self._native_id = threading.get_ident(), threading.get_native_id()
        self._alarm = Alarm()
        self._schedule = Schedule(0.02, 100, 0.5, self._alarm.now())  # for start-up
        self._neighbours, self._workers = Neighbours(self._ident), Workers()
        self._latest_wait: tuple[int, Any] | None = None  # for a worker: the sample's number, and its moment
        self._thread: OwnThread | None = None
        self._collections = CollectionLog(self._alarm.now)
        self._in_collection: tuple[float, Sample] | None = None  # the latest such sample, and when that one began

    def start(self) -> None:
        self._thread = OwnThread("sampler", self._run)

    def hurry(self) -> None:
        """Sample up to 125 times a second for a second, and then ever less often, down to 3 to 10 times."""
        self._schedule = Schedule(0.008, 125, 0.1, self._alarm.now())

    @property
    def effective_samples(self) -> float:
        """Those since the latest `hurry`."""
        return self._schedule.effective_samples

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._alarm.cancel()
            thread.join()

    def stack(self) -> Stack:
        """The training thread's, now. This works while the sampler is off too."""
        stack = read_stack(self._ident, self._entry_functions)
        return (autograds_stack() if stack.is_in_backward else None) or stack

    def state(self) -> State | None:
        """The training thread's, now."""
        return _state_of(self._native_id)

    def _run(self) -> None:
        self._collections.start()
        try:
            self.guard.call(JOB, self._sample_until_stopped)
        finally:
            self._alarm.close()
            self._collections.stop()
            self._keep_longest(self._collections.take_ended())

    def _with_collection(self, sample: Sample, stack: Stack, due: float) -> Stack:
        """The stack, marked if the sample's time went into a garbage collection."""
        under_way_since = self._collections.under_way_since()
        ended = self._collections.take_ended()
        self._keep_longest(ended)
        began = collection_behind(due, self._alarm.woke, ended, under_way_since)
        if began is None:
            return stack
        self._in_collection = began, sample
        self._keep_longest(ended)
        return stack._replace(is_collecting=True)

    def _keep_longest(self, ended: list[Interval]) -> None:
        """The longest collection would have come sooner or later, so no phase is to blame for it."""
        if self._in_collection is None:
            return
        began, sample = self._in_collection
        seconds = dict(ended).get(began, began) - began
        if seconds > (self.longest_collection.seconds if self.longest_collection else _LONG_COLLECTION_S):
            self.longest_collection = sample._replace(seconds=seconds)

    def _sample_until_stopped(self) -> None:
        wake_precisely()
        stack = Stack([], [])
        with closing(StateProbe(self._native_id)) as probe, before_full_collections(switch_interval.restorers()):
            for number in count():
                schedule, locator, reading = self._schedule, self.locator, StackReading(self._ident)
                self._note_cost(schedule)
                schedule.drop_missed(self._alarm.now())
                is_probed = number % _PROBE_EVERY == 0
                steps = (locator.read, *reading.steps, *(probe.steps if is_probed else ()))
                # While training competes with such a thread, a short switch interval would change how fast it runs.
                is_alone = self._neighbours.gil_holder is None or stack.waits_for_thread
                results = self._alarm.wait_until(schedule.due, steps, punctually=is_alone)
                if results is None:
                    return
                if locator is not self.locator:
                    continue  # the run began during the wait, and the old locator would call this start-up
                if self._alarm.was_passed_over:
                    continue  # a tensor operation would get the time of all the Python before it
                moment = locator.moment(results[0])
                state = probe.state() if is_probed else None
                stack = reading.stack(self._entry_functions, self._alarm.was_late)
                due, woke = schedule.due, self._alarm.woke
                sample = Sample(stack, schedule.take(woke), "main", state, moment, woke - due > _HELD_UP_S)
                stack = self._with_collection(sample, stack, due)
                self._follow(number, sample._replace(stack=stack), stack)
                if self._alarm.now() - woke > _HELD_UP_S:  # this thread lost the GIL in its own work
                    self._alarm.note_delay()
                if self._entry_functions and not stack.has_entry and not self.has_run:
                    return  # the loop has failed before it had a run, and nobody is left to stop this

    def _note_cost(self, schedule: Schedule) -> None:
        before_s, self.cpu_s = self.cpu_s, self._alarm.cpu_time()
        self._sample_cost_s += (self.cpu_s - before_s - self._sample_cost_s) / _COSTS_AVERAGED
        schedule.sample_cost_s = self._sample_cost_s

    def _follow(self, number: int, sample: Sample, stack: Stack) -> None:
        """Keep the training thread's sample or, if that is waiting, one of the thread that it waits for."""
        neighbours = self._neighbours
        if not stack.is_idle:
            self.awaited.clear()
        if stack.waits_for_thread and not stack.waits_for_worker:
            awaited = neighbours.awaited()
            if awaited is not None:
                stack = awaited.stack
                state = None if sample.state is None else _state_of(awaited.native_id)
                sample = sample._replace(stack=stack, where="thread", state=state)
                if not stack.waits_for_worker:
                    self.awaited.append(sample)
        elif stack.is_in_backward:
            hook = autograds_stack()
            if hook is not None:
                sample = sample._replace(stack=hook, state=None)
        self.samples.append(sample)
        neighbours.look_for_gil_holder()
        if neighbours.gil_holder is not None:
            holders_stack = read_stack(neighbours.gil_holder)
            if not holders_stack.is_idle:  # while it waits, as for room in its queue, it does not hold the GIL
                self.samples.append(sample._replace(stack=holders_stack, where="gil_holder", state=None))
        if stack.waits_for_worker:
            self._latest_wait = (number, sample.moment)
        if self._latest_wait is not None:
            self._sample_workers(number, sample.seconds, *self._latest_wait)

    def _sample_workers(self, number: int, seconds: float, waited_in: int, moment: Any) -> None:
        for site, state, waited_s in self._workers.answers(seconds):
            sample = Sample(site, waited_s, "worker", state, moment)
            self.samples.append(sample)
            self.awaited.append(sample)
        if number - waited_in < _SAMPLES_AFTER_A_WAIT:
            self._workers.ask(self.user_paths())


def _state_of(native_id: int) -> State | None:
    with closing(StateProbe(native_id)) as probe:
        at_once(*probe.steps)
        return probe.state()
