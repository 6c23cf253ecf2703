"""`lightning-prof estimate`: memory, speed, batch size and GPUs, before training."""

import argparse
import json
import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lightning_prof._errors import InputError
from lightning_prof.cli.config.loading import add_config_arguments, load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT [ARGS] | --config FILE)"
    add_config_arguments(parser)
    parser.add_argument(
        "--gpu",
        metavar="NAME",
        help="the GPU to plan for, such as 'RTX 4090', a100, 24GB or cpu (default: this machine's, if any)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the panels")
    parser.add_argument("--devices", metavar="N", type=int, help="how many GPUs a script finds, as under torchrun")
    parser.add_argument("script", metavar="SCRIPT", nargs="?", help="a Python file; all that follows it is its own")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False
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


def _from_script(arguments: argparse.Namespace) -> Any:
    from unittest import mock

    from lightning_prof.cli.scripts import new_main
    from lightning_prof.preflight.experiments.script import estimate_script
    from lightning_prof.preflight.settings import whole_number

    name, file, callers_main = arguments.script, os.path.abspath(arguments.script), sys.modules["__main__"]
    devices = None if arguments.devices is None else whole_number("--devices", arguments.devices)

    def run_script() -> None:
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), new_main(name, file, False))

    path = [os.path.dirname(os.path.realpath(file)), *sys.path]
    with mock.patch.multiple(sys, argv=[name, *arguments.arguments], path=path):
        try:
            return estimate_script(name, run_script, arguments.gpu, devices)
        finally:
            sys.modules["__main__"] = callers_main


def _check(arguments: argparse.Namespace) -> None:
    if arguments.script is None and not arguments.config:
        raise InputError("give a script or --config FILE, as in `lightning-prof estimate --gpu a100 train.py`.")
    if arguments.script is None and arguments.devices is not None:
        raise InputError("--devices is for a script. With a config, set devices in it or by --override.")
    if arguments.script is not None and (arguments.config or arguments.override):
        raise InputError(f"give either {arguments.script} or --config. A script's own arguments follow its name.")
    if arguments.script is not None and not os.path.isfile(arguments.script):
        raise InputError(
            f"{arguments.script} is not a file. Give the script itself, or a config with --config. For a Hugging Face "
            "model, the config needs two lines, `model: NAME` and `seq_len: 512`."
        )


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from lightning_prof.hardware.gpus import named_gpu

    _check(arguments)
    config = load_config(arguments.config, arguments.override)
    if arguments.gpu is not None and arguments.gpu.strip().lower() != "cpu":
        named_gpu(arguments.gpu)  # a misspelt name fails before torch is imported
    with redirect_stdout(sys.stderr):  # the user's module may print
        if arguments.script is not None:
            result = _from_script(arguments)
        elif _is_for_lightning_cli(config):
            from lightning_prof.cli.training import build
            from lightning_prof.preflight.experiments.trainer import estimate_experiment

            result = estimate_experiment(config, build, arguments.gpu)
        else:
            from lightning_prof.preflight.estimator import estimate_hf

            result = estimate_hf(config, arguments.gpu)
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        Console().print(result)
    return 0
