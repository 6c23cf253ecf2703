"""`lightning-prof dagger`: profile DAgger iterations on the built-in maze or on MiniHack."""

import argparse
import logging
import sys
import warnings
from functools import partial
from typing import Any

from lightning_prof._errors import InputError
from lightning_prof._secrets import masked_text
from lightning_prof.cli.config.loading import load_config
from lightning_prof.cli.training import add_training_arguments, build, train

_DEFAULT_DIRPATH = "runs/dagger"
_DEFAULTS = {
    "seed_everything": 0,
    "trainer": {
        "devices": 1,
        "gradient_clip_val": 1.0,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 10,
        "enable_model_summary": False,
    },
    "model": {},
}
_ITERATIONS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.epilog = (
        f"The report, metrics and checkpoint go under --dirpath, by default {_DEFAULT_DIRPATH}. "
        "To train until it wins: --override trainer.max_epochs=60. To resume: --override ckpt_path=FILE."
    )


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.override, _DEFAULTS)
    dirpath = _complete_trainer(config["trainer"], arguments.dirpath)

    from lightning_prof import ProfilerSuite
    from lightning_prof.dagger import EnvError
    from lightning_prof.workloads.grid_dagger import GridDAgger

    # Lightning's advertisements, and its warning about its own use of torch, say nothing of this run.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(lambda record: "Tip: " not in str(record.msg))
    warnings.filterwarnings("ignore", ".*LeafSpec")
    experiment = build(config, model_class=GridDAgger)
    try:
        return train(experiment, config, dirpath, partial(ProfilerSuite, tokens_fn=_action_tokens))
    except EnvError as error:
        print(f"lightning-prof: {masked_text(str(error))}", file=sys.stderr)
        return 1


def _complete_trainer(trainer: Any, dirpath: str | None) -> str:
    """Fill in the defaults that depend on what the user set, and return the folder for the report."""
    if not isinstance(trainer, dict):
        raise InputError(f"trainer should hold keys, as in trainer.max_epochs=5, but is {trainer!r}.")
    dirpath = dirpath or trainer.get("default_root_dir") or _DEFAULT_DIRPATH
    trainer.setdefault("default_root_dir", dirpath)
    # A limit on time or steps is not to be cut short by the default number of iterations.
    has_other_limit = trainer.get("max_time") is not None or trainer.get("max_steps", -1) != -1
    trainer.setdefault("max_epochs", -1 if has_other_limit else _ITERATIONS)
    if trainer.get("logger") in (None, True):
        save_dir = trainer["default_root_dir"] or dirpath
        trainer["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": save_dir, "name": "logs"}}
    return str(dirpath)


def _action_tokens(batch: Any) -> int:
    return int(batch.actions.numel())
