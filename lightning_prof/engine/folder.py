"""The report's folder: which job owns it, and how an earlier run's files move to `previous/N/` and back.

Each of the owner's processes holds a shared lock on a hidden file there, which has the job's name in it. The system
drops a lock when its process dies, so a killed job blocks nobody. A folder that has no locks, as at a URL or on
Windows, counts as free.

The ranks of a plain loop do not wait for each other, so they may archive in any order, or at the same time.
"""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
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


def archive(folder: Folder, stem: str, choose: Callable[[set[str]], set[str]] = set) -> str | None:
    """Move those of the files named after `stem` that `choose` returns. Return where they went, if there were any."""
    pattern = _files_of(stem)
    # Rank 0's reports move last. So while a subfolder lacks them, another rank is still filling it.
    last = {f"{stem}.json", f"{stem}-rank0.json"}
    number = max((int(name) for name in folder.names("previous") if name.isdecimal()), default=0)
    moved = set(folder.names(f"previous/{number}"))
    names = choose(set(filter(pattern.fullmatch, folder.names())))
    if not number or moved & (names | last) or not all(map(pattern.fullmatch, moved)):
        number += 1
    for name in sorted(names, key=last.__contains__):
        # Another rank may have moved it meanwhile, and even have saved its new report there.
        target = f"previous/{number}/{name}"
        with suppress(FileNotFoundError):
            if not folder.is_file(target):
                folder.move(name, target)
    return f"previous/{number}" if names else None


def set_aside(location: str, stem: str) -> str | None:
    """Archive the folder's run before a new one is ready, since a process can be killed at any moment until then."""
    if "://" in location:  # fsspec would load sooner than it does without us
        return None
    folder = Folder(location)
    if not has_run(folder, stem):
        return None
    with FolderLock(folder, stem).looking() as is_free:
        return archive(folder, stem) if is_free else None


def bring_back(location: str, stem: str, subfolder: str) -> None:
    """Undo `set_aside`, unless a job has taken the folder since."""
    folder = Folder(location)
    with FolderLock(folder, stem).looking() as is_free:
        if is_free:
            restore(folder, stem, subfolder)


def restore(folder: Folder, stem: str, subfolder: str) -> None:
    """Bring back what `archive` moved to `subfolder`, unless another run has come since."""
    if has_run(folder, stem):
        return
    for name in filter(_files_of(stem).fullmatch, folder.names(subfolder)):
        folder.move(f"{subfolder}/{name}", name)
    folder.remove_if_empty(subfolder)
    folder.remove_if_empty("previous")


def has_run(folder: Folder, stem: str) -> bool:
    """Whether a run has left any of the files named after `stem` there."""
    return any(map(_files_of(stem).fullmatch, folder.names()))


def _files_of(stem: str) -> re.Pattern[str]:
    return re.compile(rf"{stem}((-rank\d+)?\.json|\.html|-files|-inner)")
