"""Oracles that read the simulator, and oracles that label a whole batch."""

import multiprocessing
import os
import random

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from lightning_prof._errors import InputError
from lightning_prof.dagger import EnvError
from tests.dagger.toys import (
    LEFT,
    RIGHT,
    Classifier,
    Corridor,
    assert_identical,
    assert_resumes_exactly,
    buffer_of,
    fit,
    homing,
    state_of,
    toy,
    trainer,
)


class Telling(Corridor):
    """Its `info` holds the very array that it goes on to write into."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"secret": self.position}

    def step(self, action):
        *transition, info = super().step(action)
        return *transition, info | {"secret": self.position}


def homing_batch(positions):
    return (positions[:, 0] < 0).long()


def from_env(env, observation, info):
    return env.position


def from_info(env, observation, info):
    return info["secret"]


def made_from_env(env):
    return lambda observation, last_action: homing(env.position, last_action)


ORACLES = {
    "made from the env": {"make_oracle": made_from_env},
    "reads the env": {"privileged_fn": from_env},
    "reads info": {"privileged_fn": from_info},
    "batched": {"make_oracle": None, "batch_oracle": homing_batch},
    "batched and privileged": {"make_oracle": None, "batch_oracle": homing_batch, "privileged_fn": from_info},
}


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("mode", ["replay", "classic"])
@pytest.mark.parametrize("kind", ORACLES)
def test_every_kind_of_oracle_gives_the_run_of_a_plain_one_that_knows_the_same(kind, mode, num_workers):
    plain = toy(mode=mode, replan_every=2)
    other = toy(mode=mode, replan_every=2, make_env=Telling, num_workers=num_workers, **ORACLES[kind])
    fit(plain)
    fit(other)
    assert_identical(state_of(other), state_of(plain))


@pytest.mark.parametrize("kind", ["made from the env", "reads the env", "batched and privileged"])
def test_the_policy_never_sees_what_a_privileged_oracle_does(kind):
    class Dark(Telling):
        def reset(self, *, seed=None, options=None):
            return np.zeros(1), super().reset(seed=seed)[1]

        def step(self, action):
            return np.zeros(1), *super().step(action)[1:]

    module = toy(make_env=Dark, mode="classic", **ORACLES[kind])
    assert fit(module, 1).callback_metrics["dagger/win_rate"] == 1
    assert not buffer_of(module)["observations"].any()
    assert set(buffer_of(module)["actions"][:, 0].tolist()) == {LEFT, RIGHT}


@pytest.mark.slow
def test_an_oracle_made_from_the_env_lives_for_one_episode_in_its_worker():
    def make_oracle(env):
        seed, given = env.seed, []

        def oracle(observation, last_action):
            assert (os.getpid() != parent, env.seed, env.steps) == (True, seed, len(given))
            assert last_action == (given[-1] if given else None)
            given.append(homing(observation, last_action))
            return given[-1]

        return oracle

    parent = os.getpid()
    assert fit(toy(make_oracle=make_oracle, num_workers=2)).callback_metrics["dagger/oracle_failures"] == 0


@pytest.mark.slow
def test_an_oracle_that_draws_random_numbers_in_a_worker_resumes_exactly():
    def make_oracle(env):
        return lambda observation, last_action: (random.random() + np.random.rand() + torch.rand(()).item() > 1.5) * 1

    assert_resumes_exactly(lambda: toy(make_oracle=make_oracle, mode="classic", num_workers=2))


def test_validation_asks_no_oracle():
    (metrics,) = trainer().validate(toy(privileged_fn=lambda *_: 1 / 0, val_episodes=1), verbose=False)
    assert metrics["val/episode_steps"] > 0


def test_a_network_labels_all_envs_in_one_call_and_is_neither_trained_nor_saved():
    calls = []

    class Teacher(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, dtype=torch.float64)

        def forward(self, positions):
            calls.append((len(positions), positions.dtype, torch.is_grad_enabled(), self.training))
            return 1 - homing_batch(self.norm(positions))  # away from home, so that every episode lasts ten steps

    module = toy(make_oracle=None, batch_oracle=Teacher(), mode="classic", seed_episodes=3)
    fit(module, 1)
    assert calls == [(3, torch.float64, False, False)] * 30
    assert not [key for key in module.state_dict() if "norm" in key]


def test_a_batch_oracle_may_leave_single_states_unlabelled():
    def only_the_east(positions):
        return [LEFT if position > 0 else None for position in positions[:, 0]]

    module = toy(make_oracle=None, batch_oracle=only_the_east, mode="classic")
    assert fit(module, 1).callback_metrics["dagger/oracle_failures"] > 0
    assert (buffer_of(module)["observations"] > 0).all()


@pytest.mark.slow
def test_a_stable_baselines3_model_is_a_batch_oracle():
    model = pytest.importorskip("stable_baselines3").PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")

    def predict(observations):
        return model.predict(observations.numpy(), deterministic=True)[0]

    options = {"make_env": gymnasium.make, "env_ids": ["CartPole-v1"], "win_fn": lambda outcome: True}
    module = toy(policy=Classifier(4), make_oracle=None, batch_oracle=predict, mode="classic", **options)
    fit(module)
    buffer = buffer_of(module)
    assert buffer["actions"][:, 0].tolist() == predict(buffer["observations"]).tolist()
    assert len(buffer["actions"][:, 0].unique()) == 2
    with pytest.raises(EnvError, match="wrap it in a function that returns its actions alone"):
        fit(toy(policy=Classifier(4), make_oracle=None, batch_oracle=model.policy, **options))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"privileged_fn": lambda env, observation, info: 1 / 0}, "privileged_fn failed on"),
        ({"make_oracle": lambda env: 1 / 0}, "The oracle failed on"),
        ({"make_oracle": None, "batch_oracle": lambda observations: 1 / 0}, "batch_oracle failed on a batch of"),
    ],
)
def test_an_oracle_that_raises_is_named(options, named, num_workers):
    with pytest.raises(EnvError, match=rf"{named} level east with seed \d+.*ZeroDivisionError"):
        fit(toy(num_workers=num_workers, **options))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_oracle": None}, "exactly one of make_oracle"),
        ({"batch_oracle": homing_batch}, "exactly one of make_oracle"),
        ({"make_oracle": homing}, "make_oracle must be a function of nothing or of the env"),
        ({"privileged_fn": lambda env: env}, r"privileged_fn must be a function of \(env, observation, info\)"),
        ({"make_oracle": None, "batch_oracle": homing}, "batch_oracle must be a function of a batch"),
        ({"make_oracle": None, "batch_oracle": lambda batch: 0}, "one action for each of its 2 observations"),
        ({"make_oracle": None, "batch_oracle": lambda batch: (homing_batch(batch), None)}, r"predict.*\[0\]"),
    ],
)
def test_bad_oracles_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fit(toy(**options))
