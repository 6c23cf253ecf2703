"""Causes that are planted in real runs, on real time, are named with their line or setting; healthy models are not."""

import copy
import gc
import inspect
import json
import pickle
import re
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_prof
from lightning_prof import ProfilerSuite, Report, StepTimer
from lightning_prof.analysis.findings import find
from lightning_prof.cli.main import main
from lightning_prof.collectors import cpu
from lightning_prof.hardware.threads import queued_seconds
from lightning_prof.report.findings import Change
from tests.toys import run_script, trainer

pytestmark = pytest.mark.slow
SECONDS = 2.5
TABLE = pickle.dumps([{"id": index, "tags": ["a"]} for index in range(8000)])


class Job(pl.LightningModule):
    """It trains for a set time, so that a cause has the same weight on any machine."""

    def __init__(self, extra=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256))
        self.extra = extra

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        if self.extra is not None:
            self.extra(self)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def rows(count=100_000):
    return DataLoader([torch.ones(64, 8)] * count, batch_size=None)


def fit(module, data=None, *callbacks, suite=None, seconds=SECONDS, **options):
    suite = suite or ProfilerSuite()
    trainer(suite, *callbacks, max_time={"seconds": seconds}, **options).fit(module, rows() if data is None else data)
    assert suite.report.warnings == []
    return suite.report


def marked_line(thing):
    lines, first = inspect.getsourcelines(thing)
    return next(number for number, line in enumerate(lines, first) if "# the cause" in line)


def the_finding(report, kind, thing):
    assert [(one.kind, one.place and one.place.line) for one in report.findings][:1] == [(kind, marked_line(thing))]
    assert [one.place for one in report.findings].count(report.findings[0].place) == 1
    return report.findings[0]


def loop_over_elements(module):
    total = 0
    for value in module.net[0].weight.detach().flatten()[:1500]:
        total += bool(value.abs().sqrt() > 0.1)  # the cause


def copies(module):
    module.copies = copy.deepcopy([module.net] + [module.net.state_dict() for _ in range(20)])  # the cause


def logs(module):
    module.log_dict({f"key{index}": 1.0 for index in range(40)})  # the cause


def scores(module, metric=torchmetrics.F1Score("multiclass", num_classes=64)):  # noqa: B008
    return [metric(torch.rand(64, 64), torch.arange(64)) for _ in range(12)]  # the cause


def sleeps(module):
    time.sleep(0.01)  # the cause


@pytest.mark.parametrize(
    ("extra", "says", "advises"),
    [
        (loop_over_elements, "computes in a Python loop", "whole tensors"),
        (copies, "copy.deepcopy", "Copy less"),
        (logs, "LightningModule.log_dict", "Log fewer"),
        (scores, "torchmetrics.", "update()"),
        (sleeps, "waits in time.sleep", "background"),
    ],
)
def test_a_hot_line(extra, says, advises):
    report = fit(Job(extra))
    finding = the_finding(report, "hot_line", extra)
    assert (finding.phase, says in finding.evidence, advises in finding.advice) == ("gradient/forward", True, True)
    in_forward = sum(line.seconds for line in report.lines if line.phase == "gradient/forward")
    assert finding.seconds_lost <= in_forward <= report.phases["gradient/forward"].steady_s + 1e-9
    assert find(Report.load("profile")) == report.findings


class OneProduct(Job):
    def training_step(self, batch):
        wide = self.net(batch).repeat(8, 1)
        return (wide @ wide.T @ wide).mean()


class Elementwise(Job):
    def training_step(self, batch):
        wide = self.net(batch).repeat(64, 1)
        return (torch.exp(wide * 0.1).tanh() / (1 + wide.abs())).logsumexp(-1).mean()


class Recurrent(Job):
    def training_step(self, batch):
        state = self.net(batch[:4])
        for _ in range(150):
            state = torch.tanh(state @ self.net[1].weight + state * 0.5)
        return state.mean()


