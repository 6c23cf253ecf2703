"""A folder, local or behind an fsspec URL, whose files are written whole or not at all."""

import os
import posixpath
import uuid
from contextlib import suppress
from typing import Any


def absolute(location: str) -> str:
    """One spelling for a folder, which holds after a change of directory too."""
    if "://" in location:
        return location if location.endswith("//") else location.rstrip("/")
    return os.path.abspath(os.path.expanduser(location))


class _LocalFiles:
    """The part of fsspec's interface that `Folder` uses. Importing fsspec would be a third of `report`'s time."""

    isdir = staticmethod(os.path.isdir)
    isfile = staticmethod(os.path.isfile)
    makedirs = staticmethod(os.makedirs)
    open = staticmethod(open)
    rm_file = staticmethod(os.unlink)

    def ls(self, path: str, detail: bool) -> list[str]:
        return os.listdir(path)

    def mv(self, path: str, target: str, recursive: bool) -> None:
        os.replace(path, target)


class Folder:
    def __init__(self, location: "str | os.PathLike[str]") -> None:
        location = os.fspath(location)
        self._fs: Any = _LocalFiles()
        location = location.removeprefix("file://")
        self.is_local = "://" not in location
        if not self.is_local:
            from fsspec.core import url_to_fs

            self._fs, self._root = url_to_fs(location)
        else:
            self._root = location = absolute(location)
        self.location = location.rstrip("/") or location

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else str(self._root)

    def locate(self, name: str) -> str:
        """Where `name` is, as a user would type it."""
        return posixpath.join(self.location, name)

    def create(self) -> None:
        self._fs.makedirs(self._root, exist_ok=True)

    def names(self, subfolder: str = "") -> list[str]:
        if not self.is_folder(subfolder):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in self._fs.ls(self._path(subfolder), detail=False))

    def is_folder(self, name: str = "") -> bool:
        return bool(self._fs.isdir(self._path(name)))

    def is_file(self, name: str) -> bool:
        return bool(self._fs.isfile(self._path(name)))

    def read(self, name: str, limit: int = -1) -> bytes:
        with self._fs.open(self._path(name), "rb") as file:
            return bytes(file.read(limit))

    def write(self, name: str, content: bytes) -> None:
        path = self._path(name)
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        if not self.is_local:  # object stores replace a whole object at once
            self._fs.pipe_file(path, content)
            return
        draft = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "wb") as file:
                file.write(content)
            os.replace(draft, path)
        finally:
            with suppress(OSError):
                os.unlink(draft)

    def move(self, name: str, new_name: str) -> None:
        target = self._path(new_name)
        self._fs.makedirs(posixpath.dirname(target), exist_ok=True)
        self._fs.mv(self._path(name), target, recursive=True)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def remove_if_empty(self, name: str = "") -> None:
        if self.is_local:  # an object store has no empty folders
            with suppress(OSError):
                os.rmdir(self._path(name))
