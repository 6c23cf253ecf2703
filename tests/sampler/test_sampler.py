"""The sampler on real time: what it sees, and what it leaves alone. Its accuracy is in benchmarks/."""

import ctypes
import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import closing, contextmanager, suppress
from random import Random
from statistics import median, stdev

import lightning.pytorch as pl
import pytest
import torch

from lightning_prof import ProfilerSuite
from lightning_prof._atomic import at_once
from lightning_prof._errors import Guard
from lightning_prof._threads import own_threads
from lightning_prof.collectors.lines.arithmetic import judge
from lightning_prof.collectors.lines.idleness import find_segments
from lightning_prof.collectors.lines.tally import MAX_STACKS, Key, Tally, tally_for
from lightning_prof.hardware.threads import StateProbe
from lightning_prof.report.lines import Place
from lightning_prof.sampler.garbage import collection_behind
from lightning_prof.sampler.sites import Site
from lightning_prof.sampler.thread import Sampler
from lightning_prof.sampler.ticks import Schedule
from tests.processes import run_script
from tests.toys import Toy, loader, trainer

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="threads' states come from /proc")


@contextmanager
def sampling(gap_s=0.002):
    sampler = Sampler(Guard())
    sampler._schedule = Schedule(gap_s, 1, gap_s, time.perf_counter())
    sampler.start()
    try:
        yield sampler
    finally:
        sampler.stop()
    assert sampler.guard.warnings == {}


def repeat(work, samples=400):
    with sampling() as sampler:
        while len(sampler.samples) < samples:
            work()
    return list(sampler.samples)


def inside(samples, function):
    return [sample for sample in samples if sample.stack.is_inside(function.__name__)]


def python_loop():
    sum(number * number for number in range(40_000))


def product(matrix=torch.ones(500, 500)):  # noqa: B008
    matrix @ matrix


def nap():
    time.sleep(0.004)


@pytest.mark.real_time
def test_python_is_not_blamed_on_the_tensor_operation_after_it():
    """A thread that waited its turn for the GIL would never be seen in the loop."""
    spent = Counter()

    def step():
        for part in (python_loop, product):
            began = time.thread_time()
            part()
            spent[part] += time.thread_time() - began

    samples = repeat(step)
    seen = sum(one.seconds for one in inside(samples, python_loop)) / sum(one.seconds for one in samples)
    assert seen > spent[python_loop] / spent.total() / 2


@pytest.mark.real_time
@pytest.mark.parametrize("between_s", [0.0005, 0.0045])
def test_brief_tensor_operations_do_not_keep_the_sampler_from_the_python_between_them(between_s):
    """The gaps are long enough for the usual switch interval to come back, which each operation then begins anew.

    A thread may never be quick enough to take the GIL at one of them, so there is a pause five times a second.
    """

    def python_between():
        until = time.perf_counter() + between_s
        while time.perf_counter() < until:
            pass

    counter = torch.zeros(1)
    began = time.perf_counter()
    with sampling(gap_s=0.03) as sampler:
        for _ in range(15):
            for _ in range(round(0.2 / between_s)):
                python_between()
                counter.add_(1)
            time.sleep(0.001)
    seen_s = sum(one.seconds for one in inside(sampler.samples, python_between))
    assert seen_s > 0.8 * sum(one.seconds for one in sampler.samples)
    assert seen_s > (time.perf_counter() - began) / 2


@pytest.mark.real_time
@on_linux
def test_computing_is_told_from_waiting():
    samples = repeat(lambda: (python_loop(), product(), nap()), samples=800)
    usual = [Counter(one.state for one in inside(samples, part) if one.state) for part in (python_loop, product, nap)]
    assert [states.most_common(1)[0][0] == "waiting" for states in usual] == [False, False, True]
    assert usual[1].most_common(1)[0][0] == "native"


@pytest.mark.real_time
def test_a_long_call_that_holds_the_gil_gets_all_its_time():
    def hold(usleep=ctypes.PyDLL(None).usleep):  # noqa: B008
        usleep(300_000)

    def seconds_seen():
        with sampling(gap_s=0.04) as sampler:
            while not sampler.samples:  # its thread can be slow to start
                nap()
            nap()
            hold()
            nap()
        return sum(one.seconds for one in inside(sampler.samples, hold))

    # A call that begins while the sampler is busy with the last sample is passed over, as a late look would be biased.
    assert median(seconds_seen() for _ in range(5)) > 0.15


@pytest.mark.real_time
@on_linux
def test_the_awaited_thread_is_seen_and_an_idle_one_is_not():
    batches, is_done = queue.Queue(1), threading.Event()

    def produce():
        while not is_done.is_set():
            nap()
            batches.put(0)

    def monitor():
        while not is_done.is_set():
            time.sleep(0.5)

    threads = [threading.Thread(target=target, daemon=True) for target in (monitor, produce, is_done.wait)]
    for thread in threads:
        thread.start()
    samples = [sample for sample in repeat(batches.get) if sample.where == "thread"]
    is_done.set()
    while threads[1].is_alive():
        with suppress(queue.Empty):
            batches.get(timeout=0.01)
    assert len(inside(samples, produce)) > 4 * len(inside(samples, monitor))