@pytest.mark.parametrize("model", [OneProduct, Elementwise, Recurrent])
def test_a_models_own_arithmetic_is_healthy(model):
    report = fit(model())
    assert (report.findings, report.lines[0].kind) == ([], "arithmetic")


def test_on_a_device_a_line_that_may_wait_for_it_is_not_hot():
    report = fit(Job(sleeps))
    report.system.device, line = "cuda", report.lines[0]
    assert "may have had work queued" in find(report)[0].evidence
    line.waiting_s = line.python_s = 0.0  # as in `.item()`, which spins without the GIL
    assert find(report) == []


class Unpickles(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        tables = [pickle.loads(TABLE) for _ in range(8)]  # the cause
        return torch.full((64, 8), len(tables) / 8)


@pytest.fixture
def _small_heap():
    """Earlier tests leave so many objects that collecting them would be the larger cause."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_small_heap")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_line_in_the_dataset(options):
    report = fit(Job(), DataLoader(Unpickles(), batch_size=None, **options))
    assert "It computes" in the_finding(report, "input_bound", Unpickles).evidence
    line = next(line for line in report.lines if line.place == report.findings[0].place)
    assert (line.phase, line.where) == ("gradient/data", "worker" if options else "main")
    assert line.seconds <= report.phases["gradient/data"].steady_s


def test_a_line_in_a_spawned_worker_of_a_plain_script():
    source = """
        import time, torch

        class Remote(torch.utils.data.Dataset):
            def __len__(self):
                return 150

            def __getitem__(self, index):
                time.sleep(0.02)
                return torch.ones(4)

        if __name__ == "__main__":
            import lightning_prof

            layer = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(layer.parameters())
            with lightning_prof.profile(layer, optimizer):
                for batch in torch.utils.data.DataLoader(Remote(), num_workers=1, multiprocessing_context="spawn"):
                    layer(batch).sum().backward()
                    optimizer.step()
    """
    run_script(source)
    [finding] = [one for one in Report.load("profile").findings if one.kind == "input_bound"]
    assert (finding.place.line, "in a loader worker. It waits in time.sleep" in finding.evidence) == (9, True)
    assert finding.changes[0].setting == "num_workers"


@pytest.mark.usefixtures("_small_heap")
def test_persistent_workers_are_seen_by_a_later_fit():
    data = DataLoader(Unpickles(), batch_size=None, num_workers=1, persistent_workers=True)
    options = {"max_time": {"seconds": 1.5}, "limit_train_batches": 1000}
    with lightning_prof.profile(dirpath="first"):
        next(iter(data))
    trainer(suite := ProfilerSuite(), **options).fit(Job(), data)
    the_finding(suite.report, "input_bound", Unpickles)


def test_a_line_on_a_thread_that_training_waits_for():
    def download():
        time.sleep(0.01)  # the cause

    with ThreadPoolExecutor(1) as pool:
        report = fit(Job(lambda module: pool.submit(download).result()))
    assert "on a thread that training waits for" in the_finding(report, "hot_line", download).evidence


def fit_beside(work):
    """`work` runs on another thread, until the event that it is given is set."""
    is_done = threading.Event()
    (thread := threading.Thread(target=work, args=(is_done,))).start()
    try:
        return fit(Job(), seconds=4)
    finally:
        is_done.set()
        thread.join()


@pytest.mark.skipif(sys.platform != "linux", reason="threads' CPU times come from Linux")
def test_a_thread_that_hogs_the_gil(monkeypatch):
    monkeypatch.setattr(cpu, "queued_seconds", queued_seconds)  # or that time would be taken for waiting for the GIL

    def hog(is_done):
        while not is_done.is_set():
            sum(range(300_000))  # the cause

    report = fit_beside(hog)
    assert "GIL" in the_finding(report, "cpu_contention", hog).evidence


@pytest.mark.skipif(sys.platform != "linux", reason="threads' CPU times come from Linux")
def test_a_thread_is_not_blamed_for_the_gil_at_the_line_where_it_waits():

    def hog(is_done):
        while not is_done.is_set():
            began = time.perf_counter()
            while time.perf_counter() < began + 0.04:
                sum(range(300_000))  # the cause
            is_done.wait(1.5 * (time.perf_counter() - began))

    report = fit_beside(hog)
    assert report.samples.rival.place.line == marked_line(hog)


@pytest.mark.usefixtures("many_objects")
def test_a_collection_in_a_hook_is_one_finding():
    class Tidy(pl.Callback):
        def on_train_batch_end(self, *_):
            gc.collect()  # the cause

    report = fit(Job(), None, Tidy(), seconds=5)
    assert (len(report.findings), the_finding(report, "gc_pause", Tidy).advice[:24]) == (1, "Remove the gc.collect(),")


def test_a_slow_hook_and_slow_validation_name_their_lines():
    class Both(Job):
        def on_train_batch_end(self, *_):
            time.sleep(0.01)  # the cause

        def validation_step(self, batch):
            sleeps(self)

        def val_dataloader(self):
            return rows(5)

    report = fit(Both(), val_check_interval=10)
    the_finding(report, "slow_hook", Both)
    assert (report.findings[1].kind, report.findings[1].place.line) == ("validation_bound", marked_line(sleeps))


def test_the_line_that_grows_is_named_and_not_the_larger_one_beside_it():
    def grows(module):
        time.sleep(0.012)
        time.sleep(module.global_step * 0.00012)  # the cause

    report = fit(Job(grows), rows(160), seconds=60)
    assert {finding.kind: finding.place.line for finding in report.findings} == {
        "hot_line": marked_line(grows) - 1,
        "slowdown": marked_line(grows),
    }


def test_slow_data_preparation_is_part_of_start_up():
    class Data(pl.LightningDataModule):
        def prepare_data(self):
            time.sleep(2)  # the cause

        def train_dataloader(self):
            return rows(20)

    report = fit(Job(), Data(), seconds=60)
    assert (the_finding(report, "slow_startup", Data).phase, report.startup_s > 2) == ("startup/prepare_data", True)


def test_a_slow_sanity_check():
    class Checked(Job):
        def validation_step(self, batch):
            time.sleep(1.0 * self.trainer.sanity_checking)  # the cause

        def val_dataloader(self):
            return rows(2)

    finding = the_finding(fit(Checked(), rows(20), seconds=60, num_sanity_val_steps=2), "slow_startup", Checked)
    assert finding.changes == [Change("num_sanity_val_steps", 0)]


@pytest.mark.parametrize(
    ("hook", "phase"), [("on_validation_start", "startup/sanity_check"), ("on_save_checkpoint", "checkpoint")]
)
def test_one_long_collection_is_not_the_cost_of_the_phase_that_it_falls_in(hook, phase):
    class Finalized:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(1.5)  # as if the heap were large

    def sets_off_a_collection(self, *_):
        if not gc.isenabled():
            Finalized()
            gc.enable()
            return [{"list": []} for _ in range(2000)]

    class Collects(Job):
        def validation_step(self, batch):
            pass

        def val_dataloader(self):
            return rows(1)

    setattr(Collects, hook, sets_off_a_collection)
    gc.disable()
    try:
        report = fit(Collects(), rows(20), seconds=60, num_sanity_val_steps=1, enable_checkpointing=True)
    finally:
        gc.enable()
    [(where, seconds)] = report.samples.longest_collection.items()
    assert (where.startswith(phase), seconds >= 1.5, report.findings) == (True, True, [])


def test_a_dataset_among_the_hyperparameters():
    class Saves(Job):
        def __init__(self, rate, table):
            super().__init__()
            self.save_hyperparameters()  # the cause

    report = fit(Saves(0.1, list(range(120_000))), rows(20), seconds=60, logger=CSVLogger("logs"))
    assert "ignore=['table']" in the_finding(report, "slow_startup", Saves).advice


def test_an_error_in_prepare_data_leaves_no_thread_even_if_another_callback_fails_too():
    class Data(pl.LightningDataModule):
        def prepare_data(self):
            raise OSError("no network")

        def train_dataloader(self):
            return rows(1)

    class Fails(pl.Callback):
        def on_exception(self, *_):
            raise KeyError("alert")

    with pytest.raises(OSError, match="no network"):
        trainer(ProfilerSuite()).fit(Job(), Data())
    assert "lightning_prof sampler" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(KeyError):
        trainer(Fails(), ProfilerSuite()).fit(Job(), Data())
    for thread in threading.enumerate():
        if thread.name == "lightning_prof sampler":
            thread.join(30)
            assert not thread.is_alive()


class ChecksInside(Job):
    def training_step(self, batch):
        with torch.autograd.set_detect_anomaly(True):
            return super().training_step(batch)


@pytest.mark.parametrize(("module", "options"), [(Job, {"detect_anomaly": True}), (ChecksInside, {})])
def test_anomaly_detection(module, options):
    [finding] = fit(module(), **options).findings
    assert (finding.kind, finding.changes) == ("debug_setting", [Change("detect_anomaly", False)])


@pytest.mark.parametrize(
    ("name", "start", "stop"),
    [
        ("tracemalloc", lambda: tracemalloc.start(10), tracemalloc.stop),
        ("tracer", lambda: sys.settrace(lambda *_: None), lambda: sys.settrace(None)),
        ("profiler", lambda: sys.setprofile(lambda *_: None), lambda: sys.setprofile(None)),
    ],
)
def test_an_aid_that_slows_python_counts_only_where_python_takes_time(name, start, stop):
    start()
    try:
        report = fit(Job(), rows(1500), seconds=59)
    finally:
        stop()
    assert [change.setting for change in report.findings[0].changes] == [name]
    report.samples.python_s = 0.05
    assert "debug_setting" not in [finding.kind for finding in find(report)]


CONTENDED = """
    import os, subprocess, sys, torch
    os.sched_setaffinity(0, {{min(os.sched_getaffinity(0))}})
    from tests.analysis.test_causes import OneProduct, fit
    torch.set_num_threads({threads})
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range({hogs})]
    try:
        fit(OneProduct(), seconds=4)
    finally:
        for hog in hogs:
            hog.kill()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the affinity")
