"""Starting the buffer from recorded episodes, and behaviour cloning on them."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation

from lightning_prof._errors import InputError
from lightning_prof.dagger import EnvError
from lightning_prof.dagger._arrays import map_leaves
from lightning_prof.workloads.grid_dagger import GridDAgger
from tests.dagger import toys
from tests.dagger.toys import LEFT, RIGHT, Classifier, Corridor, assert_identical, buffer_of, fit, state_of, toy

EAST = {"observations": np.array([[3.0], [2.0], [1.0]]), "actions": np.array([LEFT] * 3)}
WEST = {"observations": np.array([[-2.0], [-1.0], [0.0]]), "actions": np.array([RIGHT] * 2)}  # with its last state
END_TO_END = {"observations": np.array([[3.0], [2.0], [1.0], [-2.0], [-1.0]]), "actions": np.array([0, 0, 0, 1, 1])}

cloning = partial(toy, demonstrations=[EAST, WEST], seed_episodes=0, bc_iterations=1)


def in_a_file():
    np.savez("recorded.npz", **END_TO_END, terminals=np.zeros(5), timeouts=np.arange(5) == 2)
    return np.load("recorded.npz")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recorded",
    [
        lambda: [EAST, WEST],
        lambda: ({name: array.tolist() for name, array in episode.items()} for episode in (EAST, WEST)),
        lambda: [{name: torch.from_numpy(array) for name, array in episode.items()} for episode in (EAST, WEST)],
        lambda: END_TO_END | {"terminations": np.arange(5) == 2},
        in_a_file,
    ],
    ids=["episodes", "a generator of lists", "tensors", "end to end", "npz"],
)
def test_windows_stop_at_the_end_of_each_recorded_episode(recorded):
    module = cloning(demonstrations=recorded())
    fit(module, 1)
    buffer = buffer_of(module)
    assert buffer["observations"][:, 0].tolist() == [3, 2, 1, -2, -1]
    assert buffer["actions"].tolist() == [[0, 0], [0, 0], [0, 0], [1, 1], [1, 0]]
    assert buffer["valid"].sum(1).tolist() == [2, 2, 1, 2, 1]


def test_cloning_asks_no_oracle_and_then_dagger_starts_its_beta_schedule():
    asked = []
    options = {"bc_iterations": 2, "grad_steps_per_iteration": 20, "learning_rate": 0.05, "val_episodes": 4}
    module = cloning(make_oracle=lambda: asked.append(None) or toys.homing, mode="classic", **options)
    metrics = fit(module, 2).callback_metrics
    assert (len(asked), metrics["dagger/buffer_size"], metrics["val/win_rate"]) == (0, 5, 1)
    assert "dagger/win_rate" not in metrics
    metrics = fit(module, 1).callback_metrics
    assert (len(asked), metrics["dagger/beta"], metrics["dagger/episodes_added"]) == (6, 1, 6)


@pytest.mark.slow
def test_a_run_resumes_exactly_from_cloning_and_from_after_it():
    toys.assert_resumes_exactly(partial(cloning, mode="classic", seed_episodes=2, num_workers=2))


def test_demonstrations_are_not_added_again_after_the_seeding_failed():
    failed = cloning(seed_episodes=2, make_env=partial(Corridor, trap=toys.explode))
    with pytest.raises(EnvError):
        fit(failed)
    unbroken, resumed = cloning(seed_episodes=2), cloning(seed_episodes=2)
    resumed.on_load_checkpoint(state_of(failed))
    fit(unbroken)
    fit(resumed)
    assert_identical(state_of(resumed), state_of(unbroken))


def test_recorded_dicts_take_the_order_of_the_envs_keys():
    def make_env(env_id):
        return TransformObservation(Corridor(env_id), lambda seen: {"z": seen, "a": -seen}, None)

    episode = EAST | {"observations": {"a": -EAST["observations"], "z": EAST["observations"]}}
    module = cloning(policy=Classifier(2), make_env=make_env, demonstrations=[episode])
    fit(module, 1)
    assert list(buffer_of(module)["observations"]) == ["z", "a"]


def test_a_buffer_too_small_for_them_is_named():
    with pytest.warns(UserWarning, match="make 5 windows, and the buffer keeps only the last 4"):
        fit(cloning(buffer_capacity=4), 1)


def test_they_stay_out_of_the_saved_hyperparameters():
    assert "demonstrations" not in GridDAgger(demonstrations=[EAST]).hparams


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is set to None")
@pytest.mark.parametrize("task", ["Blackjack", "nested"])
def test_a_minari_dataset_gives_the_buffer_that_the_oracles_own_episodes_would(task, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    if task == "nested":
        make_env, level, oracle, policy = toys.Nested, "east", toys.nested_homing, toys.NestedWalker()
    else:
        make_env, level, oracle, policy = (
            gymnasium.make,
            "Blackjack-v1",
            lambda hand, _: int(hand[0] < 17),
            Classifier(3),
        )
    seeds = []
    options = {"make_env": make_env, "env_ids": [level], "make_oracle": lambda: oracle, "policy": policy}
    played = toy(seed_episodes=5, bc_iterations=1, win_fn=lambda end: seeds.append(end.seed) or True, **options)
    fit(played, 1)

    def by_part(values):
        return map_leaves(lambda *parts: np.array(parts), *values)

    env, episodes = make_env(level), []
    for seed in seeds:  # Minari's own DataCollector needs JAX
        observations, actions, ends = [env.reset(seed=seed)[0]], [], []
        while not any(ends):
            actions.append(oracle(observations[-1], None))
            observation, _, ended, _, _ = env.step(actions[-1])
            observations.append(observation)
            ends.append(ended)
        rest = {"rewards": [0.0] * len(ends), "terminations": ends, "truncations": [False] * len(ends)}
        episodes.append(
            minari.data_collector.EpisodeBuffer(observations=by_part(observations), actions=by_part(actions), **rest)
        )
    minari.create_dataset_from_buffers(
        "test/oracle-v0", episodes, observation_space=env.observation_space, action_space=env.action_space
    )
    recorded = cloning(demonstrations=minari.load_dataset("test/oracle-v0"), **options)
    fit(recorded, 1)
    assert_identical(buffer_of(recorded), buffer_of(played))


@pytest.mark.parametrize(
    ("demonstrations", "message"),
    [
        ("pen/expert-v2", r"minari.load_dataset\(name\) or numpy.load\(path\) returns; got 'pen/expert-v2'"),
        (None, "bc_iterations must be 0 without demonstrations or seed_episodes"),
        ([], "holds no steps"),
        ([EAST, {"obs": [], "acts": []}], r"record 1: it has no 'observations'; its keys are \['obs', 'acts'\]"),
        ([(1, 2)], "it has no 'observations'; it is a tuple"),
        (EAST | {"actions": [0]}, "3 observations and 1 actions"),
        (EAST | {"actions": 0}, "'actions' must have one row for each step"),
        (EAST | {"terminals": [True]}, "the size of terminals must be that of actions"),
        (EAST | {"observations": np.zeros((3, 2))}, r"have the shape \[2\], but the env's have \[1\]"),
        ([EAST, EAST | {"actions": np.zeros((3, 1))}], "and any demonstrations, must have the same"),
    ],
)
def test_bad_demonstrations_are_named(demonstrations, message):
    with pytest.raises(InputError, match=message):
        fit(cloning(demonstrations=demonstrations))
