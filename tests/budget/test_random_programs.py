"""RL programs that are put together at random. Each is compared with `time_every_step=True`."""

from contextlib import nullcontext
from dataclasses import dataclass
from random import Random

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_prof import ProfilerSuite, phase
from tests.budget.test_rollouts import Agent, Corridor, evaluate, run, share
from tests.toys import profile, spend

pytestmark = pytest.mark.slow
PROGRAMS = 16  # of each kind. After a change to the sampling, try a few hundred
ENV_STEPS = 2500


@dataclass
class Habits:
    envs: int  # they step in turn
    acts_for_each: bool  # or else one call of the policy serves all
    length: int | None  # of a rollout; None for any
    no_grad_around: str
    chance_of_acting: float
    marks: str | None
    has_last_value: bool
    updates: int | None  # after a rollout; None for any number
    evaluates: bool
    storing_ms: float
    collects_in: str  # under a Trainer

    @classmethod
    def drawn(cls, seed):
        choice = Random(seed).choice
        return cls(
            envs=choice([1, 1, 1, 2, 6]),
            acts_for_each=choice([False, True]),
            length=choice([1, 4, 5, 32, 64, None]),
            no_grad_around=choice(["nothing", "action", "action", "action and step", "rollout"]),
            chance_of_acting=choice([1, 1, 1, 0.9, 0.5]),
            marks=choice([None, None, None, "every gap", "a few gaps", "rollout"]),
            has_last_value=choice([False, True]),
            updates=choice([1, 2, 8, None]),
            evaluates=choice([False, False, True]),
            storing_ms=choice([0.05, 0.4]),
            collects_in=choice(["epoch start", "dataset", "batch start", "before the loss", "after the loss"]),
        )


class Collection:
    def __init__(self, habits, agent):
        self.habits, self.agent, self.random = habits, agent, Random(5)
        self.envs = [Corridor(range(20, 90)) for _ in range(habits.envs)]
        self.steps = self.evaluations = 0
        for env in self.envs:
            env.reset()

    def no_grad(self, place):
        return torch.no_grad() if self.habits.no_grad_around == place else nullcontext()

    def roll_out(self):
        habits = self.habits
        with self.no_grad("rollout"), phase("rollout") if habits.marks == "rollout" else nullcontext():
            for _ in range(habits.length or self.random.randrange(8, 70)):
                for env in self.envs:
                    self.step(env)
        if habits.has_last_value:
            with torch.no_grad():
                self.agent(torch.zeros(4))

    def step(self, env):
        habits = self.habits
        self.steps += 1
        with self.no_grad("action and step"):
            if (habits.acts_for_each or env is self.envs[0]) and self.random.random() < habits.chance_of_acting:
                with self.no_grad("action"):
                    self.agent(torch.zeros(4))
            is_done = env.step(0)[2]
        spend(habits.storing_ms)
        if is_done:
            env.reset()
        if habits.marks == "every gap" or (habits.marks == "a few gaps" and self.random.random() < 0.02):
            with phase("logging/episode"):
                spend(0.1)

    def evaluate_if_due(self):
        if self.habits.evaluates and self.steps // 600 > self.evaluations:
            self.evaluations += 1
            evaluate(self.agent, Corridor((60,)))


def in_a_plain_loop(habits, **options):
    def loop(agent):
        collection = Collection(habits, agent)
        while collection.steps < ENV_STEPS:
            collection.roll_out()
            agent.learn(habits.updates or collection.random.randrange(1, 6))
            collection.evaluate_if_due()

    return run(loop, **options)


class Learner(pl.LightningModule):
    def __init__(self, habits):
        super().__init__()
        self.agent = Agent()
        self.collection = Collection(habits, self.agent)

    def collect_if_in(self, place, rollouts=1):
        if self.collection.habits.collects_in == place:
            for _ in range(rollouts):
                self.collection.roll_out()
            spend(2)

    def on_train_epoch_start(self):
        self.collect_if_in("epoch start", rollouts=8)

    def on_train_batch_start(self, batch, batch_idx):
        self.collect_if_in("batch start")

    def training_step(self, batch, batch_idx):
        self.collect_if_in("before the loss")
        loss = self.agent(batch).sum()
        self.collect_if_in("after the loss")
        return loss

    def on_train_epoch_end(self):
        self.collection.evaluate_if_due()
        self.trainer.should_stop = self.collection.steps >= ENV_STEPS

    def configure_optimizers(self):
        return self.agent.optimizer


class Batches(IterableDataset):
    def __init__(self, learner):
        self.learner = learner

    def __iter__(self):
        for _ in range(2):
            self.learner.collect_if_in("dataset", rollouts=4)
            yield from torch.zeros(4, 32, 4)


def in_a_trainer(habits, **options):
    learner = Learner(habits)
    suite = ProfilerSuite(record_operators=False, sample_stacks=False, **options)
    return profile(learner, train=DataLoader(Batches(learner), batch_size=None), suite=suite, max_epochs=-1)


@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.parametrize("train", [in_a_plain_loop, in_a_trainer])
def test_sampling_keeps_the_counts_and_the_shares(train, seed):
    habits = Habits.drawn(seed)
    sampled, exact = train(habits), train(habits, time_every_step=True)
    assert sampled.counts.keys() == exact.counts.keys()
    for name, counted in exact.counts.items():
        assert sampled.counts[name].total == counted.total, habits
    assert (sampled.steps.count, sampled.steps.samples_per_step) == (exact.steps.count, exact.steps.samples_per_step)
    assert (sampled.rollouts.policy_calls or 0) == pytest.approx(exact.rollouts.policy_calls or 0, rel=0.12), habits
    for path in exact.phases.keys() | sampled.phases.keys():
        assert share(sampled, path) == pytest.approx(share(exact, path), abs=0.03), (path, habits)
