"""When samples are due, and how a thread gets the GIL at that very moment.

A thread that asks for the GIL gets it when the holder lets go, or after the switch interval of 5 ms. Training lets go
at each tensor operation, so a plain sampler would blame those for all of Python's time. The interval is therefore made
very short just before a sample is due, and put back as soon as it has been taken.

A waiting thread's interval begins anew each time that the holder lets go, even if that takes the GIL back at once. So
Python with a brief tensor operation every millisecond can keep a thread waiting for seconds, until it happens to be
quick enough at one of them. Once the sampler has been passed over so, the interval stays short for a while, through the
sampler's own work too: the longer the wait was, the longer the while.

A waiting thread also wakes after each interval, to ask again. With no CPU to spare, a short one can so double the time
of a call that holds the GIL for long. So after such a call the interval no longer stays short between samples, and a
full garbage collection puts it back as it begins.

After one call has held the GIL for long, another thread can get it before the sampler does, and the call's time then
goes to the next tensor operation. That happens to up to a quarter of the calls that last half a second or more.
"""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from time import perf_counter, thread_time
from typing import Any

from lightning_prof._atomic import Step, at_once
from lightning_prof.hardware.threads import times_woken
from lightning_prof.sampler.switch_interval import switch_interval

_SHORTEST_SWITCH_S = 2e-5  # about what waking takes. On a shared CPU, more frequent asking holds up the answer
_LONGEST_SWITCH_S = 1e-4
_SHORT_GAPS, _MOST_SHORT_GAPS = 128, 2048
_LONG_CALLS_TRUSTED = 16  # once one has been seen, so many late wakes are taken for others like it
_WAKES_OF_ANY_WAIT = 3  # from the sleep, with the GIL, and at its lock
_BRIEF_S = 0.0003  # a longer wait for the GIL means that one call was holding it
# Of the time, for the sampler's own thread. On a shared CPU, training loses about as much again to cold caches.
_SHARE_IN_THE_FIRST_SECOND, _SETTLED_SHARE = 0.02, 0.0005
_MOST_STRETCH = 3  # of a gap. With fewer samples than that, a short run's lines would be guesses
_ASKS_A_SAMPLE = 16
_MARGIN_S = 0.001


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
        self._taken_s = self._squared_gaps = 0.0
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
            self._squared_gaps += self._gap_s**2
            self._advance()
        self._taken_s += seconds
        return seconds

    @property
    def effective_samples(self) -> float:
        """How many evenly spaced samples would say as much as those that were taken. It is Kish's sample size."""
        return self._taken_s**2 / self._squared_gaps if self._squared_gaps else 0.0

    def drop_missed(self, now: float) -> None:
        """Drop the samples that fell due while the sampler was busy itself, since a late look would be biased."""
        while self.due <= now:
            self._advance()


def notice_s() -> float:
    """How early a thread must ask for the GIL, to be sure of having had it before a sample is due."""
    return switch_interval.usual_s() + _MARGIN_S


def _was_passed_over(woken_before: int | None, waited_s: float) -> bool:
    """Whether the GIL was surely let go and taken back during a wait for it. That wakes a thread more often."""
    woken = times_woken()
    if woken is None or woken_before is None:
        return False
    return woken - woken_before > waited_s / sys.getswitchinterval() + _WAKES_OF_ANY_WAIT


class Alarm:
    """Wakes one thread, with the GIL, at the times that it asks for. That thread calls `close` when it has done."""

    now = staticmethod(perf_counter)
    cpu_time = staticmethod(thread_time)

    def __init__(self) -> None:
        self._cancelled = threading.Lock()  # released to cancel; unlike an Event, it is waited for in C alone
        self._cancelled.acquire()
        self.woke, self.was_late = 0.0, False
        self.was_passed_over = False  # if so, it woke at a tensor operation, and not when it was due
        self._lateness_s = 0.0  # a running mean
        self._short_gaps_left = self._long_calls_expected = 0

    def cancel(self) -> None:
        self._cancelled.release()

    def close(self) -> None:
        switch_interval.release()

    def note_delay(self) -> None:
        """The thread has had to wait long for the GIL. Unless long calls are about, it may have been passed over."""
        self._long_calls_expected -= 1
        if self._long_calls_expected < 0:
            self._short_gaps_left = max(self._short_gaps_left, _SHORT_GAPS)

    def wait_until(self, due: float, steps: Sequence[Step], punctually: bool = True) -> list[Any] | None:
        """Run `steps` at once at `due`, a reading of `now`. Return their results, or None once cancelled."""
        self._short_gaps_left -= 1
        self.was_passed_over = False
        if not punctually or self._short_gaps_left <= 0:
            switch_interval.release()
            # To wake early costs as much as a sample, so where gaps are short the interval stays short through them.
            if punctually and due - perf_counter() > 2 * notice_s() and not self._wait_for_notice(due):
                return None
        left_s = max(due - perf_counter(), 0.0)
        waiting = partial(self._cancelled.acquire, timeout=left_s)
        # A waiting thread asks anew after each interval, which would keep a CPU busy through long calls.
        switch_s = min(max((self._lateness_s - _BRIEF_S) / _ASKS_A_SAMPLE, _SHORTEST_SWITCH_S), _LONGEST_SWITCH_S)
        stays_short = self._short_gaps_left > 0
        is_short = punctually and (left_s > 0 or stays_short) and switch_interval.shorten(switch_s)
        if is_short and not stays_short:
            is_cancelled, found_s, _, woke, *results = at_once(
                waiting, sys.getswitchinterval, switch_interval.restore, perf_counter, *steps
            )
            switch_interval.release(found_s)
        else:
            is_cancelled, woke, *results = at_once(waiting, perf_counter, *steps)
        if is_short and left_s > 0 and woke - due > notice_s():  # a short interval has not helped: it was one long call
            self._short_gaps_left, self._long_calls_expected = 0, _LONG_CALLS_TRUSTED
        # A longer interval can itself be why a sample was late, and would then never get shorter again.
        lateness_s = woke - due if switch_s == _SHORTEST_SWITCH_S and not self.was_passed_over else 0.0
        self._lateness_s += (lateness_s - self._lateness_s) / 8
        self.woke, self.was_late = woke, woke - due > _BRIEF_S
        return None if is_cancelled else results

    def _wait_for_notice(self, due: float) -> bool:
        """Wait, with the usual interval, until shortly before `due`. False once cancelled."""
        woken, early = times_woken(), due - notice_s()
        if self._cancelled.acquire(timeout=max(early - perf_counter(), 0.0)):
            return False
        waited_s = perf_counter() - early
        if waited_s > notice_s():
            self.was_passed_over = _was_passed_over(woken, waited_s)
            if self.was_passed_over:
                self._short_gaps_left = min(round(_SHORT_GAPS * waited_s / notice_s()), _MOST_SHORT_GAPS)
            else:
                self.note_delay()
        return True
