"""Ends every process that a program has started."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_prof.sandbox.messages import RUN_FOLDER

_POLL_S = 0.05


def kill_all(root: "subprocess.Popen[bytes]", folder: Path) -> None:
    """The script's own process goes first, so that it cannot act on the death of another."""
    found = []
    if root.poll() is None:
        with suppress(psutil.Error):
            found = psutil.Process(root.pid).children(recursive=True)
    root.kill()
    root.wait()
    # An orphan or a daemon is nobody's child any more, but it still has the program's environment.
    while alive := [process for process in dict.fromkeys((*found, *_marked(folder))) if _kill(process)]:
        found = alive
        time.sleep(_POLL_S)


def _marked(folder: Path) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get(RUN_FOLDER) == str(folder)]


def _kill(process: psutil.Process) -> bool:
    """Return whether it may still be running. One that is stuck in the kernel will die when it comes out."""
    with suppress(psutil.Error):
        status = process.status()
        process.kill()
        return status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DISK_SLEEP)
    return False
