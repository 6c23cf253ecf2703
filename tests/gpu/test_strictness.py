"""What a real device does not forgive, against the simulated one."""

import gc
import multiprocessing
import time

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_prof import MemoryAudit, ProfilerSuite, Report, StepTimer, TraceCapture, phase
from lightning_prof.report.findings import Change
from tests.callbacks.test_device_time import OnDevice
from tests.simulated_cuda import ABORTED, QUEUE_LENGTH
from tests.toys import Toy, loader, ms, one_warning, profile, profiler_warnings, spend

MB = 10**6


def exit_code_of(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def test_the_simulated_device_refuses_what_cuda_does(cuda, clock):
    first, second = events = [cuda.Event(True), cuda.Event(True)]
    first.record("stream")
    cuda.launch(5)
    second.record("stream")
    with pytest.raises(RuntimeError, match="not ready"):
        first.elapsed_time(second)
    for state in ("capturing", "has_failed"):
        setattr(cuda, state, True)
        with pytest.raises(RuntimeError, match="CUDA error"):
            first.query()
        setattr(cuda, state, False)
    assert exit_code_of(first.query) == 1
    del first, second
    assert exit_code_of(events.clear) == ABORTED
    for _ in range(QUEUE_LENGTH):
        cuda.launch(1)
    assert clock() == ms(5)


def test_no_event_outlives_the_run_or_is_freed_by_a_worker(cuda):
    codes = []
    gc.disable()
    try:
        profile(OnDevice(cuda), LambdaCallback(on_train_epoch_end=lambda *_: codes.append(exit_code_of(gc.collect))))
        assert (codes, list(cuda.events)) == ([0], [])
    finally:
        gc.enable()


class Failing(OnDevice):
    def training_step(self, batch, batch_idx):
        self.cuda_.synchronize()
        self.cuda_.has_failed = batch_idx == 8
        return super().training_step(batch, batch_idx)


def test_a_device_error_keeps_the_times_that_were_read(cuda):
    with profiler_warnings(), pytest.raises(RuntimeError, match="device-side"):
        profile(Failing(cuda))
    report = Report.load("profile")
    assert (report.status, report.timeline, report.steps.p50_s) == ("failed", "device", ms(100))
    assert "could be read for 7 steps only" in report.unmeasured["device_s"]


def test_events_that_fail_early_give_way_to_host_time(cuda, monkeypatch):
    def fail(*_):
        monkeypatch.setattr(type(cuda.Event(True)), "record", lambda *_: 1 / 0)

    with one_warning("timing the device"):
        report = profile(Toy(), LambdaCallback(on_train_batch_end=fail))
    assert (report.timeline, report.phases["gradient"].device_s, report.steps.mean_s) == ("host", None, ms(31.5))
    assert "launches only" in report.unmeasured["device_s"]


def test_a_failed_run_is_saved_before_its_capture_waits_for_the_device(cuda, monkeypatch):
    saved, leave = [], torch.profiler.profile.__exit__

    def waiting_to_leave(*args):
        saved.append(Report.load("profile").error.message)
        return leave(*args)

    class Raising(Toy):
        def training_step(self, batch, batch_idx):
            if batch_idx == 4:
                raise ValueError("a bad batch")
            return self.loss(batch)

    monkeypatch.setattr(torch.profiler.profile, "__exit__", waiting_to_leave)
    with pytest.raises(ValueError, match="a bad batch"):
        profile(Raising(), TraceCapture(start_step=3, num_steps=3))
    assert saved == ["a bad batch"]


@pytest.mark.slow
@pytest.mark.parametrize("drift", [-1e-4, 1e-4])
def test_clocks_that_drift_apart_neither_hide_idle_time_nor_make_it_up(cuda, monkeypatch, drift):
    event = type(cuda.Event(True))
    elapsed = event.elapsed_time
    monkeypatch.setattr(event, "elapsed_time", lambda start, end: elapsed(start, end) * (1 + drift))

    class Starved(Toy):
        def backward(self, loss):
            cuda.launch(26)  # it hides the optimizer, and 2 ms of the next step
            super().backward(loss)

    assert profile(Starved(), train=loader(600)).gpu.exposed_s == pytest.approx(600 * 0.0135, rel=0.05)
    assert profile(OnDevice(cuda), train=loader(600)).gpu.exposed_s < 0.1


def test_marks_in_backward_are_kept(cuda, autograd_thread):
    @phase("hook")
    def hook(gradient):
        spend(3)

    module = Toy()
    module.layer.weight.register_hook(hook)
    marked = profile(module).phases["gradient/backward/hook"]
    assert (marked.calls, marked.total_s, marked.device_s) == (10, ms(30), ms(30))


def test_a_stall_in_backward_has_its_line(sampled_cuda):
    def hook(gradient):
        time.sleep(0.8 if module.global_step == 20 else 0)

    module = Toy()
    module.layer.weight.register_hook(hook)
    [stall] = [one for one in profile(module, train=loader(40)).findings if one.kind == "stall"]
    assert (stall.phase, stall.place.function) == ("gradient/backward", "hook")


def test_a_trainers_copies_are_seen_although_the_host_does_not_wait(cuda):
    class Copying(OnDevice):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            cuda.tensor(600 * MB, pinned=True).to(device, non_blocking=True)
            return batch

    [finding] = profile(Copying(cuda)).findings
    assert (finding.kind, finding.seconds_lost) == ("transfer_bound", ms(600))
    assert finding.changes == [Change("pin_memory", True)]


@pytest.mark.parametrize(
    ("options", "words"), [({"sync_device": True}, "sync_device"), ({"sample_stacks": False}, "off")]
)
def test_idle_time_that_cannot_be_known_says_why(cuda, options, words):
    report = profile(suite=ProfilerSuite(**options))
    assert (report.gpu.idle_s, words in report.unmeasured["gpu.idle_s"]) == (None, True)


@pytest.mark.slow
def test_the_largest_batch_fits_beside_what_else_is_held(cuda):
    class Wide(Toy):
        def __init__(self):
            super().__init__()
            self.layer = nn.Sequential(nn.Linear(4, 10_000), nn.ReLU(), nn.Linear(10_000, 1))

    def memory_with(rows):
        return profile(Wide(), suite=MemoryAudit(measure_phases=rows == 64), train=loader(3, rows)).memory

    cuda.total, cuda.context_bytes = 700 * MB, 0
    cuda.allocate(300 * MB)
    with cuda.following_tensors():
        assert 600 * MB < memory_with(memory_with(64).max_batch_size).peak_bytes < 700 * MB


class Convolving(Toy):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(1, 1, 1)


def test_autotuning_is_no_pressure(cuda, monkeypatch):
    class Tuned(Convolving):
        def training_step(self, batch, batch_idx):
            cuda.allocate((2000 if batch_idx else 78_000) * MB)
            return self.loss(batch)

        def backward(self, loss):
            super().backward(loss)
            cuda.free(cuda.allocated)
            cuda.reserved = 0

    assert [finding.kind for finding in profile(Tuned()).findings] == ["memory_pressure"]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    cuda.reset_peak_memory_stats()
    report = profile(Tuned())
    assert (report.findings, report.memory.peak_bytes, cuda.peak) == ([], 2000 * MB, 78_000 * MB)
    assert "The first step took 78.0 GB" in report.memory.notes[-1]


@pytest.mark.parametrize(
    ("name", "model", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", Toy, 19.5e12),
        ("NVIDIA A100-SXM4-80GB", Convolving, 156e12),
        ("Tesla V100-SXM2-32GB", Convolving, 15.7e12),
    ],
)
def test_convolutions_use_tf32_where_there_is_any(cuda, name, model, peak):
    cuda.name = name
    steps = profile(model(), suite=StepTimer(count_flops=True)).steps
    assert steps.flops_per_s / steps.mfu == pytest.approx(peak, rel=0.01)
