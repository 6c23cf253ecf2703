"""When samples are due, and how a thread gets the GIL at that very moment.

A thread that asks for the GIL gets it when the holder lets go, or after the switch interval of 5 ms. Training lets go
at each tensor operation, so a plain sampler would blame those for all of Python's time. The interval is therefore made
very short just before a sample is due, and put back as soon as it has been taken.

A waiting thread's interval begins anew each time that the holder lets go, even if that takes the GIL back at once. So
Python with a brief tensor operation every millisecond can keep a thread waiting for long, until it happens to be quick
enough at one of them. Where that has kept the sampler from shortening the interval in time, it stays short for a while.

A waiting thread also wakes after each interval, to ask again. With no CPU to spare, a short one can so double the time
of a call that holds the GIL for long. So after such a call the interval no longer stays short between samples, and a
full garbage collection puts it back as it begins.

After one call has held the GIL for long, another thread can get it before the sampler does, and the call's time then
goes to the next tensor operation. That happens to up to a quarter of the calls that last half a second or more.
"""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from time import perf_counter, thread_time
from typing import Any

from lightning_prof._atomic import Step, at_once, readings_of
from lightning_prof.hardware.threads import times_woken

_SHORTEST_SWITCH_S = 2e-5  # about what waking takes. On a shared CPU, more frequent asking holds up the answer
_LONGEST_SWITCH_S = 1e-4
_SHORT_GAPS = 128
_LONG_CALLS_TRUSTED = 16  # once one has been seen, so many late wakes are taken for others like it
_WAKES_OF_ANY_WAIT = 3  # from the sleep, with the GIL, and at its lock
_BRIEF_S = 0.0003  # a longer wait for the GIL means that one call was holding it
_SHARE_IN_THE_FIRST_SECOND, _SETTLED_SHARE = 0.04, 0.003
_MOST_STRETCH = 3  # of a gap. With fewer samples than that, a short run's lines would be guesses
_ASKS_A_SAMPLE = 16
_MARGIN_S = 0.001
_ROUNDING_S = 1e-7  # Python rounds the interval down to whole microseconds
_shortening = threading.Lock()  # the interval is the process's, and a fit inside a fit has a sampler of its own
_NOTHING: Step = tuple
_restore = _NOTHING  # while the interval is short, it puts that back


@dataclass
class Schedule:
    """The gaps between samples grow with the time since `began`, as each new sample then adds less.

    They are longer still where samples are dear, so that the sampler keeps to a share of the time.
    """

    shortest_gap_s: float
    samples_at_full_rate: int
    longest_gap_s: float
    began: float
    sample_cost_s: float = 0.0

    def __post_init__(self) -> None:
        # Gaps of one length could keep time with the steps. The global generator belongs to training.
        self._random = Random()
        self.due = self.began
        self._advance()

    def _advance(self) -> None:
        age_s = self.due - self.began
        wanted_s = min(max(self.shortest_gap_s, age_s / self.samples_at_full_rate), self.longest_gap_s)
        share = max(_SHARE_IN_THE_FIRST_SECOND / max(age_s, 1.0), _SETTLED_SHARE)
        self._gap_s = max(wanted_s, min(self.sample_cost_s / share, _MOST_STRETCH * wanted_s))
        self.due += self._gap_s * self._random.uniform(0.5, 1.5)

    def take(self, now: float) -> float:
        """The seconds that a sample at `now` stands for. A call that held the GIL gets all that fell due meanwhile."""
        seconds = 0.0
        while self.due <= now or not seconds:
            seconds += self._gap_s
            self._advance()
        return seconds

    def drop_missed(self, now: float) -> None:
        """Drop the samples that fell due while the sampler was busy itself, since a late look would be biased."""
        while self.due <= now:
            self._advance()


def notice_s() -> float:
    """How early a thread must ask for the GIL, to be sure of having had it before a sample is due."""
    return sys.getswitchinterval() + _MARGIN_S


