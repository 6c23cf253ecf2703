"""A copy-on-write view of the files, kept in a folder so that all of a program's processes share it.

Whatever the program writes goes to a *shadow*: the same path, below that folder. What it removes is hidden by a marker
among the shadows. Paths that the program sees are called *virtual* here.
"""

import errno
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from lightning_prof.sandbox.files import is_inside, move

_REMOVED = ".lightning_prof-removed-"
_MOST_LINKS = 40  # as in Linux


class Entry(NamedTuple):
    """One path in the view. It need not exist."""

    virtual: str
    shadow: str  # for a path that stays writable, the real one
    has_shadow: bool
    is_hidden: bool  # whether the real file, or a folder above it, has been removed from the view

    @property
    def actual(self) -> str:
        """Where its content is now."""
        return self.shadow if self.has_shadow or self.is_hidden else self.virtual

    @property
    def has_real(self) -> bool:
        """Whether one of the user's own files shows here, or lies under the shadow."""
        return self.shadow != self.virtual and not self.is_hidden and os.path.lexists(self.virtual)

    @property
    def to_read(self) -> str:
        """The path to read it at. A folder of the user's is still itself when a file in it has a shadow."""
        is_real_folder = self.has_shadow and not self.is_hidden and os.path.isdir(self.virtual)
        return self.virtual if is_real_folder else self.actual

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.actual)

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.actual) and not os.path.islink(self.actual)

    def error(self, number: int) -> OSError:
        return OSError(number, os.strerror(number), self.virtual)


