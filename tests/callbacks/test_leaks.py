"""A leak is named by its owner and its line, in a Trainer and in a plain loop. Healthy runs have no finding."""

import functools
import gc
import linecache
import sys
import textwrap
import time
import weakref
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_prof
from lightning_prof import MemoryAudit, Report
from lightning_prof.collectors.memory.places import Variable, line_that_adds
from lightning_prof.report.findings import Change
from tests.callbacks.test_memory import MB, each_step, fresh_block
from tests.processes import python, run_script
from tests.toys import Toy, loader, profile, trainer

pytestmark = pytest.mark.usefixtures("clock")
KEPT = []


@pytest.fixture(autouse=True)
def _no_garbage_of_earlier_tests_is_freed_meanwhile():
    KEPT.clear()
    gc.collect()


def scores():
    return fresh_block(2 * MB).view(torch.float32)


def leaks(report):
    assert report.warnings == []
    return [finding for finding in report.findings if finding.kind == "memory_leak"]


def is_at_culprit(finding):
    return linecache.getline(finding.place.file, finding.place.line).rstrip().endswith("# culprit")


def in_a_trainer(action, train=None, epochs=1):
    return profile(Toy(), each_step(action), train=train or loader(60), max_epochs=epochs)


def in_a_plain_loop(action, train=None, epochs=1):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with lightning_prof.profile(model, optimizer) as run:
        for _ in range(epochs):
            for step, batch in enumerate(train or loader(60)):
                model(batch).sum().backward()
                optimizer.step()
                action(step)
    return run.report


in_both_loops = pytest.mark.parametrize("loop", [in_a_trainer, in_a_plain_loop])


