"""The arguments by which `run`, `tune` and `estimate` are given a script."""

import argparse
import os

from lightning_prof._errors import InputError
from lightning_prof.hooks.script import Script


def add_script_arguments(parser: argparse.ArgumentParser, is_optional: bool = False) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as in python -m")
    parser.add_argument(
        "script",
        metavar="SCRIPT",
        nargs="?" if is_optional else None,
        help="a Python file; all that follows it is its own",
    )
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False


def add_allow_writes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-writes", action="store_true", help="run the script even where your files cannot be protected from it"
    )


def script_of(arguments: argparse.Namespace, command: str) -> Script:
    """The script on the command line of `command`."""
    name = arguments.script
    if not arguments.is_module and not os.path.isfile(name):
        raise InputError(f"{name} is not a file. Give the script itself, as in `lightning-prof {command} train.py`.")
    return Script(name, arguments.is_module, arguments.arguments)
