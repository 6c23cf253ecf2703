"""What a step costs, counted in Python calls. Times are in benchmarks/overhead.py."""

import sys
from statistics import median

import lightning.pytorch as pl
import pytest

from lightning_prof import CallGraph, ProfilerSuite, TraceCapture
from tests.toys import Toy, loader, profiler_warnings, trainer


def calls_in_a_step(*callbacks, **options):
    counts = []

    def count(frame, event, argument):
        counts[-1] += event == "call"

    class Counted(Toy):
        def training_step(self, batch, batch_idx):
            counts.append(0)
            sys.setprofile(count if 100 <= batch_idx < 120 else None)
            return self.loss(batch)

    with profiler_warnings():
        trainer(*callbacks, limit_val_batches=0, **options).fit(Counted(), loader(121))
    return median(counts[100:120])


def test_the_suite_makes_fewer_calls_than_lightnings_idle_profiler():
    assert calls_in_a_step(ProfilerSuite()) < calls_in_a_step() < calls_in_a_step(pl.Callback())


@pytest.mark.parametrize("window", [{"start_step": 1000}, {"start_step": 0}, {"epoch": 5}])
@pytest.mark.parametrize("kind", [TraceCapture, CallGraph])
def test_a_window_makes_no_call_before_or_after_its_steps(kind, window):
    assert calls_in_a_step(ProfilerSuite(), kind(**window)) == calls_in_a_step(ProfilerSuite())
