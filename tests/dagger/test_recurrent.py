"""Policies that carry a state through each episode."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from lightning_prof._errors import InputError
from lightning_prof.dagger._windows import cut_sequences
from tests.dagger.toys import Corridor, Walker, assert_resumes_exactly, fit, toy


class Recall(gymnasium.Env):
    """The first observation shows which action will win at the last step, two to four steps later."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, env_id):
        pass

    def reset(self, *, seed=None, options=None):
        self.answer, self.steps_left = seed % 2, 3 + seed % 3
        return np.float32([2 * self.answer - 1]), {}

    def step(self, action):
        self.steps_left -= 1
        won = not self.steps_left and action == self.answer
        return np.float32([0]), float(won), not self.steps_left, False, {"is_success": won}


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, num_layers=2, dropout=0.1, batch_first=True), nn.Linear(8, 2)

    def initial_state(self, batch_size):
        return self.head.weight.new_zeros(2, batch_size, 8), self.head.weight.new_zeros(2, batch_size, 8)

    def act(self, observations, state):
        outputs, state = self.lstm(observations[:, None], state)
        return self.head(outputs).argmax(-1), state

    def loss(self, batch):
        logits = self.head(self.lstm(batch.observations)[0])
        return nn.functional.cross_entropy(logits[batch.valid], batch.actions[batch.valid])


def recalling(**options):
    torch.manual_seed(0)
    task = {"make_env": Recall, "env_ids": ["recall"], "make_oracle": lambda env: lambda *_: env.answer}
    return toy(**{"policy": Lstm(), "recurrent": True, "seq_len": 5, "learning_rate": 0.03} | task | options)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replay", "classic"])
def test_an_lstm_learns_what_only_a_memory_can(mode):
    module = recalling(mode=mode, val_episodes=12, grad_steps_per_iteration=30, seed_episodes=6)
    assert fit(module, 3).callback_metrics["val/win_rate"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
def test_each_episode_has_its_own_state_which_also_follows_the_oracles_steps(num_workers):
    seen = []

    class Counted(Corridor):
        def reset(self, *, seed=None, options=None):
            return {"position": super().reset(seed=seed)[0], "step": 0}, {}

        def step(self, action):
            position, *rest = super().step(action)
            return {"position": position, "step": self.steps}, *rest

    class Counting(Walker):
        def initial_state(self, batch_size):
            return {"steps": torch.zeros(batch_size, dtype=torch.long)}

        def act(self, observations, state):
            seen.append((observations["step"].tolist(), state["steps"].tolist()))
            return super().act(observations["position"]), {"steps": state["steps"].add_(1)}

        def loss(self, batch):
            return self.net(batch.observations["position"]).mean()

    options = {"mode": "classic", "beta": lambda iteration: 0.7, "privileged_fn": lambda env, *_: env.position}
    fit(toy(policy=Counting(), recurrent=True, make_env=Counted, num_workers=num_workers, val_episodes=2, **options))
    assert all(steps == remembered for steps, remembered in seen)
    assert any(0 in steps and max(steps) > 0 for steps, _ in seen)  # an episode has joined others under way


def test_an_episode_is_cut_into_consecutive_sequences_that_keep_its_unlabelled_steps():
    labels = [1, None, None, None, 5, 6, 7]
    sequences = cut_sequences(list(range(10, 17)), labels, [0] * 7, 2)
    assert sequences["observations"].tolist() == [[10, 11], [14, 15], [16, 0]]
    assert sequences["actions"].tolist() == [[1, 0], [5, 6], [7, 0]]
    assert sequences["valid"].tolist() == [[True, False], [True, True], [True, False]]


@pytest.mark.slow
def test_it_resumes_exactly_with_workers():
    assert_resumes_exactly(lambda: recalling(mode="classic", num_workers=2, val_episodes=2))


@pytest.mark.parametrize(
    ("precision", "expected"), [("bf16-mixed", {torch.float32, torch.bfloat16}), ("64-true", {torch.float64})]
)
def test_the_state_follows_the_trainers_precision(precision, expected):
    dtypes = set()

    class Cell(Walker):
        def initial_state(self, batch_size):
            return self.net[0].weight.new_zeros(batch_size, 2)

        def act(self, observations, state):
            dtypes.add(state.dtype)
            return (state + self.net(observations)).argmax(-1)[:, None], self.net(observations)

        def loss(self, batch):
            return self.net(batch.observations).mean()

    fit(recalling(policy=Cell()), precision=precision)
    assert dtypes == expected


def test_a_checkpoint_of_sequences_is_not_read_as_windows():
    fit(recalling(), 1).save_checkpoint("run.ckpt")
    with pytest.raises(InputError, match="trained with recurrent=True"):
        toy(seq_len=5).on_load_checkpoint(torch.load("run.ckpt", weights_only=True))


def broken(**methods):
    return type("Broken", (Lstm,), methods)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recurrent": False}, "recurrent must be True for a policy whose act takes a state"),
        ({"policy": Walker()}, r"initial_state\(batch_size\) and act\(observations, state\)"),
        ({"seq_len": 1}, "seq_len must be 2 or more for a recurrent policy"),
        ({"replan_every": 2}, "replan_every must be 1 for a recurrent policy"),
        ({"policy": broken(initial_state=lambda self, size: None)}, "one dimension of that size.*held None"),
        ({"policy": broken(initial_state=lambda self, size: torch.zeros(8))}, r"one dimension of that size.*\(8,\)"),
        ({"policy": broken(act=lambda self, seen, state: seen)}, r"must return \(plans, state\)"),
        ({"policy": broken(act=lambda self, seen, state: (seen, state[0]))}, "a state of the shapes that it got"),
    ],
)
def test_bad_recurrent_policies_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fit(recalling(**options))
