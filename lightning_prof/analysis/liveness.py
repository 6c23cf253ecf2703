"""Tells a run that is going on from one that was killed, since both leave the status `running`."""

import socket
from dataclasses import replace
from typing import cast

from lightning_prof.report.schema import Report, Status


def is_gone(report: Report) -> bool:
    """Only a process on this machine can be looked for."""
    if (process := report.process) is None or process.host != socket.gethostname():
        return False
    import psutil  # a finished report is shown sooner without it

    try:
        return psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError) as error:
        return isinstance(error, psutil.NoSuchProcess)


def as_killed(report: Report) -> Report:
    """A copy to show, and never to save: a killed process writes no ending, so no file has this status."""
    return replace(report, status=cast(Status, "killed"))
