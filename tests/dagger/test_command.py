import csv
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lightning_prof import Report
from lightning_prof.cli.main import main
from lightning_prof.workloads._maze import Maze
from lightning_prof.workloads.grid_dagger import GridDAgger
from tests.dagger.toys import explode
from tests.toys import QUIET

ROOT = Path(__file__).parents[2]
FIXTURE = Path(__file__).parent / "fixtures" / "format-1.ckpt"
QUICK = ["model.episodes_per_iteration=4", "model.seed_episodes=2", "model.val_episodes=1"]
QUICK += ["model.grad_steps_per_iteration=4", "model.batch_size=8", "trainer.accelerator=cpu"]
PHASES = [
    *(f"rollout/{name}" for name in ("curriculum", "oracle", "filter", "buffer_add")),
    *(f"rollout/model/{name}" for name in ("env_make", "env_reset", "to_tensor", "forward", "env_step")),
    *(f"gradient/{name}" for name in ("data", "forward/loss", "backward", "clip", "optimizer", "ema")),
    "validation",
    "checkpoint",
]


def dagger(*overrides, config=()):
    return main(["dagger", "--dirpath", "run", *config, "--override", "trainer.enable_progress_bar=false", *overrides])


def logged(name):
    (path,) = Path("run").rglob("metrics.csv")
    return [float(row[name]) for row in csv.DictReader(path.read_text().splitlines()) if row[name]]


def assert_profiled_three_iterations():
    report = Report.load("run")
    assert not set(PHASES) - set(report.phases)
    assert (report.status, report.phases["rollout"].calls) == ("finished", 3)
    assert report.steps.tokens_per_s == pytest.approx(8 * report.steps.samples_per_s)
    assert len(logged("dagger/win_rate")) == 3


def test_it_profiles_three_iterations_and_writes_only_under_dirpath(capsys):
    assert dagger(*QUICK) == 0
    assert_profiled_three_iterations()
    assert "tokens/s" in capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.slow
def test_a_limit_on_steps_replaces_the_three_iterations():
    assert dagger(*QUICK, "trainer.max_steps=20") == 0
    assert len(logged("dagger/win_rate")) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.num_env=4", ["num_env"]),
        ("model.num_envs=0", ["num_envs", "1 or more"]),
        ("model.width=51", ["width", "multiple of heads"]),
        ("model.env_ids=[Maze-9x8]", ["unknown level 'Maze-9x8'", "Did you mean 'Maze-9x9'"]),
        ("trainer=3", ["trainer should hold keys"]),
    ],
)
def test_bad_input_exits_2_and_is_named(override, words, capsys):
    assert dagger(override) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message


@pytest.mark.slow
def test_an_env_that_raises_exits_1_with_the_report_written(monkeypatch, capsys):
    monkeypatch.setattr(Maze, "_look", explode)
    assert dagger(*QUICK) == 1
    assert "env.reset failed on level Maze-" in capsys.readouterr().err
    assert Report.load("run").status == "failed"


def test_a_checkpoint_of_format_1_still_resumes():
    """The fixture was saved by an earlier release. Never write it again: add another beside it."""
    shutil.copy(FIXTURE, "old.ckpt")
    old = torch.load("old.ckpt", weights_only=True)
    options = ["model.width=4", "model.env_ids=[Maze-5x5]", "model.seq_len=8", "model.depth=1"]
    assert dagger(*QUICK, *options, "ckpt_path=old.ckpt", "trainer.max_epochs=2") == 0
    (path,) = Path("run").rglob("*.ckpt")
    new = torch.load(path, weights_only=True)
    assert (old["dagger"]["version"], old["dagger"]["iterations"], new["dagger"]["iterations"]) == (1, 1, 2)
    kept = old["dagger"]["buffer"]["observations"]
    assert torch.equal(new["dagger"]["buffer"]["observations"][: len(kept)], kept)
    assert new["dagger"]["curriculum"]["Maze-5x5"][:4] == old["dagger"]["curriculum"]["Maze-5x5"]
    assert (new["dagger"]["seed"], new["state_dict"]["ema_updates"]) == (old["dagger"]["seed"], 8)
    loaded = GridDAgger.load_from_checkpoint("old.ckpt").ema_policy
    assert torch.equal(loaded.positions, old["state_dict"]["ema_policy.positions"])


@pytest.mark.slow
def test_the_minihack_config():
    assert dagger(*QUICK, config=["--config", str(ROOT / "configs" / "dagger_minihack.yaml")]) == 0
    assert_profiled_three_iterations()


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "iterations"), [([], 60), (["model.env_ids=[MiniHack-Room-Random-5x5-v0]"], 12)])
def test_the_defaults_learn(levels, iterations):
    validation = ["model.val_episodes=100", f"trainer.check_val_every_n_epoch={iterations}"]
    assert dagger(*levels, *validation, f"trainer.max_epochs={iterations}") == 0
    assert logged("val/win_rate")[-1] >= 0.9


@pytest.mark.slow
def test_the_cartpole_example_learns():
    example = runpy.run_path(str(ROOT / "examples" / "cartpole_dagger.py"), run_name="__main__")
    metrics = example["trainer"].callback_metrics
    assert (metrics["dagger/beta"], metrics["val/win_rate"]) == (0.125, 1)


@pytest.mark.slow
def test_the_pendulum_example_learns():
    example = runpy.run_path(str(ROOT / "examples" / "pendulum_dagger.py"), run_name="__main__")
    assert example["metrics"]["val/episode_return"] > -250  # the expert's is -153, and doing nothing gets about -1,200


class UntypedPolicy(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def act(self, observations):
        return self(observations).argmax(-1, keepdim=True)

    def loss(self, batch):
        return self(batch.observations).sum()


def untyped_oracle():
    return lambda observation, last_action: 0


@pytest.mark.slow
def test_a_config_takes_a_policy_and_an_oracle_that_have_no_annotations(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    arguments = {
        "policy": {"class_path": f"{__name__}.UntypedPolicy"},
        "make_oracle": f"{__name__}.untyped_oracle",
        "env_ids": ["CartPole-v1"],
        "mode": "classic",
        **{"seed_episodes": 1, "episodes_per_iteration": 1, "grad_steps_per_iteration": 2, "val_episodes": 0},
    }
    model = {"class_path": "lightning_prof.dagger.DAgger", "init_args": arguments}
    cli = LightningCLI(run=False, args={"model": model, "trainer": {**QUIET, "max_epochs": 1}})
    cli.trainer.fit(cli.model)
    assert (type(cli.model.policy), cli.trainer.global_step) == (UntypedPolicy, 2)
