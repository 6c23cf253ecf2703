"""A sample ends up in the phase that its time does, however the sampler's thread and training take turns."""

import time

import pytest

from lightning_prof import phase
from lightning_prof._errors import Guard
from lightning_prof.collectors.lines.collector import Lines
from lightning_prof.recording.bookmark import Bookmark
from lightning_prof.sampler.thread import Locator, Sample, Sampler
from lightning_prof.sampler.ticks import Alarm
from tests.collectors.test_alone import Bench
from tests.toys import ms, spend


@pytest.fixture
def in_a_step(clock):
    """The sampler's thread is not started, so that each test takes its samples when it chooses."""
    bench = Bench()
    sampler = Sampler(bench.guard)
    with bench.running(Lines(bench.timeline, sampler, tuple, {})):
        bench.timeline.begin_step()
        yield bench, sampler


def keep(sampler, reading):
    sampler.samples.append(Sample(sampler.stack(), 0.01, "main", None, sampler.locator.moment(reading)))


def sampled(report):
    return [(stack.phase, stack.seconds) for stack in report.samples.stacks]


def test_time_that_is_filed_anew_just_after_a_sample_was_read(in_a_step):
    bench, sampler = in_a_step
    began = Bookmark(bench.timeline.recorder)
    with phase("gradient/forward"):
        spend(10)
        reading = sampler.locator.read()
    began.refile("gradient", "validation")
    keep(sampler, reading)
    bench.timeline.end_step()
    assert sampled(bench.report()) == [("validation/forward", ms(10))]


def test_a_report_that_is_saved_in_the_middle_of_a_step(in_a_step):
    bench, sampler = in_a_step
    began = Bookmark(bench.timeline.recorder)
    with phase("gradient/forward"):
        spend(10)
        keep(sampler, sampler.locator.read())
        assert sampled(bench.report()) == [("gradient/forward", ms(10))]
    began.refile("gradient", "validation")
    bench.timeline.end_step()
    assert sampled(bench.report()) == [("validation/forward", ms(10))]


def test_a_sample_that_was_awaited_as_the_run_began_is_not_of_start_up():
    sampler, of_the_run = Sampler(Guard()), Locator(tuple, lambda _: "in the run")

    class RunBeginsMeanwhile(Alarm):
        def wait_until(self, *arguments, **options):
            sampler.locator = of_the_run
            return super().wait_until(*arguments, **options)

    sampler._alarm = RunBeginsMeanwhile()
    sampler.start()
    while not sampler.samples and not sampler.guard.warnings:
        time.sleep(0.01)
    sampler.stop()
    assert sampler.samples[0].moment == "in the run"
