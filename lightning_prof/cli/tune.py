"""`lightning-prof tune`: try settings in short runs of a script, and say which to keep."""

import argparse
import json
import math
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._printing import say
from lightning_prof._secrets import masked_text
from lightning_prof._units import printable
from lightning_prof.cli.scripts import add_script_arguments, check_script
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
    add_script_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    script, status = arguments.script, 0
    command = [*(["-m"] if arguments.is_module else []), script, *arguments.arguments]
    with tempfile.TemporaryDirectory(prefix="tune-") as scratch, _signals_as_ctrl_c():
        launcher = Launcher(command, Path(scratch))
        try:
            with progress(arguments.budget) as announce:
                search = Search(Trials(launcher, arguments.budget, announce), arguments.only)
                search.run()
        except KeyboardInterrupt:
            status = _INTERRUPTED
        except (TrialError, OutOfTimeError) as error:
            # A progress bar redraws its line after a carriage return, and only the last drawing is of use.
            lines = [line.rstrip().rpartition("\r")[2] for line in launcher.output.rstrip().split("\n")]
            say("\n".join(printable(masked_text(line)) for line in lines[-_OUTPUT_LINES:]), sys.stderr)
            if isinstance(error, TrialError):
                raise InputError(f"{script} cannot be tuned as it is. {error.reason}") from None
            raise InputError(
                f"{script} did not finish one short run in {arguments.budget:g} s. Raise --budget or, if it hangs, "
                "see where with `lightning-prof run`."
            ) from None
    if arguments.json:
        print(json.dumps(asdict(search.result()), indent=2))
    else:
        print_tuning(search.result(), script)
    return status


def _check(arguments: argparse.Namespace) -> None:
    check_script(arguments, "tune")
    if not 0 < arguments.budget < math.inf:
        raise InputError(f"--budget is {arguments.budget:g}. Give a number of seconds above 0, such as 300.")
    for name in arguments.only:
        if name not in NAMES:
            hint = did_you_mean(name, NAMES) or f" Choose from {', '.join(NAMES)}."
            raise InputError(f"--only {name}: tune has no such setting.{hint}")


@contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """A scheduler's SIGTERM, or a closed terminal, must not leave a trial running."""
    with ExitStack() as stack:
        for number in (one for one in signal.Signals if one.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
