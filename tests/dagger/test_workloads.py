import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from benchmarks.dagger_oracle import TARGETS, play
from lightning_prof._errors import InputError
from lightning_prof.workloads import _grid as grid
from lightning_prof.workloads._levels import MAZE_SIZES, make_level
from lightning_prof.workloads._map_encoder import SYMMETRIES, MapEncoder, turned_actions
from lightning_prof.workloads._oracle import GridOracle
from lightning_prof.workloads.grid_dagger import GridDAgger
from lightning_prof.workloads.step_benchmark import FixedBatch
from tests.dagger.toys import assert_identical, fit, state_of

NORTH, EAST, SOUTH, WEST = range(4)
SMALL = {"env_ids": ["Maze-5x5"], "seed_episodes": 2, "episodes_per_iteration": 4, "val_episodes": 1}
SMALL |= {"grad_steps_per_iteration": 2, "batch_size": 8, "width": 32, "seed": 0}
MINIHACK_LEVELS = [level for level in TARGETS if level.startswith("MiniHack")]


def drawn(*rows):
    chars = np.full((grid.HEIGHT, grid.WIDTH), grid.BLANK, np.uint8)
    for number, row in enumerate(rows):
        chars[5 + number, 5 : 5 + len(row)] = list(row.encode())
    return chars


def small(**options):
    torch.manual_seed(0)
    return GridDAgger(**SMALL | options)


def test_the_maze_is_a_sound_gymnasium_env():
    maze = make_level("Maze-9x9")
    check_env(maze, skip_render_check=True)
    assert len({maze.reset(seed=seed) and maze._map.tobytes() for seed in range(20)}) == 20


@pytest.mark.slow
@pytest.mark.parametrize("level", MAZE_SIZES)
def test_the_oracle_wins_every_maze(level):
    maze = make_level(level)
    assert all(play(maze, seed)[0] for seed in range(15))


def test_the_oracle_takes_the_shortest_way_but_no_diagonal_through_a_door():
    assert GridOracle()(drawn("@..", "...", "..>"), None) == grid.MOVES.index((1, 1))
    assert GridOracle()(drawn("@|", "..>"), None) == grid.MOVES.index((1, 1))
    assert GridOracle()(drawn("@|", ".'>"), None) == SOUTH


def test_the_oracle_does_not_go_back_to_a_dead_end():
    oracle = GridOracle()
    assert oracle(drawn("@...."), None) == EAST
    assert oracle(drawn(".@..."), EAST) == EAST
    assert oracle(drawn("..@.."), EAST) == EAST


def test_the_oracle_kicks_a_door_that_does_not_open_and_searches_a_dead_end():
    oracle, locked = GridOracle(), drawn("---", "|@+", "---")
    assert [oracle(locked, None), oracle(locked, EAST), oracle(locked, grid.KICK)] == [EAST, grid.KICK, grid.KICK]
    assert GridOracle()(drawn("@"), None) == grid.SEARCH


def test_a_symmetry_turns_the_map_and_the_actions_alike():
    def goal_at(move):
        chars = drawn("...", ".@.", "...")
        chars[6 + grid.MOVES[move][0], 6 + grid.MOVES[move][1]] = grid.GOAL
        return chars

    encoder = MapEncoder(32)
    grids = torch.tensor(np.stack([goal_at(move) for move in range(8)]))
    for symmetry in range(SYMMETRIES):
        turned = encoder(grids, torch.full((8,), symmetry))
        torch.testing.assert_close(turned, encoder(grids[turned_actions()[symmetry, :8]]))
    assert len(turned_actions().unique(dim=0)) == SYMMETRIES


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("steps", [1, 3, 20])
def test_a_plan_is_fully_unmasked_from_one_encoding(schedule, steps):
    planner = small(denoising_steps=steps, noise_schedule=schedule).policy
    calls = []
    planner.encoder.register_forward_hook(lambda *_: calls.append("encode"))
    planner.action_head.register_forward_hook(lambda *_: calls.append("denoise"))
    plans = planner.act(torch.tensor(drawn("@.>"))[None])
    assert plans.shape == (1, 8)
    assert plans[0, 0] in (EAST, grid.KICK, grid.SEARCH)
    assert plans.max() < grid.NUM_ACTIONS
    assert calls == ["encode"] + ["denoise"] * min(steps, 8)


@pytest.mark.slow
def test_the_planner_resumes_to_the_same_bits_and_loads_alone():
    whole, resumed = small(), small()
    fit(whole, 2)
    fit(small(), 1).save_checkpoint("half.ckpt")
    fit(resumed, 2, "half.ckpt").save_checkpoint("whole.ckpt")
    assert_identical(state_of(resumed), state_of(whole))
    assert_identical(state_of(GridDAgger.load_from_checkpoint("whole.ckpt", weights_only=True)), state_of(whole))


def test_a_function_among_the_options_stays_out_of_the_checkpoint():
    fit(small(mode="classic", beta=lambda iteration: 0.5), 1).save_checkpoint("run.ckpt")
    assert "beta" not in torch.load("run.ckpt", weights_only=True)["hyper_parameters"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_each_precision_trains(precision):
    module = small(collect_on_cpu=True, empty_cuda_cache=True)
    assert fit(module, 2, precision=precision, gradient_clip_val=1.0).callback_metrics["train/loss"].isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("collect_on_cpu", [False, True])
def test_it_trains_on_a_gpu(collect_on_cpu):
    module = small(collect_on_cpu=collect_on_cpu, empty_cuda_cache=True)
    trainer = fit(module, 2, accelerator="cuda", devices=1, precision="16-mixed", gradient_clip_val=1.0)
    assert trainer.callback_metrics["train/loss"].isfinite()


@pytest.mark.slow
def test_the_loss_compiles_into_one_graph():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert fit(small(compile=True), 2).callback_metrics["train/loss"].isfinite()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (small, {"depth": True}, "depth must be a whole number, 1 or more; got True"),
        (small, {"heads": 3}, "width must be a multiple of heads, which is 3; got 32"),
        (small, {"noise_schedule": "flat"}, "noise_schedule must be 'linear' or 'cosine'; got 'flat'"),
        (small, {"goal_loss_weight": "high"}, "goal_loss_weight must be a number, 0 or more; got 'high'"),
        (FixedBatch, {"steps": 0}, "steps must be 1 or more"),
    ],
)
def test_bad_options_are_named(make, options, message):
    with pytest.raises(InputError, match=message):
        make(**options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minihack", None)
    with pytest.raises(InputError, match=r"minihack extra.*pip install minihack 'setuptools<81'"):
        small(env_ids=["MiniHack-Room-Random-5x5-v0"])


@pytest.mark.slow
@pytest.mark.parametrize("level", MINIHACK_LEVELS)
def test_the_oracle_meets_its_target_on_minihack(level):
    with closing(make_level(level)) as env:
        assert np.mean([play(env, seed)[0] for seed in range(100)]) >= TARGETS[level]


@pytest.mark.slow
def test_minihack_runs_alike_in_one_reused_env_and_in_many_workers():
    options = {"env_ids": MINIHACK_LEVELS, "episodes_per_iteration": 8, "max_episode_steps": 40}
    one, many = small(num_envs=1, **options), small(num_envs=4, num_workers=2, **options)
    fit(one, 2)
    fit(many, 2)
    assert_identical(state_of(many), state_of(one))
