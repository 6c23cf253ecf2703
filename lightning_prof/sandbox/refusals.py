"""Judges the writes of a confined program, and remembers those that were refused."""

import os
import select
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_prof.sandbox.files import is_inside, nearest_folder
from lightning_prof.sandbox.linux.seccomp import PausedCall


@dataclass
class Coverage:
    """Where a confined program's writes succeed."""

    writable: Sequence[str]
    overlays: Mapping[str, Sequence[str]]  # by root, the folders that were made ready in its upper folder
    is_unprivileged: bool

    def covers(self, path: str) -> bool:
        if any(is_inside(path, folder) for folder in self.writable):
            return True
        for root, folders in self.overlays.items():
            if is_inside(path, root):
                return not self.is_unprivileged or _can_be_copied_up(path, folders)
        return False


def _can_be_copied_up(path: str, ready_folders: Sequence[str]) -> bool:
    """Whether an overlay in a user namespace can copy `path`. It can copy nothing with ids other than the user's."""
    for part in (Path(path), *Path(path).parents):
        if any(is_inside(folder, str(part)) for folder in ready_folders):
            break
        if os.path.lexists(part):
            status = part.lstat()
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                return False
    return True


class Watch:
    """Answers the calls that the kernel pauses in one confined program."""

    def __init__(self, listener: int, coverage: Coverage) -> None:
        self.coverage = coverage
        self.refused: str | None = None  # the program stays paused at this write
        self.doubtful: str | None = None  # the latest refused write that the program may well do without
        self._listener = listener
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)

    def close(self) -> None:
        os.close(self._listener)

    def answer_next(self, timeout_s: float) -> None:
        for _, events in self._poll.poll(1000 * timeout_s):
            if not events & select.POLLIN:  # the program has ended
                return
            try:
                call = PausedCall(self._listener)
            except OSError:
                return
            self._answer(call)

    def _answer(self, call: PausedCall) -> None:
        try:
            path = self._forbidden_path(call)
        except OSError:
            # Some systems let no process read another. Landlock still guards all but alterations.
            if call.action == "alter":
                call.skip()
            else:
                call.allow()
            return
        if path is None:
            call.allow()
        elif _is_doubtful(call, path):
            self.doubtful = path
            call.refuse()
        else:
            self.refused = path

    def _forbidden_path(self, call: PausedCall) -> str | None:
        for given in call.paths():
            folder, name = os.path.split(given.rstrip("/"))
            entry = os.path.normpath(os.path.join(os.path.realpath(folder or "/"), name))
            target = os.path.realpath(given)
            if call.action == "alter":
                touched = [entry, target]  # some of these calls follow a link, and some do not
            elif call.action == "open" and not is_inside(entry, "/dev"):  # the host's /dev/stdout is another file
                touched = [target]
            else:
                touched = [entry]
            for path in touched:
                if not self.coverage.covers(path) and _would_succeed(call, path):
                    return path
        return None


def _would_succeed(call: PausedCall, path: str) -> bool:
    """Whether the call would change something with no sandbox. One that fails anyway is left to fail as usual."""
    exists = os.path.lexists(path)
    may_change_folder = os.access(nearest_folder(path), os.W_OK)
    if call.action == "alter":
        return exists
    if call.action == "remove":
        return exists and may_change_folder
    if call.action == "rename":
        return may_change_folder
    if call.action == "make" or call.flags & os.O_EXCL:
        return not exists and may_change_folder
    if exists:
        return os.access(path, os.W_OK)
    return bool(call.flags & os.O_CREAT) and may_change_folder


def _is_doubtful(call: PausedCall, path: str) -> bool:
    """Whether programs try such a write in passing, and carry on if it fails."""
    # sqlite opens even a database that it only reads for update, and then tries again for reading.
    is_for_update = call.flags & (os.O_RDWR | os.O_TRUNC | os.O_APPEND) == os.O_RDWR
    if is_for_update and os.path.isfile(path):
        return True
    # Tools keep their locks and caches in hidden folders, such as .git and ~/.cache.
    folder = path if call.action == "make" else os.path.dirname(path)
    own_parts = Path(os.path.relpath(folder)).parts
    return any(part.startswith(".") and part != ".." for part in own_parts)
