"""Faults in profiling: each gives one warning, and the same weights to the bit."""

import copy
import dataclasses
import errno
import gc
import os
import pickle
import shutil
import sys
import threading
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_prof import CallGraph, NVTXWindow, ProfilerSuite, Report, TraceCapture, _storage, phase
from lightning_prof._threads import own_threads
from lightning_prof.collectors.base import Collector
from lightning_prof.recording.marks import this_thread
from tests.processes import run_script
from tests.toys import Rows, Toy, loader, one_warning, own_ms, profile, toy_ms, trainer, weights

pytestmark = [pytest.mark.real_sampler, pytest.mark.usefixtures("clock")]


def survives(*callbacks, **options):
    trainer(limit_val_batches=0).fit(bare := Toy(), loader())
    report = profile(module := Toy(), *callbacks, **options)
    assert torch.equal(weights(module), weights(bare))
    assert report.steps.count == 10
    return report


def test_the_folder_is_removed():
    with one_warning("was removed during the run"):
        report = survives(LambdaCallback(on_train_epoch_end=lambda *_: shutil.rmtree("profile")))
    assert Report.load("profile").steps == report.steps


@pytest.mark.page
@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_the_folder_is_read_only_or_full(code, monkeypatch, capsys):
    def failing(path, mode):
        Path(path).write_bytes(b"{ half a")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(_storage, "open", failing, raising=False)  # permissions would not stop root
    with one_warning(os.strerror(code)):
        assert survives(TraceCapture(), CallGraph()).artifacts == []
    assert [path for path in Path("profile").rglob("*") if path.is_file()] == []
    assert "fit finished" in capsys.readouterr().out


@pytest.mark.parametrize("dirpath", ["file/below", "nosuchprotocol://bucket"])
def test_the_folder_cannot_be_made(dirpath):
    Path("file").touch()
    with one_warning("writing to"):
        survives(suite=ProfilerSuite(dirpath=dirpath))


