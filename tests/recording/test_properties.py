"""Seeded property tests of the recorder, and its bounds."""

import gc
import random
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_prof._errors import Guard
from lightning_prof.collectors.memory.peaks import Readings
from lightning_prof.collectors.times import summarize
from lightning_prof.recording.ledger import Ledger, Span
from lightning_prof.recording.marks import Mark, clean_name, this_thread
from lightning_prof.recording.recorder import Listener, Recorder
from lightning_prof.recording.statistics import Distribution
from lightning_prof.recording.tree import PhaseTree
from lightning_prof.report.reading import parse_report
from lightning_prof.report.schema import to_json
from tests.toys import Clock, assert_sound

names = st.one_of(
    st.sampled_from(["a", "a/b", "rollout", "gradient/ema", "warmup"]), st.text(min_size=1).map(lambda text: f"x{text}")
)
actions = st.sampled_from(["gradient", "gradient/forward", "validation", "checkpoint", "hooks/A.hook", "logging/B"])
operations = st.one_of(
    st.tuples(st.sampled_from(["enter", "leave", "push", "push deep"]), names.map(clean_name)),
    st.tuples(st.sampled_from(["start", "stop"]), actions),
    st.tuples(st.sampled_from(["pop", "gap", "step", "warmup", "captured", "epoch"]), st.none()),
)


class Depth(Listener):
    depth = 0

    def entered(self, node):
        self.depth += 1

    def left(self, node):
        self.depth -= 1
        assert self.depth >= 0


def play(sequence, recorder, clock):
    marks, epoch = {}, 0
    outer, this_thread.recorder = this_thread.recorder, recorder
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, ((operation, name), milliseconds) in enumerate(sequence):
            clock.spend(milliseconds)
            if name is not None:
                kind = {"automatic": operation in ("start", "stop"), "pushed": operation.startswith("push")}
                mark = marks.setdefault((name, *kind.values()), Mark(name, **kind))
                for _ in range(70 if operation == "push deep" else 1):
                    mark.__exit__(None, None, None) if operation in ("leave", "stop") else mark.__enter__()
            elif operation == "pop":
                recorder.pop()
            else:
                epoch += operation == "epoch"
                step = None if operation in ("gap", "epoch") else number
                recorder.cut(Span(step, step, epoch, operation == "warmup", operation == "captured", samples=2))
        this_thread.recorder = outer
        assert_sound(summarize(recorder, None, running=True))
        recorder.close_all(failed=False)
    recorder.cut(Span())
    return summarize(recorder, None, running=False)


# Played three times over, so that marks meet the frames that they made.
sequences = st.lists(st.tuples(operations, st.integers(0, 50)), max_size=60).map(lambda steps: 3 * steps)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(sequences)
def test_a_listener_changes_no_figure(sequence):
    followed, alone = Recorder(Clock(), Guard()), Recorder(Clock(), Guard())
    followed.listen(Listener())
    assert play(sequence, followed, followed.clock) == play(sequence, alone, alone.clock)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(sequences)
def test_any_sequence_keeps_the_partition_and_survives_saving(sequence):
    recorder = Recorder(clock := Clock(), Guard())
    recorder.listen(ranges := Depth())
    report = play(sequence, recorder, clock)
    assert sum(recorder.ledger.totals()) == pytest.approx(clock.now)
    assert (ranges.depth, recorder.listeners, recorder.current.path) == (0, (ranges,), "other")
    assert_sound(report)
    assert parse_report(to_json(report), "saved") == report


@pytest.mark.parametrize("count", [1, 2, 100, 2048, 100_000])
def test_percentiles_are_within_a_percent(count):
    values = np.random.default_rng(count).lognormal(-5, 1, count)
    distribution = Distribution()
    for start in range(0, count, 50):
        distribution.extend(values[start : start + 50].tolist())
    expected = np.percentile(values, [50, 90, 99])
    assert distribution.percentiles(50, 90, 99) == pytest.approx(expected, rel=0.01 if count > 2048 else 1e-9)


def test_a_history_stays_short_and_even():
    history = Readings()
    for step in range(0, 1_000_000, 64):
        history.add((step, step))
    gaps = np.diff([point[0] for point in history.points])
    assert 100 < len(history.points) <= 256
    assert gaps.max() < 1_000_000 / 40
    assert history.points[-1][0] == step


@pytest.mark.slow
def test_memory_and_report_size_do_not_grow_with_the_run():
    clock, rng, forward = Clock(), random.Random(0), Mark("gradient/forward", automatic=True)
    tracemalloc.start()
    try:
        recorder, sizes = Recorder(clock, Guard()), []
        for step in range(8 * 24_000):
            recorder.enter(forward)
            clock.spend(rng.uniform(1, 9))
            recorder.leave(forward)
            recorder.cut(Span(step, step, step // 10, completes_epoch=step % 10 == 9, samples=2))
            if step + 1 in (24_000, 8 * 24_000):
                report_bytes = len(to_json(summarize(recorder, None, running=True)))
                # Python's free lists hold what the summary dropped, more or less of it as earlier tests left them.
                gc.collect()
                sizes.append((tracemalloc.get_traced_memory()[0], report_bytes))
    finally:
        tracemalloc.stop()
    assert sizes[1] == pytest.approx(sizes[0], rel=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_tiny_rounds_that_are_summed_together_give_what_each_alone_does(seed):
    chance, tree = random.Random(seed), PhaseTree("fit", Guard())
    one_by_one, in_batches = Ledger(tree), Ledger(tree)
    for number in range(6000):
        row = [0.0] * len(tree.nodes)
        row[tree.by_path["gradient"].index] = chance.randrange(1, 9)
        row[tree.by_path["rollout"].index] = chance.choice([0, 1, 2])
        step, captured = chance.choice([number, number, None]), chance.random() < 0.002
        for ledger in (one_by_one, in_batches):
            ledger.add(Span(step, epoch=number // 700, captured=captured, samples=3, ends_run=number == 5999), row)
        one_by_one.summed()
        if chance.random() < 0.01 or number == 5999:
            rounds = [ledger.summed().rounds for ledger in (one_by_one, in_batches)]
            assert rounds[0].mean(one_by_one.totals()) == rounds[1].mean(in_batches.totals())
            assert (rounds[0].begun, rounds[0].began) == (rounds[1].begun, rounds[1].began)
            assert rounds[0].blocks.stretches() == rounds[1].blocks.stretches()
    assert in_batches.rounds.blocks.length >= 8
