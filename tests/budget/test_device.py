"""Quick steps on the simulated device, where most have events only at their ends."""

from collections import Counter
from random import Random

import pytest
import torch
from lightning.pytorch import Callback

import lightning_prof
from lightning_prof import NVTXWindow, ProfilerSuite, phase
from lightning_prof.hardware.device import CudaDevice
from tests.toys import Toy, loader, profile, spend

STEPS = 1200
CUDA_CALLS = ("is_capturing_graph", "follow_current_stream", "record_event", "has_reached", "seconds_between", "memory")


class Quick(Toy):
    """The host takes 2 ms of a step, and the device about 10."""

    def __init__(self, cuda, also=lambda step: None):
        super().__init__()
        self.cuda_, self.also, self.random = cuda, also, Random(0)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch

    def training_step(self, batch, batch_idx):
        self.cuda_.launch(self.random.uniform(2, 4))
        self.also(batch_idx)
        spend(1)
        return self.layer(batch).sum()

    def backward(self, loss):
        self.cuda_.launch(self.random.uniform(5, 7))
        loss.backward()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.0)
        optimizer.register_step_post_hook(lambda *_: self.cuda_.launch(1))
        return optimizer

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 20 == 19:
            self.cuda_.synchronize()


def run(module, *callbacks, train=None, trainer=None, **options):
    suite = ProfilerSuite(record_operators=False, sample_stacks=False, **options)
    return profile(module, *callbacks, train=train or loader(STEPS), suite=suite, **(trainer or {}))


@pytest.fixture
def calls_by_step(cuda, monkeypatch):
    """It is a callback too, which tells it the step."""

    class Calls(Callback):
        counts, step = Counter(), 0

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.step = batch_idx

    calls = Calls()

    def counted(method):
        return lambda *args: calls.counts.update([calls.step]) or method(*args)

    for name in CUDA_CALLS:
        monkeypatch.setattr(CudaDevice, name, counted(getattr(CudaDevice, name)))
    return calls


def test_a_settled_step_makes_six_cuda_calls_at_most(cuda, calls_by_step):
    run(Quick(cuda), calls_by_step, train=loader(2000))
    assert sum(calls_by_step.counts[step] for step in range(1000, 2000)) / 1000 <= 6


def test_slow_steps_are_timed_in_full(cuda):
    report = run(Quick(cuda, lambda step: spend(100)), train=loader(200))
    assert {phase.margin_s for phase in report.phases.values()} == {None}


def test_sync_device_times_every_step_and_claims_no_overhead(cuda):
    report = run(Quick(cuda), train=loader(200), sync_device=True)
    assert {phase.margin_s for phase in report.phases.values()} == {None}
    assert report.overhead_share is None
    assert "sync_device" in report.unmeasured["overhead_share"]


def test_a_window_is_timed_in_full(cuda, calls_by_step):
    run(Quick(cuda), calls_by_step, NVTXWindow(start_step=500, num_steps=20), train=loader(600))
    assert min(calls_by_step.counts[step] for step in range(500, 519)) > 20


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_parts_are_within_their_margins_and_the_steps_exact(cuda, accumulation):
    trainer = {"accumulate_grad_batches": accumulation}
    sampled, exact = run(Quick(cuda), trainer=trainer), run(Quick(cuda), trainer=trainer, time_every_step=True)
    assert {phase.margin_s for phase in exact.phases.values()} == {None}
    assert sampled.steps.count == STEPS
    assert sampled.steps.mean_s * sampled.steps.timed == pytest.approx(sampled.wall_s, rel=0.005)
    assert sampled.steps.p99_s > 1.1 * sampled.steps.p50_s  # each has its own time, and not the usual one
    for name in ("forward", "backward", "optimizer"):
        estimate, truth = sampled.phases[f"gradient/{name}"], exact.phases[f"gradient/{name}"]
        assert estimate.calls == truth.calls
        assert 0 < estimate.margin_s < 0.04 * exact.wall_s
        assert estimate.device_s == pytest.approx(truth.device_s, abs=estimate.margin_s), name
    parts = [phase.device_s for path, phase in sampled.phases.items() if path.count("/") == 1 and "gradient/" in path]
    assert sum(parts) == pytest.approx(sampled.phases["gradient"].device_s, rel=0.002)


