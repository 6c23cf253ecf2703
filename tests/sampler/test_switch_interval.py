"""A short switch interval keeps a waiting thread busy, so it must not last through a long hold of the GIL."""

import ctypes
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_prof.hardware.threads import times_woken
from lightning_prof.sampler import ticks
from lightning_prof.sampler.garbage import before_full_collections
from lightning_prof.sampler.switch_interval import switch_interval

USUAL_S = pytest.approx(sys.getswitchinterval())


@pytest.fixture
def alarm():
    alarm = ticks.Alarm()
    with ThreadPoolExecutor(1) as thread:
        alarm.ring_in = lambda seconds: thread.submit(alarm.wait_until, alarm.now() + seconds, [])
        yield alarm
        alarm.cancel()
        thread.submit(alarm.close)
    assert sys.getswitchinterval() == USUAL_S


def test_only_a_full_collection_puts_the_interval_back(alarm, monkeypatch):
    monkeypatch.setattr(ticks, "notice_s", lambda: 60)  # it is then short for the whole wait
    callbacks = list(gc.callbacks)
    alarm.ring_in(60)
    while sys.getswitchinterval() == USUAL_S:
        time.sleep(0.001)
    with before_full_collections(switch_interval.restorers()):
        gc.collect(0)
        gc.collect(1)
        assert sys.getswitchinterval() < 1e-3
        gc.collect()
        assert sys.getswitchinterval() == USUAL_S
    assert gc.callbacks == callbacks


@pytest.mark.real_time
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how often a thread was woken")
@pytest.mark.parametrize("calls", [2, 3, 4])
def test_long_calls_do_not_leave_the_interval_short(alarm, calls):
    """The first is not known for one, as the sampler might have been passed over."""
    for _ in range(calls):
        late = alarm.ring_in(0.1)
        time.sleep(0.03)
        ctypes.PyDLL(None).usleep(150_000)
        late.result()
        assert alarm.was_late
    alarm.ring_in(60)
    time.sleep(0.05)
    assert sys.getswitchinterval() == USUAL_S


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how often a thread was woken")
def test_wakes_are_counted_without_an_import_that_could_run_a_file_of_the_users(monkeypatch):
    import resource

    monkeypatch.setitem(sys.modules, "resource", None)
    time.sleep(0.001)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    assert 0 < before <= times_woken() <= resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def test_after_the_longest_wait_the_interval_stays_short_for_only_so_many_samples(alarm, monkeypatch):
    monkeypatch.setattr(ticks, "_was_passed_over", lambda woken, waited_s: True)
    alarm._wait_for_notice(alarm.now() - 3600)
    alarm.ring_in(0).result()
    assert sys.getswitchinterval() < 1e-3
    for _ in range(ticks._MOST_SHORT_GAPS):
        alarm.ring_in(0).result()
    assert sys.getswitchinterval() == USUAL_S