def test_no_tensor_is_kept_alive():
    def step():
        tensor = torch.ones(3)
        nap()
        return weakref.ref(tensor)

    with sampling() as sampler:
        references = [step() for _ in range(30)]
    assert inside(sampler.samples, step)
    assert [reference() for reference in references] == [None] * 30


@on_linux
def test_signals_and_system_calls_are_left_alone():
    alarms = []
    previous = signal.signal(signal.SIGALRM, handler := lambda *_: alarms.append(0))
    try:
        with sampling():
            assert ctypes.CDLL(None).usleep(100_000) == 0  # any signal would end it with -1
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(0.1)
            assert (alarms, signal.getsignal(signal.SIGALRM)) == ([0], handler)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_the_programs_own_switch_interval_stands():
    try:
        with sampling():
            nap()
            sys.setswitchinterval(0.02)
            nap()
        assert sys.getswitchinterval() == pytest.approx(0.02)
    finally:
        sys.setswitchinterval(0.005)


@on_linux
def test_a_forked_child_has_the_usual_switch_interval():
    def check():
        os._exit(sys.getswitchinterval() != 0.005)

    with sampling():
        children = [multiprocessing.get_context("fork").Process(target=check) for _ in range(5)]
        for child in children:
            child.start()
            child.join()
    assert [child.exitcode for child in children] == [0] * 5


def test_two_samplers_at_once_put_the_switch_interval_back():
    with sampling(), sampling() as inner:
        while len(inner.samples) < 50:
            python_loop()
    assert (sys.getswitchinterval(), gc.isenabled()) == (0.005, True)


@pytest.mark.slow
def test_a_collection_during_a_sample_corrupts_no_frame():
    """Each collection lets the sampled thread run on. Unguarded, this fails within a hundred samples."""
    run_script("""
        import gc, random, time
        from tests.sampler.test_sampler import sampling

        def descend(depth):
            time.sleep(0) if depth == 0 else descend(depth - 1)

        gc.callbacks.append(lambda *_: [time.sleep(0) for _ in range(3)])
        gc.set_threshold(5, 10, 10**9)
        with sampling(0.0003) as sampler:
            while len(sampler.samples) < 5000 and not sampler.guard.warnings:
                descend(random.randrange(40))
                assert gc.isenabled()
    """)


def test_samples_grow_rarer():
    sampler = Sampler(Guard())
    sampler.hurry()
    schedule, counts = sampler._schedule, Counter()
    while (age := schedule.due - schedule.began) < 100:
        counts["first second" if age < 1 else "last 50 s" if age > 50 else "between"] += 1
        counts["seconds"] += schedule.take(schedule.due)
    expected = {"first second": 125, "last 50 s": 500, "seconds": 100}
    assert {name: counts[name] for name in expected} == pytest.approx(expected, rel=0.1)


def test_the_effective_samples_give_the_spread_of_a_lines_share():
    """The line has a fifth of the run, at random moments."""
    random, shares = Random(0), []
    for _ in range(400):
        schedule, on_the_line_s, all_s, count = Schedule(0.008, 32, 1.0, 0.0), 0.0, 0.0, 0
        while schedule.due < 10:
            seconds = schedule.take(schedule.due)
            all_s, count = all_s + seconds, count + 1
            if random.random() < 0.2:
                on_the_line_s += seconds
        shares.append(on_the_line_s / all_s)
    assert schedule.effective_samples < count / 2
    assert stdev(shares) == pytest.approx((0.2 * 0.8 / schedule.effective_samples) ** 0.5, rel=0.2)


def test_tallies_stay_bounded_and_lose_no_time():
    tallies = {}
    for line in range(3 * MAX_STACKS):
        place = Place("train.py", line, "step")
        tally_for(tallies, Key("other", "main", Site(place=place, frames=(place, place)))).add(1.0, 0, 0.0, None)
    assert (len(tallies), sum(one.seconds for one in tallies.values())) == (2 * MAX_STACKS + 1, 3 * MAX_STACKS)


def test_growth_is_the_rise_from_the_first_step_to_the_last():
    tally = Tally()
    for step in range(100, 1100):
        tally.add(0.002 + 0.003 * (step - 100) / 1000, step, 0.0, None)
    assert tally.growth_s(100, 1099) == pytest.approx(0.003, rel=0.01)


