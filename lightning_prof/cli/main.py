"""The `lightning-prof` entry point."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import NoReturn

import lightning_prof
from lightning_prof._errors import InputError
from lightning_prof._imports import own_imports
from lightning_prof._printing import say
from lightning_prof._secrets import masked_text
from lightning_prof._units import printable
from lightning_prof.hooks.script import print_from_the_script

# Each is a module beside this one, with `add_arguments(parser)` and `run(arguments)`. Only the one in use is imported.
COMMANDS = {
    "dagger": "profile a few DAgger iterations; with no config, on the built-in maze",
    "fit": "train any LightningModule through LightningCLI, with the suite attached",
    "run": "profile an unmodified script: plain PyTorch, Fabric or a Trainer",
    "report": "show a saved report",
    "runs": "list the reports under a folder, with the settings in which they differ",
    "watch": "follow a running job",
    "capture": "ask a running job to trace its next steps",
    "trace": "read a torch.profiler trace, and say why the GPU waits",
    "memory": "read a CUDA memory snapshot, and say which lines held the memory",
    "compare": "judge whether a run became slower",
    "tune": "try settings in short runs, and say which are faster and train the same",
    "estimate": "estimate memory, speed, batch size and GPUs, before training",
    "dashboard": "build the W&B workspace for the profiler's metrics",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="lightning-prof", description=(lightning_prof.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"lightning-prof {lightning_prof.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            with own_imports():
                command = import_module(f"lightning_prof.cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and not hasattr(arguments, "passed_on"):
        raise InputError(f"unknown argument {unknown[0]!r}. See `lightning-prof {argv[0]} --help`.")
    arguments.passed_on = unknown
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        result = arguments.run(arguments)
    except InputError as error:
        say(f"lightning-prof: {printable(masked_text(str(error)))}", sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    if not callable(result):
        return int(result)
    # `run` leaves its script to be called here, so that the script's errors are not taken for the command's.
    callers_main = sys.modules["__main__"]
    try:
        return int(result())
    except (Exception, KeyboardInterrupt):
        if argv is None:  # Python is about to print it
            sys.excepthook = partial(print_from_the_script, sys.excepthook)
        raise
    finally:
        if argv is not None:  # a whole process keeps the script as its `__main__`, for threads and `atexit`
            sys.modules["__main__"] = callers_main