def restorers() -> Iterator[Step]:
    """Each item puts the usual switch interval back, if that is short at the moment. They run no Python."""
    return readings_of(sys.modules[__name__], "_restore")


def _was_passed_over(woken_before: int | None, waited_s: float) -> bool:
    """Whether the GIL was surely let go and taken back during a wait for it. That wakes a thread more often."""
    woken = times_woken()
    if woken is None or woken_before is None:
        return True
    return woken - woken_before > waited_s / sys.getswitchinterval() + _WAKES_OF_ANY_WAIT


class Alarm:
    """Wakes one thread, with the GIL, at the times that it asks for."""

    now = staticmethod(perf_counter)
    cpu_time = staticmethod(thread_time)

    def __init__(self) -> None:
        self._cancelled = threading.Lock()  # released to cancel; unlike an Event, it is waited for in C alone
        self._cancelled.acquire()
        self.woke, self.was_late = 0.0, False
        self._lateness_s = 0.0  # a running mean
        self._short_gaps_left = self._long_calls_expected = 0

    def cancel(self) -> None:
        self._cancelled.release()

    def wait_until(self, due: float, steps: Sequence[Step], punctually: bool = True) -> list[Any] | None:
        """Run `steps` at once at `due`, a reading of `now`. Return their results, or None once cancelled."""
        left_s = due - perf_counter()
        self._short_gaps_left -= 1
        # To wake early costs as much as a sample, so where gaps are short the interval stays short through them.
        if punctually and left_s > 2 * notice_s() and self._short_gaps_left < 0:
            woken = times_woken()
            if self._cancelled.acquire(timeout=left_s - notice_s()):
                return None
            left_s = due - perf_counter()
            if left_s < 0:
                self._long_calls_expected -= 1
                if self._long_calls_expected < 0 or _was_passed_over(woken, notice_s() - left_s):
                    self._short_gaps_left = _SHORT_GAPS
        waiting = partial(self._cancelled.acquire, timeout=max(left_s, 0.0))
        # A waiting thread asks anew after each interval, which would keep a CPU busy through long calls.
        switch_s = min(max((self._lateness_s - _BRIEF_S) / _ASKS_A_SAMPLE, _SHORTEST_SWITCH_S), _LONGEST_SWITCH_S)
        if left_s > 0 and punctually and _shortening.acquire(blocking=False):
            is_cancelled, woke, *results = self._with_interval(switch_s, waiting, [perf_counter, *steps])
            if woke - due > notice_s():  # the short interval has not helped, so it was one long call
                self._short_gaps_left, self._long_calls_expected = 0, _LONG_CALLS_TRUSTED
        else:
            is_cancelled, woke, *results = at_once(waiting, perf_counter, *steps)
        # A longer interval can itself be why a sample was late, and would then never get shorter again.
        lateness_s = woke - due if switch_s == _SHORTEST_SWITCH_S else 0.0
        self._lateness_s += (lateness_s - self._lateness_s) / 8
        self.woke, self.was_late = woke, woke - due > _BRIEF_S
        return None if is_cancelled else results

    def _with_interval(self, switch_s: float, waiting: Step, steps: Sequence[Step]) -> list[Any]:
        global _restore
        usual_s = sys.getswitchinterval()
        _restore = partial(sys.setswitchinterval, usual_s + _ROUNDING_S)
        sys.setswitchinterval(min(switch_s, usual_s) + _ROUNDING_S)
        short_s = sys.getswitchinterval()
        is_cancelled, found_s, _, *results = at_once(waiting, sys.getswitchinterval, _restore, *steps)
        if found_s != short_s:  # the program has set its own meanwhile
            sys.setswitchinterval(found_s + _ROUNDING_S)
        _restore = _NOTHING
        _shortening.release()
        return [is_cancelled, *results]


def _restore_in_child() -> None:
    global _restore, _shortening
    _restore()
    _restore, _shortening = _NOTHING, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
