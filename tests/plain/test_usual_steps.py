"""The cheap way to follow usual steps gives the report that the general way gives, whatever breaks into them."""

from contextlib import nullcontext, suppress
from dataclasses import asdict
from random import Random

import gymnasium
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_prof import phase, profile
from lightning_prof.loops.plain.steps import StepTracker
from lightning_prof.loops.plain.usual_steps import UsualSteps
from lightning_prof.recording.budget import Looks
from tests.plain.toys import Net
from tests.toys import CLOCK, loader, spend


class Env(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        spend(0.25)
        return 0, 0.0, False, False, {}


class Program:
    """A training loop that does something else, by chance, at any place in a step."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.model, self.env = Net(), Env()
        self.optimizer, self.second = (torch.optim.SGD(self.model.parameters(), lr=0.0) for _ in range(2))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 10)
        self.validation = loader(3)

    def by_chance(self):
        spend(0.125)
        if self.random.random() < 0.04:
            self.random.choice(INTERRUPTIONS)(self)

    def perhaps(self, context):
        return context if self.random.random() < 0.03 else nullcontext()

    def train_on(self, batch, updates=True):
        self.by_chance()
        with self.perhaps(phase("marked")):
            loss = self.model(batch)
        with torch.no_grad():
            spend(0.5)
        self.by_chance()
        with self.perhaps(phase("marked")):
            loss.backward()
        self.by_chance()
        if updates:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            with self.perhaps(torch.no_grad()):
                self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        self.by_chance()

    def collect(self, steps):
        for _ in range(steps):
            with torch.no_grad():
                self.model(torch.zeros(4))
            self.env.step(0)


def validate(program):
    with torch.no_grad():
        for batch in program.validation:
            program.model(batch)


def validate_with_gradients_on(program):
    for batch in program.validation:
        program.model(batch)


def estimate_loss(program):
    with torch.no_grad():
        for _ in range(20):
            program.model(torch.zeros(2, 4))


def peek(program):
    next(iter(program.validation))


def save(program):
    torch.save({}, "checkpoint.pt")


def log(program):
    with phase("logging"):
        spend(3)


def another_backward(program):
    program.model(torch.zeros(2, 4)).backward()


def a_backward_inside_backward(program):
    checkpoint(program.model, torch.zeros(2, 4, requires_grad=True), use_reentrant=True).backward()


def a_backward_that_fails(program):
    with suppress(RuntimeError):
        torch.zeros(1).backward()


def another_optimizer(program):
    program.second.step()


def an_update_with_a_closure(program):
    program.optimizer.step(lambda: another_backward(program))


def a_short_rollout(program):
    program.collect(1)


def a_long_rollout(program):
    program.collect(20)


INTERRUPTIONS = (
    validate,
    validate_with_gradients_on,
    estimate_loss,
    peek,
    save,
    log,
    another_backward,
    a_backward_inside_backward,
    a_backward_that_fails,
    another_optimizer,
    an_update_with_a_closure,
    a_short_rollout,
    a_long_rollout,
)


def epochs(program, profiled):
    batches = loader(25)
    for _ in range(3):
        for batch in batches:
            program.train_on(batch)


def accumulation_and_a_break(program, profiled):
    for _ in range(3):
        for index, batch in enumerate(loader(40)):
            program.train_on(batch, updates=index % 4 == 3)
            if index == 25:
                break


def skipped_batches(program, profiled):
    for batch in loader(80):
        if program.random.random() > 0.1:
            program.train_on(batch)


def fetching_ahead(program, profiled):
    batches = iter(loader(75))
    batch = next(batches)
    for later in batches:
        program.train_on(batch)
        batch = later
    program.train_on(batch)


def wrapped_in_steps(program, profiled):
    for batch in profiled.steps(loader(75)):
        program.train_on(batch)


def no_loader(program, profiled):
    for _ in range(75):
        program.train_on(torch.zeros(2, 4))


def rounds(program, profiled):
    for _ in range(8):
        program.collect(20)
        spend(5)
        for _ in range(10):
            program.train_on(torch.zeros(8, 4))


def a_rollout_in_each_step(program, profiled):
    for _ in range(75):
        program.collect(2)
        program.train_on(torch.zeros(8, 4))


LOOPS = (
    epochs,
    accumulation_and_a_break,
    skipped_batches,
    fetching_ahead,
    wrapped_in_steps,
    no_loader,
    rounds,
    a_rollout_in_each_step,
)


@pytest.fixture(autouse=True)
def _one_step_in_eight_gets_a_close_look(clock, monkeypatch):
    monkeypatch.setattr(Looks, "_set_rate", lambda looks, cost_share: setattr(looks, "rate", 1 / 8))


def figures_of(loop, seed):
    CLOCK.now, program = 0.0, Program(seed)
    with profile(program.model, program.optimizer, record_operators=False, sample_stacks=False) as profiled:
        loop(program, profiled)
    report = asdict(profiled.report)
    assert report["warnings"] == []
    return {key: report[key] for key in ("wall_s", "phases", "steps", "iterations", "counts", "rollouts", "system")}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loop", LOOPS)
def test_the_report_is_that_of_the_general_way(loop, seed, monkeypatch):
    cheap = figures_of(loop, seed)
    monkeypatch.setattr(UsualSteps, "open", lambda usual: None)
    assert cheap == figures_of(loop, seed)


@pytest.mark.parametrize("loop", LOOPS)
def test_most_steps_go_the_cheap_way(loop, monkeypatch):
    general, backward_begins = [], StepTracker.backward_begins
    monkeypatch.setattr(StepTracker, "backward_begins", lambda *args: general.append(1) or backward_begins(*args))
    monkeypatch.setattr(Program, "by_chance", lambda program: None)
    assert figures_of(loop, seed=0)["steps"]["count"] > 2 * len(general)
