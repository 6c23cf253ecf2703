"""`lightning-prof estimate`: memory, speed, batch size and GPUs, before training."""

import argparse
import json
import os
import re
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from rich.console import Console

from lightning_prof._errors import InputError
from lightning_prof.cli.config.loading import add_config_arguments, load_config
from lightning_prof.cli.scripts import add_allow_writes, add_script_arguments, script_of
from lightning_prof.estimator.result import Estimate
from lightning_prof.estimator.settings import whole_number
from lightning_prof.hardware.gpus import named_gpu
from lightning_prof.hooks.script import Script
from lightning_prof.sandbox.host import call_in_sandbox

_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--gpu",
        metavar="NAME",
        help="the GPU to plan for, such as 'RTX 4090', a100, 24GB or cpu (default: this machine's, if any)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the panels")
    parser.add_argument("--devices", metavar="N", type=int, help="how many GPUs a script finds, as under torchrun")
    add_allow_writes(parser)
    add_script_arguments(parser, is_optional=True)
    parser.usage = "%(prog)s [options] (SCRIPT [ARGS] | -m MODULE [ARGS] | --config FILE)"
    parser.epilog = (
        "FILE is a LightningCLI config, or a short one for a Hugging Face model with the keys model, seq_len,"
        " batch_size, precision, optimizer, lora, quantization, gradient_checkpointing, accumulate_grad_batches,"
        " devices, strategy and gpu."
    )


def _is_for_lightning_cli(config: dict[str, Any]) -> bool:
    model = config.get("model")
    if isinstance(model, dict):
        return True
    is_class_path = bool(re.fullmatch(r"[\w.]+\.[A-Z]\w*", str(model)))
    return "seq_len" not in config and (is_class_path or (model is not None and "data" in config))


def _from_script(script: Script, gpu: str | None, devices: int | None) -> Estimate:
    from lightning_prof.estimator.experiments.script import estimate_script

    file = script.take_over_process()
    return estimate_script(script.name, partial(script.execute, file), gpu, devices)


def _from_experiment(config: dict[str, Any], gpu: str | None) -> Estimate:
    from lightning_prof.cli.training import build
    from lightning_prof.estimator.experiments.trainer import estimate_experiment

    return estimate_experiment(config, build, gpu)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.script is None and not arguments.config:
        raise InputError("give a script or --config FILE, as in `lightning-prof estimate --gpu a100 train.py`.")
    if arguments.script is None and arguments.devices is not None:
        raise InputError("--devices is for a script. With a config, set devices in it or by --override.")
    if arguments.script is not None and (arguments.config or arguments.override):
        raise InputError(f"give either {arguments.script} or --config. A script's own arguments follow its name.")
    if arguments.script is not None and not arguments.is_module and not os.path.isfile(arguments.script):
        raise InputError(
            f"{arguments.script} is not a file. Give the script itself, or a config with --config. For a Hugging Face "
            "model, the config needs two lines, `model: NAME` and `seq_len: 512`."
        )


def _estimate(arguments: argparse.Namespace) -> Estimate:
    """The user's own code, in a script or named by a config, runs only in the sandbox."""
    if arguments.script is not None:
        script = script_of(arguments, "estimate")
        devices = None if arguments.devices is None else whole_number("--devices", arguments.devices)
        job = partial(_from_script, script, arguments.gpu, devices)
        return call_in_sandbox(job, Estimate, script.name, [script.folder], arguments.allow_writes)
    config = load_config(arguments.config, arguments.override)
    if _is_for_lightning_cli(config):
        job = partial(_from_experiment, dict(config), arguments.gpu)
        return call_in_sandbox(job, Estimate, arguments.config[-1], [], arguments.allow_writes)
    with redirect_stdout(sys.stderr):  # a library may print
        from lightning_prof.estimator.api import estimate_hf

        return estimate_hf(config, arguments.gpu)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    if arguments.gpu is not None and arguments.gpu.strip().lower() != "cpu":
        named_gpu(arguments.gpu)  # a misspelt name fails before torch is imported
    try:
        result = _estimate(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        Console().print(result)
    return 0
