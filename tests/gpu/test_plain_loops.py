"""CUDA graphs, side streams and weights that are not where the work is: on the simulated device, and on a real one."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_prof import profile
from lightning_prof.engine import run as engine
from lightning_prof.hardware import device
from tests.plain.toys import parts, train
from tests.toys import loader, ms, weights


@pytest.fixture
def graph(cuda, monkeypatch):
    class Graph:
        def capture_begin(self):
            cuda.capturing = True

        def capture_end(self):
            cuda.capturing = False

        def replay(self):
            cuda.launch(50)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    return Graph()


@pytest.mark.parametrize("batches", [loader(20), [None] * 20], ids=["a loader", "no loader"])
@pytest.mark.parametrize("holds_the_update", [True, False])
def test_each_replay_of_a_captured_step_is_a_step(cuda, graph, batches, holds_the_update):
    model, optimizer = parts()
    cuda.stream = "side"
    with profile(model, optimizer) as run:
        for _ in range(3):
            train(model, optimizer, torch.ones(2, 4))
        cuda.stream = "stream"
        graph.capture_begin()
        model(torch.ones(2, 4)).backward()
        if holds_the_update:
            optimizer.step()
        graph.capture_end()
        for _ in batches:
            graph.replay()
            if not holds_the_update:
                optimizer.step()
    report, replays = run.report, run.report.phases["gradient/cuda_graph"]
    assert (report.warnings, report.steps.count, report.settings.accumulate_grad_batches) == ([], 23, 1)
    assert (replays.calls, replays.device_s) == (20, ms(1000))


def test_the_replay_of_a_forward_pass_is_no_step(cuda, graph):
    model, optimizer = parts()
    with profile(model, optimizer, warmup_steps=0) as run:
        graph.capture_begin()
        model(torch.ones(2, 4))
        graph.capture_end()
        for batch in loader(5):
            graph.replay()
            train(model, optimizer, batch)
    assert (run.report.steps.count, "gradient/cuda_graph" in run.report.phases) == (5, False)


def test_a_step_may_end_during_a_capture(cuda):
    """The capture was begun in a way that no hook sees."""
    model, optimizer = parts()
    with profile(model, optimizer, warmup_steps=0) as run:
        for step in range(6):
            cuda.capturing = step < 2
            train(model, optimizer, torch.ones(2, 4))
    assert (run.report.warnings, run.report.timeline, run.report.steps.count) == ([], "device", 6)


class OnGpu(torch.Tensor):
    device = torch.device("cuda", 0)


def test_the_device_is_that_of_the_loss(cuda, monkeypatch):
    monkeypatch.setattr(engine, "open_device", device.open_device)
    model, optimizer = parts()
    with profile(model, optimizer, warmup_steps=1) as run:
        for batch in run.steps(loader(10)):
            cuda.launch(100)
            torch.autograd.backward(model(batch).as_subclass(OnGpu))
            optimizer.step()
    report = run.report
    assert (report.system.device, report.timeline, report.warnings) == ("cuda", "device", [])
    assert (report.steps.count, report.steps.p50_s, report.iterations.count) == (10, ms(100), 1)


def test_a_parameter_that_zero_3_has_emptied_is_counted(clock):
    model, optimizer = parts()
    model.sharded = nn.Parameter(torch.empty(0))
    model.sharded.ds_numel = 1000
    with profile(model, optimizer) as run:
        train(model, optimizer, torch.ones(2, 4))
    assert run.report.system.parameters == 1005


def wide_network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4)))


def train_by_replays(model, optimizer):
    inputs, graph, side_stream = torch.ones(4096, 2048, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph):
        step()
    for _ in range(100):
        graph.replay()


@pytest.mark.gpu
def test_a_whole_network_in_a_real_graph():
    bare, model = wide_network().cuda(), wide_network().cuda()
    train_by_replays(bare, torch.optim.SGD(bare.parameters(), lr=1e-3))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with profile(model, optimizer) as run:
        train_by_replays(model, optimizer)
    report = run.report
    assert torch.equal(weights(bare), weights(model))
    assert (report.warnings, report.steps.count) == ([], 103)
    assert report.phases["gradient/cuda_graph"].device_s == pytest.approx(100 * report.steps.p50_s, rel=0.1)


@pytest.mark.gpu
def test_weights_that_move_to_a_real_gpu_late():
    model = wide_network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with profile(model, optimizer) as run:
        model.cuda()
        for batch in DataLoader(torch.ones(80, 2048), batch_size=8):
            model(batch.cuda()).mean().backward()
            optimizer.step()
    assert (run.report.system.device, run.report.timeline, run.report.steps.count) == ("cuda", "device", 10)
