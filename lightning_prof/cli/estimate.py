"""`lightning-prof estimate`: memory, speed, batch size and GPUs, before training."""

import argparse
import json
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from lightning_prof.cli.config import add_config_arguments, load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, required=True)
    parser.add_argument(
        "--gpu", metavar="NAME", help="such as 'RTX 4090', a100, 24GB or cpu; by default this machine's GPU, if any"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the panels")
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


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from lightning_prof.hardware.gpus import named_gpu

    config = load_config(arguments.config, arguments.override)
    if arguments.gpu is not None and arguments.gpu.strip().lower() != "cpu":
        named_gpu(arguments.gpu)  # a misspelt name fails before torch is imported
    with redirect_stdout(sys.stderr):  # the user's module may print
        if _is_for_lightning_cli(config):
            from lightning_prof.cli.training import build
            from lightning_prof.preflight.lightning_cli import estimate_experiment

            result = estimate_experiment(config, build, arguments.gpu)
        else:
            from lightning_prof.preflight.estimator import estimate_hf

            result = estimate_hf(config, arguments.gpu)
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        Console().print(result)
    return 0
