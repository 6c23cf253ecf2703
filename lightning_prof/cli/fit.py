"""`lightning-prof fit`: LightningCLI for any module, with the suite attached."""

import argparse

from lightning_prof._errors import InputError
from lightning_prof.cli.config.loading import load_config
from lightning_prof.cli.training import add_training_arguments, build, train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.epilog = "LightningCLI's own flags work too, such as --model my_package.MyModule --trainer.max_epochs 1."
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.override)
    if "model" not in config and not any(option.startswith("--model") for option in arguments.passed_on):
        raise InputError(
            "there is no model to fit. Set model.class_path in a --config file, or pass --model pkg.Class."
        )
    return train(build(config, arguments.passed_on), config, arguments.dirpath)