class Everything(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", [])

    def update(self, values):
        self.seen.append(values)

    def compute(self):
        return len(self.seen)


class Tracks(pl.Callback):
    def __init__(self, resets):
        self.resets, self.score = resets, Everything()

    def on_train_batch_end(self, *_):
        self.score.update(scores())  # culprit

    def on_train_epoch_end(self, *_):
        if self.resets:
            self.score.reset()


def test_a_metric_that_is_never_reset():
    [finding] = leaks(profile(Toy(), Tracks(resets=False), train=loader(20), max_epochs=3))
    assert "Tracks.score: 60 tensors, 120 MB." in finding.evidence
    assert finding.advice.startswith("Call Tracks.score.reset()")
    assert is_at_culprit(finding)


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_metric_that_is_reset_is_no_leak(epochs):
    assert leaks(profile(Toy(), Tracks(resets=True), train=loader(60), max_epochs=epochs)) == []


@pytest.mark.slow
@in_both_loops
@pytest.mark.parametrize("epochs", [3, 4, 10])
def test_a_leak_that_comes_once_an_epoch(loop, epochs):
    copies = []

    def keep(step):
        if step % 10 == 2:
            copies.append(fresh_block(40 * MB))  # culprit

    report = loop(keep, loader(10), epochs)
    [finding] = leaks(report)
    assert report.memory.growth_bytes_per_step == pytest.approx(4 * MB, rel=0.15)  # not every step is read
    assert is_at_culprit(finding)


@in_both_loops
def test_growth_over_a_few_epochs_needs_an_owner(loop):
    def keep(step):
        if step % 10 == 2:
            unseen[step] = fresh_block(40 * MB)

    unseen = np.empty(30, object)  # it does not show its items to the garbage collector
    assert leaks(loop(keep, loader(10), 3)) == []


def test_a_module_inside_a_callback():
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = []

        def forward(self):
            self.features.append(scores())  # culprit

    class Probing(pl.Callback):
        def __init__(self):
            self.heads = nn.ModuleDict({"linear": Probe()})

        def on_train_batch_end(self, *_):
            self.heads["linear"]()

    [finding] = leaks(profile(Toy(), Probing(), train=loader(60)))
    assert "Probing.heads.linear.features: 60 tensors" in finding.evidence
    assert is_at_culprit(finding)


@in_both_loops
def test_a_global(loop):
    def keep(step):
        KEPT.append(scores())  # culprit

    report = loop(keep)
    [finding], [holder] = leaks(report), report.memory.growing
    assert (holder.name, holder.kind, holder.tensors) == (f"{__name__}.KEPT", "global", 60)
    assert is_at_culprit(finding)


@in_both_loops
def test_a_list_that_a_function_closes_over(loop):
    collected = []

    def keep(step):
        collected.append(scores())  # culprit

    [finding] = leaks(loop(keep))
    assert "collected" in finding.evidence
    assert is_at_culprit(finding)


@pytest.mark.slow
def test_a_local_of_a_scripts_main():
    script = """
    import sys
    import torch

    def main():
        model, outputs = torch.nn.Linear(4, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for batch in torch.utils.data.DataLoader(torch.ones(100, 4)):
            model(batch).sum().backward()
            optimizer.step()
            outputs.append(torch.ones(2**19))  # culprit
        assert "matplotlib" not in sys.modules

    main()
    """
    Path("job.py").write_text(textwrap.dedent(script))
    python("-m", "lightning_prof", "run", "job.py", cold=True)
    report = Report.load("profile")
    [finding], [holder] = leaks(report), report.memory.growing
    assert (holder.name, holder.kind) == ("outputs in main()", "local")
    assert holder.tensors == (holder.step or report.steps.count)  # the last reading may fall on the last step
    assert is_at_culprit(finding)


def test_predictions():
    class Predicts(Toy):
        def predict_step(self, batch):
            return {"scores": scores()}

    trainer(audit := MemoryAudit()).predict(Predicts(), loader(60))
    [finding] = leaks(audit.report)
    assert "The predictions that Lightning keeps: 60 tensors, 120 MB." in finding.evidence
    assert finding.changes == [Change("return_predictions", False)]
    trainer(audit := MemoryAudit()).predict(Predicts(), loader(60), return_predictions=False)
    assert leaks(audit.report) == []


@pytest.mark.slow
@in_both_loops
def test_open_figures(loop):
    """In a new process, since the pixels would fit in the heap that earlier tests have freed."""
    run_script(f"from tests.callbacks.test_leaks import *; leave_figures_open({loop.__name__})")


def leave_figures_open(loop):
    from matplotlib import pyplot

    def draw(step):
        pyplot.close(pyplot.figure())
        figure = pyplot.figure(dpi=400)  # culprit
        figure.canvas.draw()

    pyplot.switch_backend("agg")
    original = pyplot.new_figure_manager
    [finding] = leaks(loop(draw, loader(19)))
    assert "open figures: 19 figures" in finding.evidence
    assert "plt.close" in finding.advice
    assert is_at_culprit(finding)
    assert pyplot.new_figure_manager is original


@in_both_loops
def test_a_cache_with_no_bound_is_a_possibility(loop):
    load = functools.cache(lambda step: scores())
    [finding] = leaks(loop(load))
    assert "It may be a cache that is still filling." in finding.evidence
    assert "60 results, 120 MB" in finding.evidence


@in_both_loops
@pytest.mark.slow
def test_a_bounded_cache_is_no_leak_if_it_fits(loop):
    small = functools.lru_cache(maxsize=100)(lambda step: scores())  # if it were freed, that would hide the next one
    assert leaks(loop(small)) == []
    [finding] = leaks(loop(functools.lru_cache(maxsize=10**7)(lambda step: scores())))
    assert "20.0 TB when full" in finding.evidence
    assert "Lower the maxsize" in finding.advice


@pytest.mark.parametrize(("capacity", "findings"), [(100, 0), (10, 1)])
def test_a_replay_buffer_is_no_leak_while_it_keeps_to_its_capacity(capacity, findings):
    class ReplayBuffer:
        def __init__(self):
            self.capacity, self.rows = capacity, []

    replay = ReplayBuffer()
    assert len(leaks(in_a_plain_loop(lambda _: replay.rows.append(scores())))) == findings


def test_data_that_is_loaded_late_is_not_blamed():
    def keep(step):
        module.outputs.append(scores())
        if step == 10:
            module.table = fresh_block(30 * MB)

    module = Toy()
    module.outputs = []
    report = profile(module, each_step(keep), train=loader(120))
    assert [holder.name for holder in report.memory.growing] == ["Toy.outputs"]


def test_a_plain_loops_first_step_is_freed_without_a_garbage_collection():
    model, losses = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    gc.disable()
    try:
        with lightning_prof.profile(model, optimizer):
            for batch in loader(3):
                loss = model(batch).sum()
                losses.append(weakref.ref(loss))
                loss.backward()
                optimizer.step()
            assert [reference() is None for reference in losses] == [True, True, False]
    finally:
        gc.enable()


def test_reading_runs_none_of_the_users_code():
    calls = []

    class Lazy:
        __slots__ = ("unset",)

        def __getattribute__(self, name):
            calls.append(name)

    class Proxy:
        __class__ = __dict__ = property(lambda self: calls.append("property"))

    class Listing(list):
        __iter__ = __len__ = lambda self: calls.append("list")

    class Table(dict):
        __iter__ = __len__ = keys = values = items = lambda self: calls.append("dict")

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            calls.append("tensor")

    escaped = []
    torch.vmap(lambda row: escaped.append(row) or row)(torch.ones(2, 2))
    odd = [Lazy(), Proxy(), Listing([1]), Table(a=1), torch.ones(1).as_subclass(Watched), escaped, weakref.proxy(Toy)]
    calls.clear()
    report = in_a_plain_loop(lambda _: odd.append(scores()))
    assert (len(leaks(report)), calls) == (1, [])


@pytest.mark.parametrize("is_profiled_by_python", [False, True])
def test_reading_locals_keeps_none_alive_and_loses_none(is_profiled_by_python):
    kept, temporary = "kept", torch.ones(1)
    reference = weakref.ref(temporary)
    in_a_plain_loop(lambda _: None, loader(4))
    del temporary
    sys.setprofile((lambda *_: None) if is_profiled_by_python else None)
    is_freed = reference() is None
    sys.setprofile(None)
    assert (is_freed, kept) == (True, "kept")


@pytest.mark.parametrize("call", ["locals()", "vars()"])
def test_a_functions_own_copy_of_its_locals_is_left_alone(call):
    source = f"def train(rate):\n    config = {call}\n    loop(lambda _: None)\n    return config"
    exec(compile(source, __file__, "exec"), namespace := {"loop": in_a_plain_loop})
    assert namespace["train"](0.1) == {"rate": 0.1}


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("losses.append(1)\nother.append(2)\nlosses.clear()", 1),
        ("def step():\n    losses['a'].append(1)", 2),
        ("def step():\n    global losses\n    losses = losses + [1]", 3),
        ("import job\njob.losses += [1]", 2),
        ("def step(losses):\n    losses.append(1)", None),
        ("thing.losses.append(1)", None),
        ("losses.append(1)\nlosses.append(2)", None),
        ("losses.append(", None),
    ],
)
def test_the_place_is_the_only_line_that_adds(source, line):
    (file := Path("job.py").resolve()).write_text(source)
    place = line_that_adds([Variable("losses", str(file), module="job")], [str(file)], grows_when_called=False)
    assert (place and place.line) == line