@pytest.mark.parametrize(
    ("threads", "hogs", "says", "changes"),
    [(8, 0, "8 threads on 1 CPU", [Change("torch_threads", 1)]), (1, 2, "ready to run but had no CPU", [])],
)
def test_contention_for_the_cpus(threads, hogs, says, changes):
    run_script(CONTENDED.format(threads=threads, hogs=hogs))
    [finding] = Report.load("profile").findings
    assert (finding.kind, says in finding.evidence, finding.changes) == ("cpu_contention", True, changes)


def test_a_plain_loops_lines_follow_time_that_is_filed_anew():
    """Only the end of the second loop shows that it is validation."""
    layer = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    with lightning_prof.profile(layer, optimizer, warmup_steps=0) as run:
        for _ in range(3):
            for batch in rows(5):
                layer(batch).sum().backward()
                optimizer.step()
            for _ in rows(2):
                time.sleep(0.2)  # the cause
    the_finding(run.report, "validation_bound", test_a_plain_loops_lines_follow_time_that_is_filed_anew)
    assert [line.phase for line in run.report.lines if line.call == "time.sleep"] == ["validation/forward"]


def test_a_slow_line_before_an_unmodified_script_trains():
    Path("job.py").write_text(
        "import time, torch\n"
        "time.sleep(6)\n"
        "layer = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(layer.parameters())\n"
        "for _ in range(5):\n"
        "    layer(torch.ones(2)).backward()\n"
        "    optimizer.step()\n"
    )
    run_script("from lightning_prof.cli.main import main; main(['run', 'job.py'])")
    [finding] = Report.load("profile").findings
    assert (finding.kind, finding.place.line, finding.place.function) == ("slow_startup", 2, "<module>")


