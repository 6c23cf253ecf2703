import csv
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from lightning_prof import ProfilerSuite
from lightning_prof._errors import InputError
from lightning_prof.dagger._randomness import FIRST_VALIDATION_SEED
from tests.dagger import toys
from tests.dagger.toys import Corridor, Scripted, assert_identical, buffer_of, events, fit, state_of, toy

journalled = partial(Corridor, journal="journal")


def flees(positions):
    return positions > 0


def goes_home(positions):
    return positions < 0


def test_it_learns_and_logs_each_iteration():
    module = toy(grad_steps_per_iteration=20, learning_rate=0.05, val_episodes=4)
    fit(module, 3, logger=CSVLogger(".", name="", version=""))
    rows = list(csv.DictReader(Path("metrics.csv").read_text().splitlines()))
    wins = [float(row["dagger/win_rate"]) for row in rows if row["dagger/win_rate"]]
    assert len(wins) == 3
    assert wins[0] < wins[-1] == 1
    assert [row["val/win_rate/west"] for row in rows if row["val/win_rate"]][-1] == "1.0"
    assert module.ema_policy.act(torch.tensor([[3.0], [-3.0]]))[:, 0].tolist() == [toys.LEFT, toys.RIGHT]


def test_the_oracle_replays_the_policys_seeds_and_validation_has_its_own():
    fit(toy(make_env=journalled, val_episodes=2), 2, num_sanity_val_steps=0)
    resets = events("journal", "reset")
    seeding, first, second = resets[:2], resets[2:18], resets[18:]
    for iteration in (first, second):
        assert iteration[:6] == iteration[6:12]
    assert first[12:] == second[12:]
    trained_on = [seed for _, _, seed in seeding + first[:6] + second[:6]]
    assert len(set(trained_on)) == 14
    assert not set(trained_on) & {seed for _, _, seed in first[12:]}


def test_only_episodes_that_the_policy_lost_are_added():
    lost = fit(toy(policy=Scripted(flees)), 1).callback_metrics
    won = fit(toy(policy=Scripted(goes_home)), 1).callback_metrics
    assert (lost["dagger/win_rate"], lost["dagger/episodes_added"]) == (0, 6)
    assert (won["dagger/win_rate"], won["dagger/episodes_added"]) == (1, 0)


@pytest.mark.parametrize(("efficiency", "added"), [(1.5, 3), (2.0, 1), (3.0, 0)])
def test_a_win_is_added_if_it_took_over_efficiency_times_the_oracles_steps(efficiency, added):
    calls = []

    def detour(positions):  # two steps more than the oracle's 1, 2, 3 and 4
        calls.append(None)
        return flees(positions) if len(calls) == 1 else goes_home(positions)

    module = toy(policy=Scripted(detour), episodes_per_iteration=4, num_envs=4, efficiency=efficiency)
    metrics = fit(module, 1).callback_metrics
    assert (metrics["dagger/win_rate"], metrics["dagger/episodes_added"]) == (1, added)


@pytest.mark.parametrize("blunder", [None, toys.LEFT])
def test_failed_oracle_episodes_are_counted_and_never_buffered(blunder):
    def lost_in_the_west(observation, last_action):
        return blunder if observation[0] < 0 else toys.LEFT

    module = toy(policy=Scripted(flees), make_oracle=lambda: lost_in_the_west)
    metrics = fit(module, 1).callback_metrics
    in_the_west = len(state_of(module)["dagger"]["curriculum"]["west"])
    assert metrics["dagger/oracle_failures"] == 1 + in_the_west > 1
    assert (buffer_of(module)["observations"] > 0).all()


def test_the_first_batch_is_drawn_after_the_collection():
    seen = []

    class Watching(Scripted):
        def loss(self, batch):
            seen.append(batch)
            return super().loss(batch)

    fit(toy(policy=Watching(flees), seed_episodes=0), 1)
    assert [tuple(batch.actions.shape) for batch in seen] == [(8, 2)] * 4
    assert not torch.equal(seen[0].observations, seen[1].observations)


def test_classic_mode_labels_the_states_that_the_learner_visits():
    module = toy(policy=Scripted(flees), mode="classic", beta=lambda iteration: 0.0, seed_episodes=0)
    fit(module, 1)
    buffer = buffer_of(module)
    assert len(buffer["valid"]) == 6 * 10
    assert buffer["observations"].abs().max() >= 10
    assert torch.equal(buffer["actions"][:, 0], goes_home(buffer["observations"][:, 0]).long())


