"""Runs each trial in a fresh process, within the budget, and leaves no process behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

import lightning_prof
from lightning_prof._errors import is_out_of_memory
from lightning_prof.loops.command_options import RUN_OPTIONS, CommandOptions
from lightning_prof.tune.messages import ANSWER, ORDER, TRIAL_FOLDER, Measurement, Order, TrialFailure, receive, send
from lightning_prof.tune.settings import unset_variables

_POLL_S = 0.05
_OUTPUT_BYTES = 16_000
_SITECUSTOMIZE = """\
import os, sys

if sys.prefix == {prefix!r}:  # the script may start another Python
    try:
        sys.path.append({home!r})
        from lightning_prof.tune.trial.start import start

        start({folder!r})
    except BaseException:  # Python would only warn, and run the script to its end
        __import__("traceback").print_exc()
        os._exit(1)
"""


class Launcher:
    def __init__(self, command: Sequence[str], scratch: Path) -> None:
        """`command` is what follows `python`. Every trial's files go under `scratch`."""
        self.output = ""  # the end of what the latest trial printed
        self._command, self._scratch = command, scratch
        self._site = scratch / "site"
        self._site.mkdir()
        home = str(Path(lightning_prof.__file__).parents[1])
        text = _SITECUSTOMIZE.format(prefix=sys.prefix, home=home, folder=str(self._site))
        (self._site / "sitecustomize.py").write_text(text, encoding="utf-8")

    def __call__(self, order: Order, limit_s: float) -> Measurement | TrialFailure:
        folder = self._scratch / "trial"
        folder.mkdir()
        send(folder / ORDER, order)
        with (folder / "output").open("w+b") as output:
            # In a session of its own, Ctrl-C does not reach it, and so starts none of the script's handlers.
            process = subprocess.Popen(
                [sys.executable, *self._command],
                env=self._environment(order, folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                deadline = time.monotonic() + limit_s
                while process.poll() is None and not (folder / ANSWER).exists() and time.monotonic() < deadline:
                    time.sleep(_POLL_S)
                status = process.returncode
            finally:
                _kill_all(process, folder)
            output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            self.output = output.read().decode(errors="replace")
        answer = receive(folder / ANSWER) if (folder / ANSWER).exists() else self._failure(status, limit_s)
        shutil.rmtree(folder)
        return answer

    def _environment(self, order: Order, folder: Path) -> dict[str, str]:
        timer = {"warmup_steps": order.warmup_steps, "sample_stacks": order.steps is None}
        supervisor = "lightning_prof.tune.trial.supervisor:supervise"
        options = CommandOptions(str(folder / "profile"), supervisor=supervisor, options=timer)
        unset = unset_variables(order.settings)
        return {
            "PYTHONHASHSEED": "0",  # the order of a set may decide a vocabulary
            **{name: value for name, value in os.environ.items() if name not in unset},
            "PYTHONPATH": os.pathsep.join(filter(None, (str(self._site), os.environ.get("PYTHONPATH")))),
            "LIGHTNING_PROF": "1",
            RUN_OPTIONS: json.dumps(asdict(options)),
            TRIAL_FOLDER: str(folder),
            "WANDB_MODE": "disabled",
            # The trials share these, so that only the first pays for compiling, and pays in full.
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch / "inductor"),
            "TRITON_CACHE_DIR": str(self._scratch / "triton"),
        }

    def _failure(self, status: int | None, limit_s: float) -> TrialFailure:
        last_line = self.output.strip().rpartition("\n")[2]
        if status is None:
            return TrialFailure("timed_out", f"It had not finished its steps after {limit_s:.0f} s.")
        if status == 0:
            return TrialFailure("failed", "It ended without a training step.")
        if status < 0 and signal.Signals(-status).name == "SIGKILL":
            return TrialFailure("out_of_memory", "It was killed, as the system does when memory runs out.")
        if status < 0:
            return TrialFailure("failed", f"It died of {signal.Signals(-status).name}.")
        is_memory = last_line.startswith("MemoryError") or is_out_of_memory(RuntimeError(last_line))
        return TrialFailure("out_of_memory" if is_memory else "failed", last_line or f"It exited with status {status}.")


def _kill_all(root: "subprocess.Popen[bytes]", folder: Path) -> None:
    """The script's own process goes first, so that it cannot act on the death of another."""
    found = []
    if root.poll() is None:
        with suppress(psutil.Error):
            found = psutil.Process(root.pid).children(recursive=True)
    root.kill()
    root.wait()
    # An orphan or a daemon is nobody's child any more, but it still has the trial's environment.
    while alive := [one for one in dict.fromkeys((*found, *_marked(folder))) if _kill(one)]:
        found = alive
        time.sleep(_POLL_S)


def _marked(folder: Path) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [one for one in processes if (one.info["environ"] or {}).get(TRIAL_FOLDER) == str(folder)]


def _kill(process: psutil.Process) -> bool:
    """Return whether it may still be running. One that is stuck in the kernel will die when it comes out."""
    with suppress(psutil.Error):
        status = process.status()
        process.kill()
        return status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DISK_SLEEP)
    return False