def test_the_sampler_can_be_turned_off():
    seen = set()

    def look(module):
        seen.update(thread.name for thread in threading.enumerate())
        seen.add(sys.getswitchinterval())
        sleeps(module)

    report = fit(Job(look), suite=StepTimer(sample_stacks=False), seconds=1)
    assert (report.lines, report.samples, report.unmeasured["lines"]) == ([], None, "sample_stacks is off")
    assert ("lightning_prof sampler" in seen, [one for one in seen if isinstance(one, float)]) == (False, [0.005])
    assert main(["report", "profile", "--speedscope", "stacks.json"]) == 2


def test_a_line_that_is_listed_twice_shows_each_phase(capsys):
    def load():
        time.sleep(0.01)

    def twice(module):
        load()
        with lightning_prof.phase("augment"):
            load()

    fit(Job(twice), seconds=60, max_steps=50)
    listed = re.findall(r"time.sleep\(0.01\) +· (\S+)", capsys.readouterr().out)
    assert sorted(listed) == ["gradient/forward", "gradient/forward/augment"]


@pytest.mark.page
def test_lines_on_the_console_the_page_and_for_speedscope(capsys):
    def odd(module):
        time.sleep(0.01 * len("<b>[red]") / 8)  # the cause

    report, source = fit(Job(odd), seconds=60, max_steps=200), 'time.sleep(0.01 * len("<b>[red]") / 8)'
    assert capsys.readouterr().out.count(source[:30]) == 2  # under the finding, and in the table
    page = Path("profile/report.html").read_text()
    assert ("<b>[red]" in page, page.count("&lt;b&gt;[red]"), "<title>time.sleep: " in page) == (False, 2, True)

    assert main(["report", "profile", "--speedscope", "profile/report.json"]) == 2
    assert main(["report", "profile", "--speedscope", "out/stacks.json"]) == 0
    exported = json.loads(Path("out/stacks.json").read_text())
    [profile], frames = exported["profiles"], exported["shared"]["frames"]
    assert profile["weights"] == sorted(profile["weights"], reverse=True)
    # On a busy machine backward can outweigh the sleep, so the sleep's stack is looked up.
    stacks = [[frames[index] for index in sample] for sample in profile["samples"]]
    position = [stack[-1]["name"] for stack in stacks].index("time.sleep")
    stack, weight = stacks[position], profile["weights"][position]
    assert [frame["name"] for frame in stack[:2]] == ["gradient", "forward"]
    assert (stack[-2]["file"], stack[-2]["line"]) == (__file__, marked_line(odd))
    slept = next(line for line in report.lines if line.place.line == marked_line(odd))
    assert weight == pytest.approx(slept.seconds, rel=0.05)


NAMES = [f"record{index}" for index in range(200_000)]


def searches_in_a_loop(module):
    kept = []
    for name in ("a", "b", "c"):
        if name not in NAMES:  # the cause
            kept.append(name)


def searches_and_adds_to_a_set(module):
    kept = set()
    for name in ("a", "b", "c"):
        if name not in NAMES:  # the cause
            kept.add(name)


def searches_before_a_tensor(module):
    is_known = "a" in NAMES or "b" in NAMES  # the cause
    return torch.full((2,), is_known)


@pytest.mark.parametrize("extra", [searches_in_a_loop, searches_and_adds_to_a_set, searches_before_a_tensor])
def test_a_search_is_named_although_a_thread_is_never_seen_inside_one(extra):
    assert "make it a set" in the_finding(fit(Job(extra)), "hot_line", extra).advice
