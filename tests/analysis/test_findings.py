"""A table of planted faults, alone and in pairs, in a real Trainer; and healthy controls."""

import gc
import itertools
import time
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch._dynamo.utils import CompilationMetrics
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_prof import CallGraph, ProfilerSuite, Report, phase
from lightning_prof.analysis.account.ranks import waiting_seconds
from lightning_prof.analysis.findings import find
from lightning_prof.analysis.findings.pauses import period_of
from lightning_prof.collectors import process
from lightning_prof.engine import run as engine
from lightning_prof.report.lines import Line, Place
from lightning_prof.report.reading import parse_report
from lightning_prof.report.schema import to_json
from lightning_prof.report.times import Phase, Steps, StepWork
from tests.analysis.planted import marked_line
from tests.callbacks.test_loops import Compilable
from tests.toys import CLOCK, MS, Rows, Toy, loader, merged_from, profile, spend

pytestmark = pytest.mark.usefixtures("clock")

# Each costs 1.2 s, in a run of 40 steps that takes 1.26 s when healthy. Beside another, validation and checkpoints need
# twice that to take a third of the run. Two CPUs could gain half of a rollout's.
FAULTS = {
    "input_bound": "gradient/data",
    "rollout_bound": "rollout/env_step",
    "slow_hook": "hooks/Plotter.on_train_batch_end",
    "logging_bound": "logging",
    "checkpoint_bound": "checkpoint",
    "validation_bound": "validation",
    "stall": "gradient/forward",
    "gc_pause": None,
}


def sizes_of(faults):
    return dict.fromkeys(("validation_bound", "checkpoint_bound", "rollout_bound"), 2 if len(faults) == 2 else 1)


@pytest.fixture(autouse=True)
def _has_two_cpus(monkeypatch):
    monkeypatch.setattr(process, "cpus_per_rank", lambda ranks: 2)


def planted(*faults, scale=1.0):
    def cost(fault, milliseconds):
        spend(milliseconds * scale * (fault in faults) * sizes.get(fault, 1))

    sizes = sizes_of(faults)

    class SlowRows(Rows):
        def __getitem__(self, index):
            cost("input_bound", 14)
            return super().__getitem__(index)

    class Plotter(pl.Callback):
        def on_train_batch_end(self, *_):
            cost("slow_hook", 30)

    class SlowLogger(CSVLogger):
        def save(self):
            cost("logging_bound", 300)

        def finalize(self, status):
            pass

    class Garbage:
        def __del__(self):
            cost("gc_pause", 300)

    class Faulty(Toy):
        def on_train_epoch_start(self):
            with phase("rollout/env_step"):
                cost("rollout_bound", 600)

        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0)
            cost("stall", 300 * (batch_idx % 10 == 7))
            if batch_idx % 10 == 3:
                garbage = Garbage()
                garbage.cycle = garbage
                del garbage
                gc.collect(1)
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            cost("validation_bound", 597)

        def on_save_checkpoint(self, checkpoint):
            cost("checkpoint_bound", 600)

    options = {"logger": SlowLogger("logs"), "log_every_n_steps": 10, "max_epochs": 2, "enable_checkpointing": True}
    return profile(Faulty(), Plotter(), ModelCheckpoint(), train=loader(20, kind=SlowRows), val=loader(1), **options)


@pytest.mark.parametrize("faults", [(), *((fault,) for fault in FAULTS), *itertools.combinations(FAULTS, 2)], ids=str)
def test_planted_faults_are_found_and_nothing_else(faults):
    report = planted(*faults)
    assert {finding.kind: finding.phase for finding in report.findings} == {fault: FAULTS[fault] for fault in faults}
    gains = {fault: 1.2 * sizes_of(faults).get(fault, 1) / (2 if fault == "rollout_bound" else 1) for fault in faults}
    assert {finding.kind: finding.seconds_lost for finding in report.findings} == pytest.approx(gains, rel=0.05)
    assert find(Report.load("logs/lightning_logs/version_0")) == report.findings


@pytest.mark.parametrize(("collecting_s", "left_s"), [(0.0, 0.9), (0.5, 0.7)])
def test_the_longest_collection_is_taken_from_a_phase_only_once(collecting_s, left_s):
    report, path = planted("slow_hook", "gc_pause"), FAULTS["slow_hook"]
    report.samples.longest_collection = {path: 0.3}
    report.lines = [
        Line(Place("plots.py", 1, "draw"), path, seconds=1.2 - collecting_s),
        Line(Place("plots.py", 9, "tidy"), path, seconds=collecting_s, kind="garbage"),
    ]
    [hook] = [finding for finding in find(report) if finding.kind == "slow_hook"]
    assert hook.seconds_lost == pytest.approx(left_s)


