"""`lightning-prof run`: profile an unmodified Lightning script."""

import argparse
import json
import os
import runpy
import sys

from lightning_prof import _autostart
from lightning_prof._errors import InputError
from lightning_prof._switches import switch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dirpath", metavar="DIR", help="the folder for the report")
    parser.add_argument("--trace", action="store_true", help="add a TraceCapture")
    parser.add_argument("--nvtx", action="store_true", help="add an NVTXWindow")
    parser.add_argument("--start-step", metavar="N", type=int, help="the window's first step (default: after warm-up)")
    parser.add_argument("--num-steps", metavar="N", type=int, help="the window's length (default: 3)")
    parser.add_argument("--epoch", metavar="K", type=int, help="make the window this whole epoch")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file; all that follows it is its own")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False


def run(arguments: argparse.Namespace) -> int:
    script = arguments.script
    if not os.path.isfile(script):
        raise InputError(f"{script} is not a file. Give the script itself, as in `lightning-prof run train.py`.")
    captures = [name for name, wanted in (("TraceCapture", arguments.trace), ("NVTXWindow", arguments.nvtx)) if wanted]
    window = {
        name: value for name in ("start_step", "num_steps", "epoch") if (value := getattr(arguments, name)) is not None
    }
    if window and not captures:
        raise InputError(f"--{next(iter(window)).replace('_', '-')} sets a capture's window. Add --trace or --nvtx.")
    dirpath = arguments.dirpath
    if dirpath and "://" not in dirpath:
        dirpath = os.path.abspath(dirpath)  # the script may change directory
    os.environ[_autostart.RUN_OPTIONS] = json.dumps({"dirpath": dirpath, "captures": captures, "window": window})
    if switch("LIGHTNING_PROF") is not False:
        os.environ["LIGHTNING_PROF"] = "1"

    # In this process, so that signals, the exit status and DDP's relaunch all work as under `python SCRIPT`.
    sys.argv = [script, *arguments.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    seen_before = _autostart.trainers_seen
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if not ending.code:
            _say_if_no_trainer(script, seen_before)
        raise
    _say_if_no_trainer(script, seen_before)
    return 0


def _say_if_no_trainer(script: str, seen_before: int) -> None:
    if _autostart.trainers_seen == seen_before:
        print(
            f"lightning-prof: {script} made no Trainer in its own process, so nothing was profiled there. "
            "The profiler attaches to a lightning.pytorch or pytorch_lightning Trainer.",
            file=sys.stderr,
        )
