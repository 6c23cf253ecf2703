"""Moves an earlier run's files to `previous/N/`, and back if the new run turns out to be none.

The ranks of a plain loop do not wait for each other, so they may archive in any order, or at the same time.
"""

import re
from collections.abc import Callable
from contextlib import suppress

from lightning_prof._storage import Folder
from lightning_prof.engine.folders.ownership import FolderLock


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