def a_plain_loop(cuda, forward_ms=lambda step: 3, update_ms=lambda step: 1, steps=STEPS):
    """The host waits for the device after each update, as for a loss that is printed."""
    layer = torch.nn.Linear(4, 1)
    layer.weight.register_hook(lambda gradient: cuda.launch(6))
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    with lightning_prof.profile(layer, optimizer, record_operators=False, sample_stacks=False) as profiled:
        for step, batch in enumerate(loader(steps)):
            cuda.launch(forward_ms(step))
            layer(batch).sum().backward()
            with optimizer.register_step_pre_hook(lambda *_, step=step: cuda.launch(update_ms(step))):
                optimizer.step()
            cuda.synchronize()
    return profiled.report


@pytest.mark.parametrize(
    "update_ms",
    [lambda step: 61 if step % 20 == 19 else 1, lambda step: 301 if step % 100 == 99 else 1, lambda step: step / 120],
    ids=["every 20th is slow", "every 100th is slow", "each is slower"],
)
def test_updates_that_are_not_as_usual_keep_their_time(cuda, update_ms):
    report = a_plain_loop(cuda, update_ms=update_ms)
    truth_s = sum(map(update_ms, range(STEPS))) / 1000
    assert report.phases["gradient/optimizer"].device_s == pytest.approx(truth_s, abs=0.03 * report.wall_s)
    assert report.phases["other"].device_s < 0.03 * report.wall_s


def test_steps_of_many_sizes_are_still_sampled(cuda, calls_by_step):
    random = Random(0)
    a_plain_loop(cuda, forward_ms=lambda step: random.uniform(1, 12), steps=2000)
    assert calls_by_step.counts.total() / 2000 < 10


def test_a_users_mark_is_exact(cuda):
    def marked(step):
        with phase("attention"):
            cuda.launch(step % 3)

    attention = run(Quick(cuda, marked)).phases["gradient/forward/attention"]
    assert (attention.device_s, attention.margin_s) == (pytest.approx(1.197, abs=0.003), None)


class Stalling(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        spend(900 if index in (701, 903, 1107) else 0.1)
        return torch.zeros(4)


def test_a_stall_keeps_its_phase(cuda):
    report = run(Quick(cuda), train=torch.utils.data.DataLoader(Stalling()))
    assert [(step.step, step.phase) for step in report.stalls.steps] == [(n, "gradient/data") for n in (701, 903, 1107)]
    assert report.phases["gradient/data"].device_s == pytest.approx(report.stalls.seconds_lost, rel=0.02)


def test_a_loaders_stalls_do_not_end_the_sampling(cuda, calls_by_step):
    run(Quick(cuda), calls_by_step, train=torch.utils.data.DataLoader(Stalling()))
    assert sum(calls_by_step.counts[step] for step in range(800, STEPS)) / (STEPS - 800) < 10


def test_a_starved_device_has_its_idle_time(cuda):
    def starving(step):
        spend(20)

    sampled, exact = run(Quick(cuda, starving)), run(Quick(cuda, starving), time_every_step=True)
    assert sampled.phases["gradient/forward"].margin_s is not None
    assert sampled.gpu.exposed_s / sampled.wall_s == pytest.approx(exact.gpu.exposed_s / exact.wall_s, abs=0.02)


@pytest.mark.parametrize("time_every_step", [False, True])
def test_a_plain_loop_with_two_backward_passes(cuda, time_every_step):
    layer = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    layer.weight.register_hook(lambda gradient: cuda.launch(4))
    with lightning_prof.profile(layer, optimizer, warmup_steps=0, time_every_step=time_every_step) as profiled:
        for step, batch in enumerate(loader(STEPS)):
            for _ in range(2 if step % 5 == 4 else 1):
                cuda.launch(2)
                layer(batch).sum().backward()
            optimizer.step()
    forward, backward = (profiled.report.phases[f"gradient/{name}"] for name in ("forward", "backward"))
    assert (backward.margin_s is None) == time_every_step
    assert (forward.device_s, backward.device_s) == (pytest.approx(2.88, rel=0.02), pytest.approx(5.76, rel=0.02))
