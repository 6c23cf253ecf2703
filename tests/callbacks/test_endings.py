"""Runs that end early, and reports of runs that have not ended."""

import os
import signal
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_prof import ProfilerSuite, Report, phase
from tests.processes import run_script
from tests.toys import LIGHTNING, Toy, assert_sound, loader, ms, profile, spend, trainer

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
        assert (Report.load("profile").status, Report.load("profile").steps.count) == ("running", 0)
        for _ in range(61):
            with phase("rollout"):
                spend(1000)
        seen.append(saved_report(lambda report: report.steps.count))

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


def test_the_folder_describes_this_run_from_set_up_on():
    seen = []

    class Slow(Toy):
        def setup(self, stage):
            seen.append(Report.load("profile"))

        def validation_step(self, batch, batch_idx):
            if self.trainer.sanity_checking:
                spend(61_000)
                seen.append(saved_report(lambda report: report.startup_s > 60))

    earlier = profile()
    profile(Slow(), val=loader(1), num_sanity_val_steps=1)
    assert [(report.status, report.steps.count) for report in seen] == [("running", 0)] * 2
    assert Report.load("profile/previous/1") == earlier


@pytest.mark.parametrize("hook", ["setup", "configure_optimizers", "on_fit_start", "on_train_start", "training_step"])
def test_an_earlier_callback_whose_on_exception_raises(hook):
    module, alerts = Toy(), LambdaCallback(on_exception=lambda *_: [][0])
    setattr(module, hook, lambda *_, **__: 1 / 0)
    with pytest.raises(IndexError):
        trainer(alerts, ProfilerSuite(), limit_val_batches=0).fit(module, loader())
    assert (Report.load("profile").status, Report.load("profile").error.type) == ("failed", "ZeroDivisionError")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "hook"), [("ddp_fork", "setup"), ("ddp_fork", "backward"), ("ddp_spawn", "backward")]
)
def test_an_error_in_a_child_process(strategy, hook):
    script = f"""
        from lightning_prof import ProfilerSuite
        from tests.toys import Toy, loader, trainer

        class Failing(Toy):
            def {hook}(self, *args, **kwargs):
                raise ValueError("bad batch")

        if __name__ == "__main__":
            trainer(ProfilerSuite(), strategy="{strategy}", devices=2, limit_val_batches=0).fit(Failing(), loader())
    """
    profile()
    run_script(script, status=None)
    assert (Report.load("profile").status, Report.load("profile").error.message) == ("failed", "bad batch")
    assert Report.load("profile/report.json").error.message == "bad batch"


def test_fits_inside_a_fit_get_folders_of_their_own():
    probing = LambdaCallback(on_train_epoch_end=lambda *_: profile(train=loader(3)))
    for _ in range(2):
        profile(Toy(), probing, max_epochs=2)
    counts = {str(path.parent): Report.load(path).steps.count for path in Path("profile").rglob("report.json")}
    runs = {"": 20, "/report-inner/1": 3, "/report-inner/2": 3}
    assert counts == {
        f"{top}{name}": steps for top in ("profile", "profile/previous/1") for name, steps in runs.items()
    }


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    ("error", "message", "is_out_of_memory"),
    [
        (ValueError("bad: batch\nof 3"), "bad: batch\nof 3", False),
        (RuntimeError("CUDA out of memory"), "CUDA out of memory", True),
        (SyntaxError("no colon", ("a.py", 1, 1, "if")), "no colon (a.py, line 1)", False),
        (Unprintable(), "", False),
        (OSError("401 from https://me:hunter2@host/?api_key=abc"), "401 from https://me:***@host/?api_key=***", False),
    ],
)
def test_an_errors_message(error, message, is_out_of_memory):
    def fail():
        error.__notes__ = ["in shard 3"]
        raise error

    failure = fit_until(fail, type(error))[0].error
    assert (failure.message, failure.out_of_memory) == (message, is_out_of_memory)