def test_beta_is_the_share_of_steps_that_the_oracle_takes():
    moves = []

    def watching(observation, last_action):
        moves.append(last_action)
        return toys.LEFT

    options = {"env_ids": ["west"], "seed_episodes": 0, "episodes_per_iteration": 100, "mode": "classic"}
    module = toy(policy=Scripted(goes_home), make_oracle=lambda: watching, beta=lambda iteration: 0.8, **options)
    assert fit(module, 1).callback_metrics["dagger/beta"] == pytest.approx(0.8)
    assert moves.count(toys.LEFT) / (len(moves) - moves.count(None)) == pytest.approx(0.8, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replay", "classic"])
@pytest.mark.parametrize("envs", [{"num_envs": 1}, {"num_envs": 16}, {"num_envs": 3, "num_workers": 2}])
def test_a_seed_gives_the_same_run_however_many_envs_and_workers(mode, envs):
    base, other = toy(mode=mode, replan_every=2), toy(mode=mode, replan_every=2, **envs)
    fit(base, 3)
    fit(other, 3)
    assert_identical(state_of(other), state_of(base))


def test_envs_share_one_policy_call_and_are_reused_then_closed():
    sizes = []
    policy = Scripted(lambda positions: sizes.append(len(positions)) or flees(positions))
    fit(toy(policy=policy, make_env=journalled, env_ids=["east"], seed_episodes=0, replan_every=2), 2)
    assert sizes == [3] * (2 * 2 * 5)  # iterations, rounds of three envs, plans in ten steps
    assert len(events("journal", "make")) == len(events("journal", "close")) == 3


def test_episodes_are_cut_at_max_episode_steps():
    outcomes = []

    def judge(outcome):
        outcomes.append(outcome)
        return outcome.terminated

    fit(toy(policy=Scripted(flees), max_episode_steps=5, replan_every=2, win_fn=judge), 1)
    assert {(one.steps, one.truncated) for one in outcomes if not one.terminated} == {(5, True)}


def test_an_episode_is_truncated_at_max_episode_steps_though_a_label_was_missing():
    def slow_to_start(observation, last_action):
        return None if last_action is None else toys.LEFT

    options = {"mode": "classic", "beta": lambda iteration: 0.0, "seed_episodes": 0, "max_episode_steps": 5}
    module = toy(policy=Scripted(flees), make_oracle=lambda: slow_to_start, win_fn=lambda end: end.truncated, **options)
    metrics = fit(module, 1).callback_metrics
    assert (metrics["dagger/episode_steps"], metrics["dagger/win_rate"]) == (5, 1)


def test_an_episode_is_judged_before_its_env_is_used_again():
    class Reporting(Corridor):
        def step(self, action):
            return *super().step(action)[:4], {"position": self.position}

    def is_home(outcome):
        return outcome.info["position"][0] == 0

    options = {"env_ids": ["east"], "episodes_per_iteration": 4, "num_envs": 1, "max_episode_steps": 2}
    module = toy(policy=Scripted(goes_home), make_env=Reporting, win_fn=is_home, seed_episodes=4, **options)
    metrics = fit(module, 1).callback_metrics
    assert (metrics["dagger/win_rate"], metrics["dagger/oracle_failures"]) == (0.5, 4)  # from 1 and 2, not 3 and 4


@pytest.mark.parametrize("writer", ["oracle", "oracle into last_action", "env"])
def test_labels_are_safe_from_code_that_writes_actions_in_place(writer):
    shared = np.zeros(1)

    def echo(observation, last_action):
        return np.positive(observation, out={"oracle": shared, "oracle into last_action": last_action}.get(writer))

    class Scaling(Corridor):
        def step(self, action):
            action *= 2 if writer == "env" else 1
            return super().step(toys.LEFT)

    class Idle(toys.Walker):
        def loss(self, batch):
            return self.net(batch.observations).sum()

    module = toy(policy=Idle(), make_env=Scaling, make_oracle=lambda: echo, env_ids=["east"], mode="classic")
    fit(module, 1)
    assert_identical(buffer_of(module)["actions"][:, 0], buffer_of(module)["observations"])


@pytest.mark.slow
def test_dict_observations_and_continuous_actions():
    def make_env(env_id):
        env = gymnasium.make(env_id)
        space = gymnasium.spaces.Dict(state=env.observation_space)
        return gymnasium.wrappers.TransformObservation(env, lambda state: {"state": state}, space)

    class Linear(torch.nn.Linear):
        def act(self, observations):
            return self(observations["state"])[:, None]

        def loss(self, batch):
            return (self.act(batch.observations) - batch.actions[:, :1]).square().mean()

    def brake(observation, last_action):
        return np.array([-0.2 * observation["state"][2]])

    options = {"env_ids": ["Pendulum-v1"], "mode": "classic", "seed_episodes": 0, "max_episode_steps": 10}
    module = toy(policy=Linear(3, 1), make_env=make_env, make_oracle=lambda: brake, learning_rate=0.05, **options)
    fit(module, 25)
    assert module.policy.weight[0].tolist() == pytest.approx([0, 0, -0.2], abs=0.05)


def test_the_average_moves_once_for_each_optimizer_step():
    module = toy()
    fit(module, 2, accumulate_grad_batches=2)
    assert module.state_dict()["ema_updates"] == 4
    assert not torch.equal(module.ema_policy.net[0].weight, module.policy.net[0].weight)


def test_validation_runs_alone_and_can_stop_training():
    (metrics,) = toys.trainer().validate(toy(policy=Scripted(goes_home), val_episodes=4), verbose=False)
    assert (metrics["val/win_rate"], metrics["val/episode_steps"]) == (1, 2.5)
    stop = EarlyStopping("val/win_rate", mode="max", stopping_threshold=0.9)
    assert fit(toy(policy=Scripted(goes_home), val_episodes=4), 9, callbacks=[stop]).current_epoch == 1


def test_the_mean_return_is_logged():
    class Costly(Corridor):
        def step(self, action):
            position, _, *rest = super().step(action)
            return position, -2.0, *rest

    options = {"episodes_per_iteration": 4, "val_episodes": 4}  # from 1, 2, 3 and 4 steps away
    metrics = fit(toy(policy=Scripted(goes_home), make_env=Costly, **options), 1).callback_metrics
    assert metrics["dagger/episode_return"] == metrics["val/episode_return"] == -5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 1),
        ({"num_workers": 1, "seed_episodes": 0}, 1),
        ({"win_fn": lambda end: False}, 0),
        ({"make_env": Corridor}, 0),
    ],
)
def test_an_env_that_never_sets_is_success_draws_one_warning_unless_there_is_a_win_fn(options, count):
    class Silent(Corridor):
        def step(self, action):
            return *super().step(action)[:4], {}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(toy(**{"make_env": Silent, "mode": "classic", "val_episodes": 1} | options))
    assert sum("info['is_success'], and there is no win_fn" in str(one.message) for one in caught) == count


