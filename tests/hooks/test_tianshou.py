"""The hooks on Tianshou, against a stand-in with its names. The field benchmark runs them on Tianshou itself."""

import sys
from importlib import import_module
from pathlib import Path

import gymnasium
import pytest
import torch

from lightning_prof import phase, profile
from tests.toys import assert_sound, own_ms, spend

pytestmark = pytest.mark.usefixtures("clock")
FILES = {
    "data/collector.py": """
class BaseCollector:
    def collect(self, work):
        work()


class Collector(BaseCollector):
    pass
""",
    "algorithm/algorithm_base.py": """
class Algorithm:
    def _update(self, work):
        work()
""",
}
ROUNDS, ENVS = 6, 3


@pytest.fixture
def trainer(monkeypatch, tmp_path):
    for name, source in FILES.items():
        Path("tianshou", name).parent.mkdir(parents=True)
        Path("tianshou", name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield Trainer()
    for name in [name for name in sys.modules if name.partition(".")[0] == "tianshou"]:
        del sys.modules[name]


class Env(gymnasium.Env):
    def step(self, action):
        spend(1)
        return 0, 0.0, False, False, {}


class Network(torch.nn.Linear):
    def forward(self, inputs):
        spend(2)
        return super().forward(inputs)


class Trainer:
    def __init__(self):
        self.collector = import_module("tianshou.data.collector").Collector()
        self.algorithm = import_module("tianshou.algorithm.algorithm_base").Algorithm()
        self.network, self.envs = Network(4, 1), [Env() for _ in range(ENVS)]
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=0.1)

    def step_all(self):
        self.network(torch.zeros(ENVS, 4))
        for env in self.envs:
            env.step(0)
        spend(4)  # storing the transitions

    def learn(self):
        spend(8)  # drawing the batch
        self.network(torch.zeros(16, 4)).sum().backward()
        self.optimizer.step()

    def test_step(self, collections):
        for _ in range(collections):
            self.collector.collect(self.step_all)

    def train(self, collect=None, tests=0):
        with profile(self.network, self.optimizer, warmup_steps=0, sample_stacks=False) as run:
            for _ in range(ROUNDS):
                (collect or self.collector.collect)(self.step_all)
                spend(16)  # checking the buffer
                self.algorithm._update(self.learn)
                self.test_step(tests)
        assert_sound(run.report)
        assert run.report.warnings == []
        return run.report


ROLLOUT_MS = {"rollout": 4 * ROUNDS, "rollout/policy": 2 * ROUNDS, "rollout/env_step": ENVS * ROUNDS}
# Nothing is watched for before an environment's first step, and what follows the first rollout is between steps.
TRAINING_MS = ROLLOUT_MS | {
    "rollout": 4 * ROUNDS + 2,
    "rollout/policy": 2 * ROUNDS - 2,
    "gradient/forward": (8 + 2) * ROUNDS - 8,
    "other": 16 * ROUNDS + 8,
}


def test_collecting_checking_and_drawing_a_batch_are_told_apart(trainer):
    report = trainer.train()
    assert own_ms(report) == TRAINING_MS
    assert (report.steps.count, report.steps.samples_per_step, report.steps.p50_s) == (ROUNDS, 16, pytest.approx(0.01))
    assert (report.counts["env_steps"].total, report.rollouts.policy_batch) == (ENVS * ROUNDS, ENVS)


@pytest.mark.parametrize("tests", [1, 3])
def test_the_collections_for_a_test_are_one_validation(trainer, tests):
    report = trainer.train(tests=tests)
    assert own_ms(report) == TRAINING_MS | {f"validation/{path}": tests * ms for path, ms in ROLLOUT_MS.items()}
    assert (report.phases["validation"].calls, report.counts["env_steps"].total) == (ROUNDS, ENVS * ROUNDS)


def test_the_users_mark_wins(trainer):
    report = trainer.train(phase("rollout/explore")(trainer.collector.collect))
    assert report.phases["rollout/explore"].seconds == pytest.approx(sum(ROLLOUT_MS.values()) / 1000)
    assert "rollout/env_step" not in report.phases


def test_an_error_in_a_collection_has_its_phase(trainer):
    with pytest.raises(ZeroDivisionError), profile(trainer.network, trainer.optimizer) as run:
        trainer.collector.collect(lambda: 1 / 0)
    assert run.report.error.phase == "rollout"
