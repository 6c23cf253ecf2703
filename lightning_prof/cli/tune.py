"""`lightning-prof tune`: try settings in short runs of a script, and say which to keep."""

import argparse
import json
import math
import sys
from dataclasses import asdict

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._printing import say
from lightning_prof._secrets import masked, masked_text
from lightning_prof._units import printable
from lightning_prof.cli.scripts import add_allow_writes, add_script_arguments, script_of
from lightning_prof.sandbox.host import open_host
from lightning_prof.tune.display import print_tuning, progress
from lightning_prof.tune.launcher import Launcher
from lightning_prof.tune.search import Search
from lightning_prof.tune.settings import NAMES
from lightning_prof.tune.trials import OutOfTimeError, TrialError, Trials

_INTERRUPTED = 130
_OUTPUT_LINES = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        metavar="SECONDS",
        type=float,
        default=300,
        help="the time that all trials together may take (default: 300)",
    )
    parser.add_argument(
        "--only", metavar="SETTING", action="append", default=[], help="try no other setting; give it once for each"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_allow_writes(parser)
    add_script_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    script = script_of(arguments, "tune")
    status = 0
    with open_host([script.folder], arguments.allow_writes) as host:
        launcher = Launcher(script.command, host)
        try:
            with progress(arguments.budget) as announce:
                search = Search(Trials(launcher, arguments.budget, announce), arguments.only)
                search.run()
        except KeyboardInterrupt:
            status = _INTERRUPTED
        except (TrialError, OutOfTimeError) as error:
            _show_last_lines(launcher.output)
            if isinstance(error, TrialError):
                raise InputError(f"{script.name} cannot be tuned as it is. {error.reason}") from None
            raise InputError(
                f"{script.name} did not finish one short run in {arguments.budget:g} s. Raise --budget or, if it "
                "hangs, see where with `lightning-prof run`."
            ) from None
    result = masked(search.result())
    if arguments.json:
        print(json.dumps(asdict(result), indent=2))
    else:
        print_tuning(result, script.name)
    return status


def _show_last_lines(output: str) -> None:
    lines = masked_text(output).rstrip().split("\n")[-_OUTPUT_LINES:]
    # A progress bar redraws its line after a carriage return, and only the last drawing is of use.
    last_drawn = [line.rstrip().rpartition("\r")[2] for line in lines]
    say("\n".join(printable(line) for line in last_drawn), sys.stderr)


def _check(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.budget < math.inf:
        raise InputError(f"--budget is {arguments.budget:g}. Give a number of seconds above 0, such as 300.")
    for name in arguments.only:
        if name not in NAMES:
            hint = did_you_mean(name, NAMES) or f" Choose from {', '.join(NAMES)}."
            raise InputError(f"--only {name}: tune has no such setting.{hint}")
