"""Brings a report to the callback object that the user holds, even from a spawned process."""

import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from typing import Any

from lightning_prof._report import Report
from lightning_prof._storage import Folder
from lightning_prof.report.schema import to_json


class Handoff:
    """Under `ddp_spawn` and `ddp_fork` no callback state comes back, so the report travels in a temporary file."""

    def __init__(self) -> None:
        self._report: Report | None = None
        self._settle()

    def _settle(self) -> None:
        self._home = os.getpid()
        self._path = os.path.join(tempfile.gettempdir(), f"lightning_prof-{uuid.uuid4().hex}.json")
        weakref.finalize(self, _discard, self._path, self._home)

    def send(self, report: Report, to_parent: bool) -> None:
        self._report = report
        if self._home == os.getpid():
            _discard(self._path, self._home)
        elif to_parent:
            Folder(os.path.dirname(self._path)).write(os.path.basename(self._path), to_json(report))

    def receive(self) -> Report | None:
        if self._home == os.getpid() and os.path.exists(self._path):
            self._report = Report.load(self._path)
            _discard(self._path, self._home)
        return self._report

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        is_a_copy = self._home == os.getpid() or self._home not in _ancestors()
        if is_a_copy:  # it must not share the original's file
            self._settle()


def _ancestors() -> list[int]:
    import psutil

    return [parent.pid for parent in psutil.Process().parents()]


def _discard(path: str, creator_pid: int) -> None:
    if creator_pid == os.getpid():
        with suppress(OSError):
            os.unlink(path)