@pytest.mark.parametrize(
    ("savers", "says"),
    [
        ([{}], "every_n_epochs=1."),
        ([{"every_n_train_steps": 5}], "every_n_train_steps=5."),
        ([{"train_time_interval": timedelta(hours=1)}, {}], "train_time_interval=1:00:00 and every_n_epochs=1."),
    ],
)
def test_slow_checkpoints_name_their_interval(savers, says):
    class Saves(Toy):
        def on_save_checkpoint(self, checkpoint):
            spend(2000)

    [finding] = profile(Saves(), *(ModelCheckpoint(**one) for one in savers), enable_checkpointing=True).findings
    assert f"The interval is {says}" in finding.evidence


@pytest.mark.parametrize(
    ("options", "says", "advises"),
    [
        ({}, "check_val_every_n_epoch=1", "Validate less often"),
        ({"val_check_interval": 0.5}, "val_check_interval=0.5", "Validate less often"),
        ({"val_check_interval": 1}, "val_check_interval=1", "For once an epoch, write 1.0"),
    ],
)
def test_slow_validation_names_its_interval(options, says, advises):
    class Validates(Toy):
        def validation_step(self, batch, batch_idx):
            spend(2000)

    [finding] = profile(Validates(), val=loader(1), **options).findings
    assert (f"The interval is {says}." in finding.evidence, advises in finding.advice) == (True, True)


@pytest.mark.parametrize("file", ["/project/net.py", "/site-packages/zoo/bert.py"])
def test_slow_validation_is_not_put_down_to_a_layer_of_the_model(file):
    report = planted("validation_bound")
    report.lines = [Line(Place(file, 9, "forward"), "validation/forward", seconds=1.0, kind="arithmetic")]
    [finding] = find(report)
    assert (finding.place, ".py:9" in finding.evidence) == (None, False)


def test_a_validation_interval_that_is_a_time():
    report = profile(val=loader(1), val_check_interval="00:00:30:00")
    assert (report.settings.validation_interval, report.warnings) == ("val_check_interval=0:30:00", [])


def test_small_costs_stay_quiet():
    assert planted(*FAULTS, scale=0.3).findings == []


def test_the_costliest_comes_first_and_opens_the_console(capsys):
    class Twice(Toy):
        def on_train_epoch_start(self):
            spend(1000)
            with phase("rollout/env_step"):
                spend(6000)

    assert [finding.kind for finding in profile(Twice()).findings] == ["rollout_bound", "slow_hook"]
    printed = capsys.readouterr().out
    assert (
        printed.index("rollout_bound: up to 3.00 s")
        < printed.index("Twice.on_train_epoch_start")
        < printed.index("Phase")
    )


@pytest.mark.parametrize(
    ("line_ms", "step_ms", "is_hot"), [(1.1, 10, True), (0.8, 2, True), (0.8, 3, False), (0.4, 0.6, False)]
)
def test_a_brief_line_is_hot_only_as_a_large_part_of_the_step(line_ms, step_ms, is_hot):
    steps = 10_000
    report = Report(
        steps=Steps(count=steps),
        phases={"gradient": Phase(steps, total_s=steps * step_ms * MS)},
        lines=[Line(Place("train.py", 7, "step"), "gradient/forward", seconds=steps * line_ms * MS)],
    )
    assert [finding.kind for finding in find(report)] == ["hot_line"] * is_hot


@pytest.mark.parametrize(("line_ms", "step_ms", "is_hot"), [(0.8, 3, True), (0.8, 10, False), (0.4, 3, False)])
def test_a_brief_loop_over_elements_needs_only_the_usual_share(line_ms, step_ms, is_hot):
    steps, loop = 10_000, Place("train.py", 6, "step")
    seconds = steps * line_ms * MS
    report = Report(
        steps=Steps(count=steps),
        phases={"gradient": Phase(steps, total_s=steps * step_ms * MS)},
        lines=[Line(Place("train.py", 7, "step"), "gradient/forward", seconds=seconds, loop=loop, python_s=seconds)],
    )
    assert find(report) == []  # a library's loop, or one of few passes
    report.internal["clues.element_loops"] = "train.py:6"
    assert [finding.kind for finding in find(report)] == ["hot_line"] * is_hot