def test_a_logger_that_raises():
    class Refusing(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("the server is gone")

    working = CSVLogger("working")
    with one_warning("sending metrics to Refusing failed"):
        survives(logger=[Refusing("logs"), working], log_every_n_steps=2)
    assert Path(working.log_dir, "metrics.csv").read_text().count("\n") == 6


@pytest.mark.parametrize(
    "count", [lambda batch: batch["size"], lambda batch: "two", lambda batch: -1, lambda batch: float("nan")]
)
def test_a_batch_size_fn_that_fails(count):
    with one_warning("batch_size_fn failed"):
        report = survives(suite=ProfilerSuite(batch_size_fn=count))
    assert (report.steps.samples_per_s, report.unmeasured["steps.samples_per_s"]) == (None, "batch_size_fn failed")


def test_warnings_turned_into_errors_do_not_end_the_run(caplog):
    escalate = LambdaCallback(on_train_start=lambda *_: warnings.filterwarnings("error", "lightning_prof"))
    survives(escalate, suite=ProfilerSuite(tokens_fn=lambda batch: 1 / 0))
    assert caplog.text.count("tokens_fn failed") == 1


@dataclasses.dataclass
class Record:
    text: str


def test_odd_batches():
    class Indifferent(Toy):
        def loss(self, batch):
            return super().loss(torch.ones(2, 4))

    endless = []
    endless.append(endless)
    batches = [
        {"a": None},
        Record("a"),
        "text",
        None,
        [torch.ones(2), torch.ones(3)],
        5,
        {},
        endless,
        iter(()),
        torch.tensor(1),
    ]
    trainer(limit_val_batches=0).fit(bare := Indifferent(), DataLoader(batches, None, collate_fn=lambda item: item))
    report = profile(module := Indifferent(), train=DataLoader(batches, None, collate_fn=lambda item: item))
    assert torch.equal(weights(module), weights(bare))
    assert (report.steps.count, report.warnings) == (10, [])


class MarkedRows(Rows):
    @phase("decode")
    def __getitem__(self, index):
        assert this_thread.recorder is None
        return super().__getitem__(index)


def test_phases_in_forked_workers():
    report = profile(train=DataLoader(MarkedRows(8), 2, num_workers=1, multiprocessing_context="fork"), max_epochs=2)
    assert (report.steps.count, report.warnings) == (8, [])
    assert not [path for path in report.phases if "decode" in path]


def test_a_trainer_inside_another():
    inner = []
    nested = LambdaCallback(
        on_train_epoch_end=lambda *_: inner.append(profile(suite=ProfilerSuite(dirpath="in", warmup_steps=0)))
    )
    outer = survives(nested)
    assert own_ms(inner[0]) == toy_ms(10)
    assert own_ms(outer) == toy_ms(10) | {"hooks/LambdaCallback.on_train_epoch_end": 315}


def test_two_trainers_on_two_threads():
    together, suites = threading.Barrier(2, timeout=60), [ProfilerSuite(dirpath=name) for name in "ab"]

    class Meeting(Toy):
        def training_step(self, batch, batch_idx):
            with phase(threading.current_thread().name):
                together.wait()
            return self.loss(batch)

    threads = [
        threading.Thread(target=profile, args=[Meeting()], kwargs={"suite": suite}, name=suite.dirpath)
        for suite in suites
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [[path for path in suite.report.phases if path.startswith("gradient/forward/")] for suite in suites] == [
        ["gradient/forward/a"],
        ["gradient/forward/b"],
    ]


def test_a_callback_reused_copied_and_pickled_even_in_the_middle_of_a_run():
    suite, copies = ProfilerSuite(warmup_steps=0), []

    def take_copies(fitter, module):
        copies.extend([copy.deepcopy(suite), copy.copy(suite), pickle.loads(pickle.dumps(suite))])

    first = survives(LambdaCallback(on_train_epoch_end=take_copies), suite=suite)
    assert [own_ms(survives(suite=one)) for one in copies] == [toy_ms(10)] * 3
    assert suite.report is first
    assert own_ms(survives(suite=suite)) == toy_ms(10)


class PicklingItsTrainer(Toy):
    def on_train_batch_end(self, *_):
        self.pickled = pickle.dumps(
            (self.trainer.profiler, self.trainer.callbacks, self.trainer.loggers, self.trainer.strategy)
        )


def test_what_a_spawned_loader_worker_may_be_sent_can_be_pickled():
    profile(
        module := PicklingItsTrainer(), suite=ProfilerSuite(count_flops=True), logger=CSVLogger("logs"), max_steps=2
    )
    assert type(pickle.loads(module.pickled)[0]).__name__ == "PassThroughProfiler"


@pytest.mark.page
def test_a_remote_folder(tmp_path):
    root = f"memory://{tmp_path.name}"
    for _ in range(2):
        report = survives(TraceCapture(), default_root_dir=root)
    assert (Report.load(f"{root}/profile"), report.warnings) == (report, [])
    moved = _storage.Folder(f"{root}/profile/previous/1")
    assert moved.names() == ["report-files", "report.html", "report.json"]
    assert all(moved.is_file(artifact.path) for artifact in report.artifacts)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_behind(fails):
    def everything():
        captures = [kind(start_step=3, num_steps=-1) for kind in (TraceCapture, NVTXWindow, CallGraph)]
        return ProfilerSuite(count_flops=True, measure_phases=True, methods={"loss": "loss"}), *captures

    def state():
        patched = (
            module,
            fitter.strategy,
            fitter.fit_loop,
            fitter.fit_loop.epoch_loop,
            fitter.fit_loop.epoch_loop.val_loop,
            fitter.logger,
        )
        methods = [name for owner in patched for name in vars(owner) if callable(getattr(type(owner), name, None))]
        hooks = (
            sys.getprofile(),
            torch.autograd.profiler._enable_profiler,
            torch._C._len_torch_dispatch_stack(),
            list(gc.callbacks),
        )
        gc.collect()
        collectors = sum(issubclass(type(one), Collector) for one in gc.get_objects())
        return methods, hooks, collectors, fitter.profiler, own_threads(), psutil.Process().num_fds()

    trainer(*everything(), limit_val_batches=0).fit(Toy(), loader())  # torch opens some things once, for good
    stop = LambdaCallback(on_after_backward=lambda running, _: fails and running.global_step == 5 and 1 / 0)
    module, fitter = Toy(), trainer(*(callbacks := everything()), stop, logger=CSVLogger("logs"), limit_val_batches=0)
    before = state()
    try:
        fitter.fit(module, loader())
    except ZeroDivisionError:
        assert fails
    assert state() == before
    assert callbacks[0].report.status == ("failed" if fails else "finished")


@pytest.mark.slow
def test_kill_9_leaves_a_readable_report_or_none():
    script = """
        import os, signal, time
        from lightning_prof import ProfilerSuite
        from lightning_prof.engine import background
        from tests.toys import Toy, loader, trainer

        background.SAVE_EVERY_S = background.PAUSE_S = 0
        for run in range(12):
            if (child := os.fork()) == 0:
                trainer(ProfilerSuite(dirpath=str(run)), max_epochs=10_000, limit_val_batches=0).fit(Toy(), loader())
            while not os.path.exists(f"{run}/report.json"):
                time.sleep(0.001)
            time.sleep(0.017 * run)
            os.kill(child, signal.SIGKILL)
            os.wait()
    """
    run_script(script)
    assert [Report.load(str(run)).status for run in range(12)] == ["running"] * 12
