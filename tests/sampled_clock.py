"""Puts the sampler on the injected clock: it looks only while the program spends time, and the program waits for it.

So seconds of training are sampled in a moment, and alike on any machine. The stacks are real. What is made up is when a
sample falls due, and whether the thread computes or waits.
"""

import sys
from functools import wraps
from queue import Empty, SimpleQueue
from random import Random

from lightning_prof._threads import own_threads
from lightning_prof.sampler import thread, ticks
from tests.toys import CLOCK, MS

NATIVE = set()


def native(owner):
    """Its methods stand for functions that are written in C, so the sampler sees neither them nor what they call."""
    NATIVE.update(member.__code__ for member in vars(owner).values() if hasattr(member, "__code__"))
    return owner


class SampledClock:
    """Its functions stand for native code, so the sampler is not shown their frames."""

    def __init__(self, monkeypatch):
        self.alarms, self.state = [], "waiting"
        self._monkeypatch, self._all_frames = monkeypatch, sys._current_frames
        monkeypatch.setattr(thread, "Alarm", lambda: _Alarm(self))
        monkeypatch.setattr(thread, "StateProbe", lambda native_id: _Probe(self))
        monkeypatch.setattr(ticks, "Random", lambda: Random(0))
        monkeypatch.setattr(sys, "_current_frames", self._frames_of_the_program)

    def __call__(self):
        return CLOCK()

    def spend(self, milliseconds, state="waiting"):
        self.state, end = state, CLOCK.now + milliseconds * MS
        while self.alarms and self.alarms[-1].is_due_by(end):
            self.alarms[-1].ring()
        CLOCK.now = end

    def sleep(self, seconds):
        self.spend(seconds / MS)

    def slow_down(self, owner, name, milliseconds, state="python"):
        """Make each call of a function take that long. Its caller is seen as the one that spends the time."""
        function = getattr(owner, name)

        @wraps(function)
        def slowed(*args, **kwargs):
            self.spend(milliseconds, state)
            return function(*args, **kwargs)

        self._monkeypatch.setattr(owner, name, slowed)

    def _frames_of_the_program(self):
        frames = self._all_frames()
        for ident in frames:
            frame = frames[ident]
            while frame is not None:
                if frame.f_code in NATIVE:
                    frames[ident] = frame.f_back
                frame = frame.f_back
            while frames[ident].f_globals is globals():
                frames[ident] = frames[ident].f_back
        return frames


class _Alarm:
    was_late = was_passed_over = False

    def __init__(self, clock):
        self._clock = clock
        self._rings, self._dues = SimpleQueue(), SimpleQueue()
        self._due = None
        self.woke = 0.0
        clock.alarms.append(self)

    def now(self):
        return CLOCK()

    def cpu_time(self):
        return 0.0

    def cancel(self):
        self._clock.alarms.remove(self)
        self._rings.put(False)

    def close(self):
        pass

    def wait_until(self, due, steps, punctually=True):
        self._dues.put(due)
        return [step() for step in steps] if self._rings.get() else None

    def is_due_by(self, moment):
        if self._due is None:
            if "sampler" not in [own.name for own in own_threads()]:
                return False  # it is switched off
            self._await_sampler()
        return self._due <= moment

    def ring(self):
        self.woke = CLOCK.now = max(self._due, CLOCK.now)
        self._rings.put(True)
        self._await_sampler()

    def _await_sampler(self):
        try:
            self._due = self._dues.get(timeout=30)
        except Empty:
            raise AssertionError("the sampler has stopped") from None


class _Probe:
    steps = ()

    def __init__(self, clock):
        self._clock = clock

    def state(self):
        return self._clock.state

    def close(self):
        pass
