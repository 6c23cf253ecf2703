"""The part of a backward pass whose gradients no update takes, beside loops that use all of theirs."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.data import DataLoader

from lightning_prof import ProfilerSuite, profile
from lightning_prof.analysis.findings import find
from tests import toys
from tests.step.programs import line_of

pytestmark = pytest.mark.usefixtures("clock", "own_compiler")
ROWS = torch.ones(4, 8)


class Pair:
    """Two networks, each with an optimizer."""

    def __init__(self):
        self.first, self.second = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Linear(8, 1)
        self.first_optimizer = torch.optim.SGD(self.first.parameters(), lr=0.01)
        self.second_optimizer = torch.optim.SGD(self.second.parameters(), lr=0.01)

    def update(self, optimizer, hidden):
        loss = self.second(hidden).sum()
        loss.register_hook(lambda gradient: toys.spend(40))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def undetached(pair, step):
    fake = pair.first(ROWS)  # here
    pair.update(pair.second_optimizer, fake)
    if step % 5 == 4:
        pair.update(pair.first_optimizer, pair.first(ROWS))


def undetached_in_turns(pair, step):
    pair.update(pair.second_optimizer, pair.first(ROWS))  # here
    pair.first_optimizer.zero_grad()
    pair.first(ROWS).sum().backward()
    pair.first_optimizer.step()


def undetached_and_flattened(pair, step):
    fake = pair.first(ROWS)  # here
    flat = fake.view(len(fake), -1)
    pair.update(pair.second_optimizer, flat)
    if step % 5 == 4:
        pair.update(pair.first_optimizer, pair.first(ROWS))


def detached(pair, step):
    pair.update(pair.second_optimizer, pair.first(ROWS).detach())
    pair.first_optimizer.zero_grad()
    pair.first(ROWS).sum().backward()
    pair.first_optimizer.step()


def one_backward_for_both(pair, step):
    pair.update(pair.second_optimizer, pair.first(ROWS))
    pair.first_optimizer.step()
    pair.first_optimizer.zero_grad()


def accumulated(pair, step, every=5):
    pair.update(pair.second_optimizer, pair.first(ROWS))
    if step % every == every - 1:
        pair.first_optimizer.step()
        pair.first_optimizer.zero_grad()


def accumulated_for_long(pair, step):
    accumulated(pair, step, every=1000)


def for_the_inputs_gradient(pair, step):
    pair.update(pair.second_optimizer, ROWS.clone().requires_grad_().tanh())


def trained(function, steps=50):
    pair = Pair()
    with profile([pair.first, pair.second], [pair.first_optimizer, pair.second_optimizer]) as run:
        hooks = len(_global_optimizer_pre_hooks)
        for step in run.steps(range(steps)):
            function(pair, step)
        assert len(_global_optimizer_pre_hooks) == hooks
    assert run.report.warnings == []
    return run.report


def unused(report):
    return [slow for slow in report.operators.slow if slow.cause == "unused_gradients"]


@pytest.mark.parametrize("function", [undetached, undetached_in_turns, undetached_and_flattened])
def test_gradients_that_are_zeroed_before_their_update(function):
    report = trained(function)
    [slow] = report.operators.slow = unused(report)
    assert slow.place.line == line_of(function)
    slow.backward_s = 1.0
    [finding] = find(report)
    assert (finding.kind, finding.seconds_lost, "detach" in finding.advice) == ("slow_operator", pytest.approx(1), True)


@pytest.mark.parametrize(
    "function", [detached, one_backward_for_both, accumulated, accumulated_for_long, for_the_inputs_gradient]
)
def test_gradients_that_are_used(function):
    assert unused(trained(function)) == []


class Probe(pl.LightningModule):
    def __init__(self, trains_all):
        super().__init__()
        self.backbone, self.head, self.trains_all = nn.Linear(8, 8), nn.Linear(8, 1), trains_all

    def training_step(self, rows):
        features = self.backbone(rows)  # here
        loss = self.head(features).sum()
        loss.register_hook(lambda gradient: toys.spend(40))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD((self if self.trains_all else self.head).parameters(), lr=0.01)


@pytest.mark.parametrize("accumulation", [1, 8])
@pytest.mark.parametrize("trains_all", [False, True])
def test_a_backbone_that_is_in_no_optimizer(trains_all, accumulation):
    loader = DataLoader([ROWS] * 20, None)
    report = toys.profile(Probe(trains_all), train=loader, suite=ProfilerSuite(), accumulate_grad_batches=accumulation)
    assert [slow.place.line for slow in unused(report)] == ([] if trains_all else [line_of(Probe)])