# A rate needs six readings, which are a second apart on a busy machine or where the two workers are large.
WORKERS_LIFE_S = 10


class Paths(Dataset):
    """Each sample reads its own stretch of a table."""

    def __init__(self, as_array=False, reads_all=False):
        paths = [f"{index:0>400}" for index in range(400_000)]
        self.paths = np.array(paths, "S") if as_array else paths  # culprit
        self.reads_all = reads_all

    def __len__(self):
        return 200

    def __getitem__(self, index):
        time.sleep(WORKERS_LIFE_S * 2 / len(self))
        stretch = self.paths if self.reads_all and index < 2 else self.paths[index * 2000 : (index + 1) * 2000]
        return torch.full((2, 4), sum(map(len, stretch)) / 1e9)


class Caching(Dataset):
    def __init__(self, entries):
        self.entries, self.loaded = entries, {}

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(WORKERS_LIFE_S * 2 / len(self))
        if index % self.entries not in self.loaded:
            self.loaded[index % self.entries] = scores(), scores()
        return torch.ones(2, 4)


def with_workers(loop, dataset, epochs=1):
    """Only forked workers share pages, and from Python 3.14 on they are not the default."""
    batches = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
    return loop(lambda _: None, batches, epochs)


@pytest.mark.slow
@in_both_loops
@pytest.mark.parametrize("at_once", [False, True])
def test_workers_that_copy_a_list(loop, at_once):
    report = with_workers(loop, Paths(reads_all=at_once))
    [finding] = leaks(report)
    assert "Forked workers have copied" in finding.evidence
    assert finding.advice.startswith("Keep Paths.paths in NumPy arrays")
    assert (report.memory.worker_growth_bytes_per_step is None) == at_once
    assert is_at_culprit(finding)


@pytest.mark.slow
def test_workers_that_fill_a_cache():
    report = with_workers(in_a_trainer, Caching(entries=100))
    [finding] = leaks(report)
    assert report.memory.worker_growth_bytes_per_step == pytest.approx(4 * MB, rel=0.2)
    assert "may be a cache that is still filling" in finding.advice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "epochs"),
    [(lambda: Paths(as_array=True), 1), (lambda: Caching(entries=30), 1), (lambda: Caching(entries=100), 3)],
    ids=["arrays", "warming up", "replaced each epoch"],
)
def test_healthy_workers(make, epochs):
    assert leaks(with_workers(in_a_trainer, make(), epochs)) == []