def test_a_loop_is_the_models_if_its_layers_are_in_a_loop_within_it():
    outer, inner, line = (Place("model.py", number, "act") for number in (1, 3, 2))
    indexing = Key("rollout", "main", Site("tensor", line, loops=(outer,)))
    layers = Key("rollout", "main", Site("layer", inner, loops=(inner, outer)))
    short = Tally(1.0, probed=10, python=10)
    assert judge({indexing: short})[indexing].kind == "python"
    assert judge({indexing: short, layers: Tally(1.0)})[indexing].kind == "arithmetic"


@pytest.mark.parametrize(
    ("also_in", "kind"),
    [("other", "python"), ("rollout/policy", "python"), ("gradient/data", "arithmetic"), ("rollout", "arithmetic")],
)
def test_a_loop_is_the_runs_only_if_a_phase_begins_inside_it(also_in, kind):
    loop, line = Place("model.py", 1, "project"), Place("model.py", 2, "project")
    keys = [Key(path, "main", Site("tensor", line, loops=(loop,))) for path in ("gradient/forward", also_in)]
    assert judge({key: Tally(1.0, probed=10, python=10) for key in keys})[keys[0]].kind == kind


def test_a_long_pause_that_ends_at_a_layer_is_not_launching():
    tally, phase = Tally(), "gradient/forward"
    tally.add(0.1, 0, 0.0, "python")
    tally.add(0.9, 0, 0.0, "python", was_held_up=True)
    stays = find_segments({Key(phase, "main", Site("layer")): tally}, {phase: 1.0}, {phase: (1.0, 0.0)})[phase]
    idle_s = {stay.role: stay.idle_s for stay in stays if stay.key}
    assert idle_s == pytest.approx({"host": 0.9, "launch": 0.1})


def test_what_the_host_does_is_put_in_the_order_of_its_phase_and_not_of_its_samples():
    phase, launching, preparing = "gradient/forward", Tally(), Tally()
    launching.add(0.1, 0, 0.95, "python")
    preparing.add(0.9, 0, 0.45, "python")
    tallies = {Key(phase, "main", Site("layer")): launching, Key(phase, "main", Site("python")): preparing}
    stays = find_segments(tallies, {phase: 1.0}, {phase: (1.0, 0.5)})[phase]
    assert [stay.role for stay in stays if stay.key] == ["host", "launch"]


def test_a_sample_after_a_call_that_held_the_gil_was_held_up():
    def holds_the_gil():
        ctypes.PyDLL(None).usleep(100_000)

    samples = inside(repeat(holds_the_gil, samples=5), holds_the_gil)
    assert max(samples, key=lambda sample: sample.seconds).was_held_up


@pytest.mark.real_time
@on_linux
@pytest.mark.parametrize(("computes", "expected"), [(True, "python"), (False, "waiting")])
def test_a_probe_that_looks_late_tells_python_from_the_wait_after_it(computes, expected):
    def probed():
        has_looked, is_waiting, release = threading.Event(), threading.Event(), threading.Event()

        def work():
            while computes and not has_looked.is_set():
                pass
            sum(range(100_000))
            is_waiting.set()
            release.wait()

        (thread := threading.Thread(target=work)).start()
        time.sleep(0.05)
        with closing(StateProbe(thread.native_id)) as probe:
            at_once(*probe.steps)
            has_looked.set()
            is_waiting.wait()
            time.sleep(0.05)
            state = probe.state()
        release.set()
        thread.join()
        return state

    assert Counter(filter(None, (probed() for _ in range(9)))).most_common(1)[0][0] == expected


def test_an_error_in_prepare_data_leaves_no_thread_even_if_another_callback_fails_too():
    class Data(pl.LightningDataModule):
        def prepare_data(self):
            raise OSError("no network")

        def train_dataloader(self):
            return loader(1)

    class Fails(pl.Callback):
        def on_exception(self, *_):
            raise KeyError("alert")

    with pytest.raises(OSError, match="no network"):
        trainer(ProfilerSuite()).fit(Toy(), Data())
    assert own_threads() == []
    with pytest.raises(KeyError):
        trainer(Fails(), ProfilerSuite()).fit(Toy(), Data())
    for thread in own_threads():
        thread.join(30)
    assert own_threads() == []


@pytest.mark.parametrize(
    ("ended", "under_way_since", "began"),
    [
        ([(0.9, 1.4)], None, 0.9),  # it fell due in one
        ([(1.1, 1.2), (1.3, 1.9)], None, 1.3),  # it waited mostly for two
        ([(1.1, 1.2)], None, None),  # it waited mostly for a long call, which set one off
        ([(0.2, 0.9), (2.1, 2.9)], None, None),
        ([], 0.5, 0.5),  # a finalizer has let go of the GIL
        ([], 2.5, None),
    ],
)
def test_which_collection_a_sample_is_of(ended, under_way_since, began):
    assert collection_behind(1.0, 2.0, ended, under_way_since) == began