@pytest.mark.slow
def test_a_long_run_of_sub_millisecond_steps_is_quiet(monkeypatch):
    monkeypatch.setattr(engine, "clock", lambda: CLOCK.now / 40)

    class SlowRows(Rows):
        def __getitem__(self, index):
            spend(19)
            return super().__getitem__(index)

    report = profile(train=loader(1100, batch_size=1, kind=SlowRows))
    assert report.phases["gradient/data"].total_s > max(0.5, 0.3 * report.wall_s)
    assert report.findings == []


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("model/env_step", "env"),
        ("model/env_reset", "reset"),
        ("oracle/env_step", "oracle"),
    ],
)
def test_the_part_of_a_rollout(path, part):
    class Collecting(Toy):
        def on_train_epoch_start(self):
            for name in ("model/forward", "model/env_step", "model/env_reset", "oracle/env_step"):
                with phase(f"rollout/{name}"):
                    spend(2100 if name == path else 300)

    [finding] = profile(Collecting()).findings
    assert (finding.phase, finding.seconds_lost) == (f"rollout/{path}", pytest.approx(1.05))
    assert f"70% of that is the {part}" in finding.evidence


def test_a_stall_names_its_steps_period_and_line(sampled_clock):
    class Stalling(Toy):
        def training_step(self, batch, batch_idx):
            if batch_idx % 12 == 9:
                time.sleep(0.3)  # the cause
            return self.loss(batch)

    [finding] = profile(Stalling(), train=loader(48), suite=ProfilerSuite()).findings
    assert "Steps 9, 21, 33, 45, every 12 steps." in finding.evidence
    assert finding.place == Place(__file__, marked_line(Stalling), "training_step")


def test_a_line_seen_after_the_stall_is_not_blamed(sampled_clock):
    class Innocent(Toy):
        def training_step(self, batch, batch_idx):
            if batch_idx % 12 == 9:
                time.sleep(0.05)
            return self.loss(batch)

    class Late(Rows):
        def __getitem__(self, index):
            spend(300 * (index % 12 == 9))
            return super().__getitem__(index)

    report = profile(Innocent(), train=loader(48, batch_size=1, kind=Late), suite=ProfilerSuite())
    assert [(step.phase, step.place) for step in report.stalls.steps] == [("gradient/data", None)] * 4
    report.settings.num_workers = 1
    assert "A loader worker was late" in find(report)[0].advice


def stalling_rank(rank, **stalls):
    """One rank's report, with a stall of 400 ms in each named method at the given steps."""

    class Stalling(Toy):
        def training_step(self, batch, batch_idx):
            self.index = batch_idx
            spend(400 * (batch_idx in stalls.get("forward", ())))
            return self.loss(batch)

        def backward(self, loss):
            spend(400 * (self.index in stalls.get("backward", ())))
            super().backward(loss)

    report = profile(Stalling(), train=loader(40))
    report.rank, report.system.world_size = rank, 2
    return report


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("backward", "forward", ("gradient/forward", 1)),
        ("forward", "backward", ("gradient/forward", 0)),
        ("forward", "forward", ("gradient/forward", None)),
        ("backward", "backward", ("gradient/backward", None)),
    ],
)
def test_a_stall_under_ddp_is_found_once_on_the_rank_that_causes_it(first, second, expected):
    merged = merged_from(*[stalling_rank(rank, **{where: (9, 19, 29)}) for rank, where in enumerate((first, second))])
    [finding] = merged.findings
    assert (finding.kind, finding.phase, finding.rank) == ("stall", *expected)
    assert finding.seconds_lost == pytest.approx(1.2)
    assert find(parse_report(to_json(merged), "saved")) == merged.findings


def test_stalls_that_alternate_between_ranks_are_joined():
    first = stalling_rank(0, forward=(5, 25), backward=(15, 35))
    [finding] = merged_from(*[first, stalling_rank(1, forward=(15, 35), backward=(5, 25))]).findings
    assert (finding.phase, finding.rank, finding.seconds_lost) == ("gradient/forward", None, pytest.approx(1.6))
    assert "Steps 5, 15, 25, 35, every 10 steps" in finding.evidence


@pytest.mark.parametrize(
    ("is_slow", "accumulated", "expected"),
    [
        (lambda rank, step: step % 2 == rank, 1, {"imbalance": 0.8}),
        (lambda rank, step: step % 2 == rank, 2, {}),
        (lambda rank, step: step % 2, 1, {}),
        (lambda rank, step: rank, 1, {"straggler": 1.6}),
    ],
    ids=["in turn", "evened out by accumulation", "together", "always the same"],
)
def test_ranks_that_take_turns_at_being_slow(is_slow, accumulated, expected):
    def of(rank):
        report = stalling_rank(rank)
        report.settings.accumulate_grad_batches = accumulated
        report.recent_work = [StepWork(step, 0.0235 + 0.04 * is_slow(rank, step)) for step in range(40)]
        extra = sum(0.04 * is_slow(rank, step) for step in range(40))
        for path, seconds in {"gradient": 1.6, "gradient/forward": extra, "gradient/backward": 1.6 - extra}.items():
            report.phases[path].steady_s += seconds
        return report

    merged = merged_from(*[of(0), of(1)])
    assert {finding.kind: finding.seconds_lost for finding in merged.findings} == pytest.approx(expected)
    assert max(waiting_seconds(merged).values()) == pytest.approx(sum(expected.values()))


