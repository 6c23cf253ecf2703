"""Gives a folder's reports to one job at a time.

Each of the owner's processes holds a shared lock on a hidden file there, which has the job's name in it. The system
drops a lock when its process dies, so a killed job blocks nobody. A folder that has no locks, as at a URL or on
Windows, counts as free.
"""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_prof._storage import Folder

if sys.platform != "win32":
    import fcntl

# Two bytes of the file serve as two locks. Only the process whose turn it is may look at the owners' lock or change it.
_TURN, _OWNERS = 0, 1
_LONGEST_WAIT_S = 10.0
_LONGEST_NAME = 1000
# A process does not see its own locks, and loses them if it closes the file a second time.
_held: set[tuple[int, str]] = set()


class FolderLock:
    """This process's share in owning the reports that are named `stem`."""

    def __init__(self, folder: Folder, stem: str) -> None:
        self._folder, self._path = folder, folder.locate(f".{stem}.lock")
        self._descriptor: int | None = None

    def acquire(self, job: str, only_to_join: bool = False) -> bool:
        """Return whether the folder is now `job`'s. With `only_to_join`, it must have been so before."""
        try:
            descriptor = self._take_turn()
            if _try_lock(descriptor, _OWNERS):
                is_ours = not only_to_join
                os.ftruncate(descriptor, 0)
                os.pwrite(descriptor, job.encode(), 0)
            else:
                is_ours = os.pread(descriptor, _LONGEST_NAME, 0) == job.encode()
            if is_ours:
                fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, _OWNERS)
                fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _TURN)
        except OSError:
            self._close()
            return not only_to_join
        if is_ours:
            _held.add((os.getpid(), self._path))
        else:
            self.release()
        return is_ours

    def release(self) -> None:
        """The last owner to leave removes the file."""
        if self._descriptor is None:
            return
        _held.discard((os.getpid(), self._path))
        with suppress(OSError):
            _wait_for_turn(self._descriptor)
            if _try_lock(self._descriptor, _OWNERS) and self._is_still_there(self._descriptor):
                os.unlink(self._path)
        self._close()

    @contextmanager
    def looking(self) -> Iterator[bool]:
        """Yields whether the folder has no owner. No job can take it during the block."""
        try:
            is_free = (os.getpid(), self._path) not in _held and _try_lock(self._take_turn(), _OWNERS)
        except OSError:
            is_free = True
        try:
            yield is_free
        finally:
            self.release()

    def _take_turn(self) -> int:
        if sys.platform == "win32" or not self._folder.is_local:
            raise OSError(errno.ENOLCK, "the folder has no locks")
        while True:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            _wait_for_turn(self._descriptor)
            if self._is_still_there(self._descriptor):
                return self._descriptor
            self._close()  # the last owner removed it while we waited

    def _is_still_there(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


def _try_lock(descriptor: int, byte: int) -> bool:
    """Lock it for this process alone, unless another holds it."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _wait_for_turn(descriptor: int) -> None:
    """With a time limit, since the process whose turn it is may have been suspended."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while not _try_lock(descriptor, _TURN):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)
