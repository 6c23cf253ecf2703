"""Two real processes on loopback. Run as a module, this file is the training script."""

import os
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_prof import ProfilerSuite, Report
from tests.dagger import toys
from tests.dagger.test_demonstrations import EAST, WEST
from tests.dagger.test_oracles import from_env, homing_batch
from tests.dagger.test_recurrent import Lstm
from tests.processes import python

pytestmark = pytest.mark.slow


def train(name, trap=None, ckpt_path=None, strategy="ddp", recurrent=False):
    trap = trap and partial(toys.on_rank_1, getattr(toys, trap))
    make_env = partial(toys.Corridor, journal=f"{name}.journal", trap=trap)
    torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))  # as in a run that nobody seeded
    task = {"policy": toys.Walker(1.0), "seed": torch.initial_seed()}
    if recurrent:
        task |= {"policy": Lstm(), "recurrent": True, "demonstrations": [EAST, WEST], "bc_iterations": 1}
        task |= {"make_oracle": None, "batch_oracle": homing_batch, "privileged_fn": from_env, "num_workers": 1}
    module = toys.toy(make_env=make_env, val_episodes=1, **task)
    callbacks = [ProfilerSuite(dirpath=name), ModelCheckpoint(name, "{epoch}", save_top_k=-1)]
    options = {"devices": 2, "strategy": strategy, "callbacks": callbacks, "enable_checkpointing": True}
    trainer = toys.fit(module, 2, ckpt_path, **options)
    state = toys.state_of(module) | {"metrics": trainer.callback_metrics}
    del state["metrics"]["train/loss"]
    torch.save(state, f"{name}-rank{trainer.global_rank}.pt")


def launch(status=0, **arguments):
    pairs = [f"{key}={value}" for key, value in arguments.items()]
    return python(__file__, *pairs, environment={"MASTER_ADDR": "127.0.0.1"}, status=status)


def states(name):
    return [torch.load(f"{name}-rank{rank}.pt") for rank in (0, 1)]


def test_ranks_play_their_own_seeds_agree_on_the_rest_and_resume():
    launch(name="whole", trap="dawdle")
    first, second = states("whole")
    toys.assert_identical(first, second)
    assert sum(map(len, first["dagger"]["curriculum"].values())) == 2 * 2 * 6
    seeds = {}
    for pid, _, seed in toys.events("whole.journal", "reset"):
        if int(seed) < 2**30:
            seeds.setdefault(pid, set()).add(seed)
    assert [len(own) for own in seeds.values()] == [14, 14]
    assert not set.intersection(*seeds.values())

    fast, slow = (rank.phases for rank in Report.load("whole").ranks)
    assert fast["rank_wait"].total_s > 0.8 * (slow["rollout"].total_s - fast["rollout"].total_s) > 1
    assert fast["rollout"].total_s < slow["rollout"].total_s / 3

    launch(name="resumed", ckpt_path="whole/epoch=0.ckpt")
    for resumed in states("resumed"):
        toys.assert_identical(resumed, first)


def test_ranks_agree_and_resume_with_demonstrations_a_recurrent_policy_and_a_privileged_batch_oracle():
    for name, options in (("whole", {}), ("resumed", {"ckpt_path": "whole/epoch=0.ckpt"})):
        launch(name=name, recurrent=True, **options)
    first, *others = states("whole") + states("resumed")
    assert first["dagger"]["buffer"]["observations"][:3, :, 0].tolist() == [[3, 2], [1, 0], [-2, -1]]
    for other in others:
        toys.assert_identical(other, first)


def test_an_env_that_raises_on_one_rank_ends_both():
    run = launch(name="failed", trap="explode", status=None)
    assert run.returncode != 0
    assert "On rank 1: env.step failed on level west with seed" in run.stderr
    assert sorted(toys.events("failed.journal", "close")) == sorted(toys.events("failed.journal", "make"))
    assert Report.load("failed").status == "failed"


def test_spawned_ranks_hand_back_the_average():
    launch(name="spawned", strategy="ddp_spawn")
    saved = torch.load("spawned/epoch=1.ckpt", weights_only=True)
    toys.assert_identical(torch.load("spawned-rank0.pt")["state_dict"], saved["state_dict"])


if __name__ == "__main__":
    train(**dict(argument.split("=", 1) for argument in sys.argv[1:]))
