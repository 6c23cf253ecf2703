"""A plain loop around any loss, for the tests of what happens inside a step."""

import inspect

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_prof import profile
from tests.toys import spend


def train(model, loss_of, batches, forward_ms=20, backward_ms=40, each_step=None, **options):
    """On the injected clock, each pass takes the time that it is given."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if not isinstance(batches, DataLoader):
        batches = DataLoader(batches, batch_size=None)
    with profile(model, optimizer, **options) as run:
        for step, batch in enumerate(batches):
            if each_step:
                each_step(step)
            loss = loss_of(batch)
            spend(forward_ms)
            loss.register_hook(lambda gradient: spend(backward_ms))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert run.report.warnings == []
    return run.report


def train_layer(model, batch, steps=5, **options):
    def loss_of(inputs):
        output = model(inputs)
        return (output[0] if isinstance(output, tuple) else output).float().square().mean()

    return train(model, loss_of, [batch] * steps, **options)


def wide():
    return nn.Sequential(nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 8))


def line_of(owner, mark="# here"):
    lines, first = inspect.getsourcelines(owner)
    [number] = [first + index for index, line in enumerate(lines) if line.rstrip().endswith(mark)]
    return number


def kinds(report):
    return [finding.kind for finding in report.findings]
