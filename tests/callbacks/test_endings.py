"""Runs that end early, and reports of runs that have not ended."""

import os
import signal
import time
from contextlib import nullcontext

import pytest

from lightning_prof import ProfilerSuite, Report, phase
from tests.toys import LIGHTNING, Toy, assert_sound, loader, ms, spend, trainer

pytestmark = pytest.mark.usefixtures("clock")


class Ending(Toy):
    def __init__(self, end):
        super().__init__()
        self.end = end

    def training_step(self, batch, batch_idx):
        if batch_idx == 6:
            with phase("risky"):
                self.end()
        return self.loss(batch)


def fit_until(end, raises):
    suite = ProfilerSuite()
    fitter = trainer(suite, limit_val_batches=0)
    own_profiler, on_interrupt = fitter.profiler, signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(raises) if raises else nullcontext() as caught:
            fitter.fit(Ending(end), loader())
    finally:
        signal.signal(signal.SIGINT, on_interrupt)  # Lightning ignores Ctrl-C after the first
    assert fitter.profiler is own_profiler
    assert Report.load("profile") == suite.report
    assert_sound(suite.report)
    return suite.report, caught and caught.value


def test_an_error(capsys):
    error = KeyError("[bold]no such key")

    def fail():
        raise error

    report, raised = fit_until(fail, KeyError)
    assert raised is error
    assert (report.status, report.steps.count, report.steps.max_s) == ("failed", 6, ms(31.5))
    assert (report.error.type, report.error.step, report.error.phase) == ("KeyError", 6, "gradient/forward/risky")
    assert "[bold]no" in capsys.readouterr().out


def test_ctrl_c():
    def interrupt():
        raise KeyboardInterrupt

    report, _ = fit_until(interrupt, SystemExit if LIGHTNING >= (2, 4) else None)  # older ones swallow it
    assert (report.status, report.steps.count) == ("interrupted", 6)


def test_sigterm():
    report, raised = fit_until(lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit)
    assert type(raised).__name__ == "SIGTERMException"
    assert (report.status, report.steps.count) == ("interrupted", 7)


def test_an_error_in_the_sanity_check():
    class Insane(Toy):
        def validation_step(self, batch, batch_idx):
            raise RuntimeError("bad shape")

    suite = ProfilerSuite()
    with pytest.raises(RuntimeError, match="bad shape"):
        trainer(suite, num_sanity_val_steps=1).fit(Insane(), loader(), loader())
    assert (suite.report.status, suite.report.steps.count, suite.report.startup_s) == ("failed", 0, ms(3))


def test_an_error_before_setup():
    class Unprepared(Toy):
        def prepare_data(self):
            raise FileNotFoundError("no data")

    suite = ProfilerSuite()
    with pytest.raises(FileNotFoundError, match="no data"):
        trainer(suite).fit(Unprepared(), loader())
    assert suite.report is None


def saved_report(when):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if os.path.exists("profile/report.json") and when(report := Report.load("profile")):
            return report
        time.sleep(0.01)
    raise AssertionError("the report was not saved")


def test_the_report_is_saved_once_a_minute():
    seen = []

    def a_long_rollout():
        assert not os.path.exists("profile/report.json")
        for _ in range(61):
            with phase("rollout"):
                spend(1000)
        seen.append(saved_report(lambda report: True))

    trainer(ProfilerSuite(), limit_val_batches=0).fit(Ending(a_long_rollout), loader())
    assert (seen[0].status, seen[0].steps.count, seen[0].hang) == ("running", 6, None)
    assert seen[0].phases["rollout"].total_s >= 59
    assert_sound(seen[0])
    assert Report.load("profile").status == "finished"


def test_a_hang_is_saved_with_where_it_hangs():
    seen = []

    def hang():
        spend(8000)
        seen.append(saved_report(lambda report: report.hang))

    trainer(ProfilerSuite(), limit_val_batches=0).fit(Ending(hang), loader())
    stuck = seen[0].hang
    assert (stuck.step, stuck.phase, stuck.seconds, stuck.place.file) == (
        6,
        "gradient/forward/risky",
        ms(8000),
        __file__,
    )
    assert "hang" in [place.function for place in stuck.stack]
    assert Report.load("profile").hang is None
