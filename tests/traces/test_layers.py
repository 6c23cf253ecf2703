"""`TraceCapture(layers=True)`, on the CPU."""

import copy
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_prof import Report, TraceCapture, profile
from tests.processes import python
from tests.toys import Toy, loader, trainer, weights

ROWS, WIDTH = 8, 16
PAUSE_S = 0.02
SCRIPT = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.ones(20, 4), batch_size=2):
    model(batch).sum().backward()
    optimizer.step()
"""


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(PAUSE_S)
        return gradient


class Slow(nn.Module):
    def forward(self, values):
        return SlowBackward.apply(values)


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()) for _ in range(4)))
        self.slow = Slow()
        self.head = nn.Linear(WIDTH, 1)
        self.checkpointed = checkpointed

    def forward(self, values):
        values = checkpoint(self.blocks, values, use_reentrant=False) if self.checkpointed else self.blocks(values)
        return self.head(self.slow(values))


def train(model, layers=True, call=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with profile(model, optimizer, callbacks=[TraceCapture(start_step=2, num_steps=2, layers=layers)]) as run:
        for batch in run.steps(torch.ones(6, ROWS, WIDTH)):
            (call or model)(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert run.report.warnings == []
    return run.report


@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_module_has_its_figures(checkpointed):
    layers = {layer.name: layer for layer in train(Net(checkpointed)).captures[0].layers}
    linear = layers["blocks.0.0"]
    assert (linear.type, linear.parameters) == ("Linear", WIDTH * (WIDTH + 1))
    assert (linear.flops, linear.activation_bytes) == (2 * ROWS * WIDTH**2, 4 * ROWS * WIDTH)
    assert min(linear.forward_s, linear.backward_s) > 0
    assert layers[""].flops == 4 * linear.flops + layers["head"].flops
    assert layers[""].backward_s >= layers["slow"].backward_s >= PAUSE_S


class Recurrent(nn.LSTM):
    def forward(self, values):
        return super().forward(values)[0]


@pytest.mark.parametrize(
    ("model", "flops"),
    [
        (nn.Conv1d(ROWS, 4, 3, padding=1), 2 * WIDTH * ROWS * 4 * 3),
        (nn.ConvTranspose1d(ROWS, 4, 3), 2 * WIDTH * ROWS * 4 * 3),
        (Recurrent(WIDTH, WIDTH), 2 * ROWS * 8 * WIDTH**2),
        (nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0), 2 * ROWS * (6 * WIDTH**2 + 2 * ROWS * WIDTH)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_flops_count_convolutions_recurrence_and_attention(model, flops):
    assert train(model).captures[0].layers[0].flops == flops


def test_repeated_blocks_are_one_row(capsys):
    train(Net())
    table = capsys.readouterr().out.partition("Layers, a step's host time")[2]
    assert "0-3 (4 × Sequential)" in table
    assert table.count("(Linear)") <= 2


def test_it_changes_no_result_and_leaves_nothing():
    before = nn.Module._call_impl
    train(plain := Net(), layers=False)
    train(marked := Net())
    assert torch.equal(weights(plain), weights(marked))
    assert nn.Module._call_impl is before
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in copy.deepcopy(marked).modules())


@pytest.mark.slow
@pytest.mark.parametrize("part", ["whole", "blocks"])
def test_nothing_is_compiled_again(part):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def count(layers):
        torch.compiler.reset()
        graphs.clear()
        model = Net()
        if part == "blocks":
            model.blocks.compile(backend=backend)
        report = train(model, layers, torch.compile(model.blocks, backend=backend) if part == "whole" else None)
        return len(graphs), report

    (expected, _), (found, report) = count(layers=False), count(layers=True)
    assert (found, report.recompiles) == (expected, [])
    assert ("captures.layers" in report.unmeasured) == (part == "whole")


def test_in_a_trainer():
    trace = TraceCapture(start_step=1, num_steps=2, layers=True)
    trainer(trace, limit_val_batches=0).fit(Toy(), loader())
    assert [(layer.name, layer.flops) for layer in trace.report.captures[0].layers] == [("", 16), ("layer", 16)]


@pytest.mark.slow
def test_in_a_script_that_is_not_edited():
    Path("train.py").write_text(SCRIPT)
    python("-m", "lightning_prof", "run", "--layers", "--dirpath", "out", "train.py")
    assert [layer.type for layer in Report.load("out").captures[0].layers] == ["Sequential", "Linear", "ReLU"]