@pytest.mark.slow
def test_profiling_leaves_the_run_as_it_was():
    plain, profiled = toy(val_episodes=1), toy(val_episodes=1)
    fit(plain)
    suite = ProfilerSuite(dirpath="profile")
    fit(profiled, callbacks=[suite])
    assert_identical(state_of(profiled), state_of(plain))
    assert suite.report.phases["rollout"].calls == 2


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_a_bar_shows_while_collecting(bar, capsys):
    shown = []
    progress_bar = bar()

    def look(env):
        tasks = progress_bar.progress.tasks if bar is RichProgressBar else []
        shown.extend([capsys.readouterr().err, *(task.description for task in tasks)])

    fit(toy(make_env=partial(Corridor, trap=look)), 1, enable_progress_bar=True, callbacks=[progress_bar])
    assert "Collecting" in "".join(shown)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": 0}, "num_envs must be a whole number, 1 or more; got 0"),
        ({"batch_size": 1.5}, "batch_size must be a whole number"),
        ({"num_workers": 4}, "at most num_envs"),
        ({"replan_every": 3}, "at most seq_len"),
        ({"env_ids": 5}, "one or more level names"),
        ({"env_ids": []}, "one or more level names"),
        ({"env_ids": ["east", "east"]}, "free of repeats"),
        ({"mode": "dagger"}, "'replay' or 'classic'"),
        ({"beta": "cosine"}, "'linear', 'exponential' or a function"),
        ({"ema_decay": float("nan")}, "ema_decay must be a number from 0 to 1"),
        ({"policy": torch.nn.Linear(1, 1)}, "the methods act and loss"),
        ({"mode": "classic", "beta": lambda iteration: 2}, r"beta\(0\) must be a number from 0 to 1"),
        ({"seq_len": 3, "replan_every": 3}, "policy.act must return a tensor of shape"),
        ({"make_env": gymnasium.make, "env_ids": ["CartPol-v1"]}, "unknown level 'CartPol-v1'.*CartPole"),
        ({"win_fn": lambda outcome: False}, "the buffer is empty.*failed 8 of 8 episodes"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fit(toy(**options))


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("mode", ["replay", "classic"])
def test_the_steps_and_episodes_of_training_are_counted(mode, num_workers):
    class Counting(Corridor):
        def reset(self, *, seed=None, options=None):
            self.is_training = seed < FIRST_VALIDATION_SEED
            self.note("episode" if self.is_training else "evaluation")
            return super().reset(seed=seed)

        def step(self, action):
            self.note("move" if self.is_training else "evaluation")
            return super().step(action)

    suite = ProfilerSuite(dirpath="profile")
    make_env = partial(Counting, journal="journal")
    fit(toy(mode=mode, num_workers=num_workers, make_env=make_env, val_episodes=2), callbacks=[suite])
    assert events("journal", "evaluation")
    assert {name: one.total for name, one in suite.report.counts.items()} == {
        "env_steps": len(events("journal", "move")),
        "episodes": len(events("journal", "episode")),
    }