def test_a_slow_transfer_hook():
    class Augmenting(Toy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            spend(100)
            return batch

    [finding] = profile(Augmenting()).findings
    assert (finding.kind, finding.phase) == ("slow_hook", "gradient/transfer/on_after_batch_transfer")
    assert "10 calls of 100 ms" in finding.evidence


class SlowMetric(MeanMetric):
    def compute(self):
        spend(700)
        return super().compute()


@pytest.mark.parametrize(
    ("method", "kind", "path"),
    [
        ("training_step", "logging_bound", "logging/metrics"),
        ("validation_step", "validation_bound", "validation/metrics"),
    ],
)
def test_a_slow_metric_is_named_whichever_hook_reads_it_first(method, kind, path):
    def step(self, batch, batch_idx):
        self.metric.update(1.0)
        self.log("metric", self.metric, on_step=False, on_epoch=True, prog_bar=True)
        return self.loss(batch)

    module = type("Measured", (Toy,), {method: step})()
    module.metric = SlowMetric()
    report = profile(module, val=loader(1), max_epochs=2, enable_progress_bar=True)
    assert (report.phases[path].calls, report.phases[path].total_s) == (2, pytest.approx(1.4))
    assert [(finding.kind, "binned" in finding.advice) for finding in report.findings] == [(kind, True)]


@pytest.mark.parametrize(("epochs", "window"), [(1, 0), (3, 1)])
def test_a_hooks_time_a_call_and_the_window_to_look_at_it(epochs, window):
    class Plotting(Toy):
        def on_train_epoch_end(self):
            spend(700)

    captures = [CallGraph(epoch=1)] if epochs > 1 else []
    [finding] = profile(Plotting(), *captures, max_epochs=epochs).findings
    assert finding.evidence.endswith(" of 700 ms.")
    assert f"CallGraph(epoch={window})" in finding.advice


@pytest.mark.parametrize(
    ("steps", "period"),
    [
        ([7, 57, 107, 157], 50),
        ([7, 57, 88, 107, 157, 207], 50),
        ([0, 20, 50, 70, 100], 10),
        ([3, 19, 22, 71], None),
        ([5, 9], None),
    ],
)
def test_periods(steps, period):
    assert period_of(steps) == period


def test_a_slow_update_under_accumulation_is_no_stall():
    class HeavyUpdate(Toy):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            spend(300)

    assert profile(HeavyUpdate(), train=loader(48), accumulate_grad_batches=8).findings == []


@pytest.mark.slow
def test_recompilation(monkeypatch):
    def slow_backend(graph, inputs):
        time.sleep(0.3)
        return graph.forward

    monkeypatch.setattr(engine, "clock", time.perf_counter)
    torch.compiler.reset()
    batches = DataLoader([torch.ones(size, 4) for size in [2] * 20 + [3, 4, 5]], batch_size=None)
    report = profile(
        torch.compile(Compilable(), backend=slow_backend, dynamic=False), train=batches, suite=ProfilerSuite()
    )
    [finding] = report.findings
    assert finding.kind == "recompile"
    assert "3 times" in finding.evidence
    assert ("size mismatch" in finding.evidence) == hasattr(CompilationMetrics, "recompile_reason")  # not in torch 2.6


@pytest.mark.parametrize(("milliseconds", "kinds"), [(490, []), (510, ["slow_hook"])])
def test_a_large_share_of_a_short_run_counts_only_from_half_a_second(milliseconds, kinds):
    module = Toy()
    module.on_train_epoch_start = lambda: spend(milliseconds)
    assert [finding.kind for finding in profile(module).findings] == kinds


@pytest.mark.parametrize(
    ("bytes_so_far", "steps_left", "is_found"), [(60e6, 200_000, False), (70e6, 200_000, True), (60e6, 90_000, True)]
)
def test_a_leak_counts_when_it_is_large_or_near_the_limit_and_comes_first(bytes_so_far, steps_left, is_found):
    report = planted("rollout_bound")
    report.memory.growth_bytes_per_step, report.memory.steps_until_limit = bytes_so_far / 40, steps_left
    assert [finding.kind for finding in find(report)] == ["memory_leak"] * is_found + ["rollout_bound"]