class Shadows:
    """Finds, makes, moves and removes entries in the view."""

    def __init__(self, folder: str, writable: Sequence[str]) -> None:
        """Paths in `writable` have no shadows, and are written in place."""
        self._folder = folder
        self._writable = writable

    def virtual(self, path: str) -> str:
        """The virtual path of a shadow, whose own reaches the program as an open file's name or its working folder."""
        if not is_inside(path, self._folder):
            return path
        below = path.removeprefix(self._folder)
        if os.name == "nt":
            return f"{below[1]}:{below[2:] or os.sep}"
        return below or os.sep

    def find(self, path: str, follow: bool = True) -> Entry:
        """The entry at an absolute `path`. Links on the way are followed, and with `follow` one at its end too."""
        for _ in range(_MOST_LINKS):
            anchor, *names = PurePath(self.virtual(path)).parts
            trail = [Entry(anchor, self._shadow_of(anchor), has_shadow=True, is_hidden=False)]
            while names:
                name = names.pop(0)
                if name == os.pardir:
                    if len(trail) > 1:  # the root is its own parent
                        trail.pop()
                    continue
                entry = self.child(trail[-1], name)
                # A link under /proc names an open file or a pipe, and only the kernel can follow it.
                if (names or follow) and os.path.islink(entry.actual) and not is_inside(entry.virtual, "/proc"):
                    path = os.path.join(trail[-1].virtual, os.readlink(entry.actual), *names)
                    break
                trail.append(entry)
            else:
                return trail[-1]
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)

    def child(self, parent: Entry, name: str) -> Entry:
        virtual = os.path.join(parent.virtual, name)
        if parent.shadow == parent.virtual or virtual in self._writable:
            return Entry(virtual, virtual, has_shadow=True, is_hidden=False)
        shadow = os.path.join(parent.shadow, name)
        if not parent.has_shadow:
            return Entry(virtual, shadow, has_shadow=False, is_hidden=parent.is_hidden)
        has_shadow = os.path.lexists(shadow)
        is_hidden = parent.is_hidden or os.path.lexists(_marker_of(shadow))
        return Entry(virtual, shadow, has_shadow, is_hidden)

    def _shadow_of(self, anchor: str) -> str:
        drive = os.path.splitdrive(anchor)[0]
        return os.path.join(self._folder, drive[0]) if drive else self._folder

    def names_in(self, folder: Entry) -> list[str]:
        names = os.listdir(folder.actual)
        if not folder.has_shadow or folder.shadow == folder.virtual:
            return names
        shown = [name for name in names if not name.startswith(_REMOVED)]
        if folder.has_real:
            taken = {name.removeprefix(_REMOVED) for name in names}
            shown += [name for name in os.listdir(folder.virtual) if name not in taken]
        return shown

    def for_writing(self, entry: Entry, keeps_content: bool) -> str:
        """The path at which `entry` may be made or changed."""
        if entry.has_shadow:
            return entry.shadow
        self._make_parent(entry)
        if not entry.has_real:
            return entry.shadow
        if os.path.islink(entry.virtual):
            os.symlink(os.readlink(entry.virtual), entry.shadow)
        elif os.path.isdir(entry.virtual):
            os.makedirs(entry.shadow, exist_ok=True)
        elif not os.path.isfile(entry.virtual):  # a pipe or a device has no content to keep safe
            return entry.virtual
        else:
            self._copy_file(entry, keeps_content)
        return entry.shadow

    def _make_parent(self, entry: Entry) -> None:
        parent = self.find(os.path.dirname(entry.virtual))
        if not parent.is_folder:
            raise entry.error(errno.ENOTDIR if parent.exists else errno.ENOENT)
        os.makedirs(parent.shadow, exist_ok=True)

    def _copy_file(self, entry: Entry, keeps_content: bool) -> None:
        """Give a file its shadow. Another process must not see half of the copy, nor lose its own writes."""
        draft = f"{_marker_of(entry.shadow)}.{os.getpid()}"
        if keeps_content:
            shutil.copy2(entry.virtual, draft)
        else:
            open(draft, "wb").close()
        if os.path.lexists(entry.shadow):
            os.unlink(draft)
        else:
            os.replace(draft, entry.shadow)

    def make_new(self, entry: Entry) -> str:
        """The path at which to make `entry`, which must not exist yet."""
        if entry.exists:
            raise entry.error(errno.EEXIST)
        return self.for_writing(entry, keeps_content=False)

    def remove_file(self, entry: Entry) -> None:
        if not entry.exists:
            raise entry.error(errno.ENOENT)
        if entry.is_folder:
            raise entry.error(errno.EISDIR)
        self._hide(entry)
        if entry.has_shadow:
            os.unlink(entry.shadow)

    def remove_folder(self, entry: Entry) -> None:
        if self.names_in(entry):
            raise entry.error(errno.ENOTEMPTY)
        if not entry.is_folder:
            raise entry.error(errno.ENOTDIR)
        self._hide(entry)
        if entry.has_shadow:
            for name in os.listdir(entry.shadow):
                if name.startswith(_REMOVED):
                    os.unlink(os.path.join(entry.shadow, name))
            os.rmdir(entry.shadow)

    def move(self, source: Entry, target: Entry) -> None:
        if not source.exists:
            raise source.error(errno.ENOENT)
        if source.virtual == target.virtual:
            return
        if is_inside(target.virtual, source.virtual):
            raise target.error(errno.EINVAL)
        if target.exists and target.is_folder != source.is_folder:
            raise target.error(errno.EISDIR if target.is_folder else errno.ENOTDIR)
        if target.is_folder:
            self.remove_folder(target)
            target = self.find(target.virtual, follow=False)
        self._make_parent(target)
        self._copy_tree(source)
        self._hide(source)
        move(os.replace, source.shadow, target.shadow)
        self._hide(target)

    def _copy_tree(self, entry: Entry) -> None:
        """Give it, and all that it holds, a shadow."""
        self.for_writing(entry, keeps_content=True)
        if entry.has_real and entry.is_folder:
            entry = entry._replace(has_shadow=True)
            for name in self.names_in(entry):
                self._copy_tree(self.child(entry, name))

    def _hide(self, entry: Entry) -> None:
        if entry.has_real:
            os.makedirs(os.path.dirname(entry.shadow), exist_ok=True)
            with suppress(FileExistsError):
                open(_marker_of(entry.shadow), "xb").close()


def _marker_of(shadow: str) -> str:
    folder, name = os.path.split(shadow)
    return os.path.join(folder, _REMOVED + name)
