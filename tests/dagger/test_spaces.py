"""Tuple and nested spaces, and those that cannot work."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from lightning_prof._errors import InputError
from tests.dagger import toys
from tests.dagger.toys import Classifier, Corridor, Nested, NestedWalker, buffer_of, events, fit, toy


def test_blackjacks_tuple_of_numbers_is_one_tensor():
    options = {"make_env": gymnasium.make, "env_ids": ["Blackjack-v1"], "win_fn": lambda end: end.total_reward > 0}
    module = toy(policy=Classifier(3), make_oracle=lambda: lambda hand, _: int(hand[0] < 17), mode="classic", **options)
    fit(module)
    buffer = buffer_of(module)
    assert buffer["observations"].shape[1:] == (3,)
    assert torch.equal(buffer["actions"][:, 0], (buffer["observations"][:, 0] < 17).long())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replay", "classic"])
def test_nested_observations_and_actions_are_learnt(mode):
    module = toys.nested_toy(mode=mode, replan_every=2, grad_steps_per_iteration=20, learning_rate=0.05, val_episodes=4)
    assert fit(module, 3).callback_metrics["val/win_rate"] == 1
    buffer = buffer_of(module)
    steps, parts = buffer["observations"]
    assert (steps.dtype, parts["position"].shape[1:]) == (torch.int64, (1,))
    move, force = buffer["actions"]["push"]
    assert (move.shape[1:], force.shape[1:]) == ((2,), (2, 1))
    assert torch.equal(move[:, 0], (parts["position"][:, 0] < 0).long())
    assert torch.equal(force[..., 0] == 0.5, buffer["valid"])
    assert buffer["valid"][:, 1].any()


def test_a_window_of_nested_actions_goes_on_while_the_learner_agrees_with_the_oracle():
    class Perfect(NestedWalker):
        def act(self, observations):
            moves = (observations[1]["position"] < 0).long()
            return {"push": (moves, torch.full((len(moves), 1, 1), 0.5))}

    module = toys.nested_toy(policy=Perfect(), mode="classic", beta=lambda iteration: 0.0, seed_episodes=0)
    fit(module, 1)
    buffer = buffer_of(module)
    assert torch.equal(buffer["valid"][:, 1], buffer["observations"][1]["position"][:, 0].abs() > 1)


@pytest.mark.slow
def test_a_batch_oracle_gives_nested_actions_and_the_run_resumes_exactly_with_workers():
    def oracle(observations):
        positions = observations[1]["position"]
        return {"push": ((positions[:, 0] < 0).long(), torch.full_like(positions, 0.5))}

    options = {"make_oracle": None, "batch_oracle": oracle, "mode": "classic", "num_workers": 2}
    toys.assert_resumes_exactly(partial(toys.nested_toy, **options))


def with_space(space, level="west"):
    """Only that level has it, and its observations are as declared."""

    def make_env(env_id):
        env = Corridor(env_id, trap=lambda env: env.note("step"), journal="journal")
        return TransformObservation(env, lambda _: space.sample(), space) if env_id == level else env

    return make_env


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(mission=spaces.Text(5)), r"level west: observation_space\['mission'\] is a Text space.*wrap"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Sequence(spaces.Discrete(2))]), r"space\[1\] is a Sequence space"),
        (spaces.Graph(spaces.Discrete(2), None), "observation_space is a Graph space"),
        (spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]), "is a OneOf space"),
        (spaces.Box(0, 1, (2,)), r"level east has observations of shape \[1\], but level west has \[2\]"),
    ],
)
def test_a_space_that_cannot_work_is_named_before_any_step(space, message, num_workers):
    with pytest.raises(InputError, match=message):
        fit(toy(make_env=with_space(space), num_workers=num_workers, seed_episodes=1))
    assert not events("journal", "step")
    assert sorted(events("journal", "close")) == sorted(events("journal", "make"))


def test_an_action_space_that_cannot_work_is_named():
    class Spoken(Corridor):
        action_space = spaces.Text(5)

    with pytest.raises(InputError, match="level east: action_space is a Text space"):
        fit(toy(make_env=Spoken))


def test_a_wrapper_may_drop_a_part_and_leave_the_declared_space_as_it_was():
    class Stale(Corridor):
        def __init__(self, env_id):
            super().__init__(env_id)
            self.observation_space = spaces.Dict({env_id: spaces.Text(5)})

    plain, stale = toy(), toy(make_env=Stale)
    fit(plain)
    fit(stale)
    toys.assert_identical(toys.state_of(stale), toys.state_of(plain))


def test_text_that_no_space_declares_is_named():
    def make_env(env_id):
        return TransformObservation(Nested(env_id), lambda seen: (*seen, np.str_("go home")), None)

    with pytest.raises(InputError, match=r"must be numbers whose shapes never change.*go home"):
        fit(toys.nested_toy(make_env=make_env))
