"""Sends what Python reads and writes through the shadows, where no overlay can be mounted.

This lets an ordinary script run. It protects nothing by itself, since native code and other programs pass it by.
"""

import errno
import io
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

import wrapt

from lightning_prof._patches import Wrapper
from lightning_prof.hooks.installer import on_import
from lightning_prof.sandbox.shadows import Entry, Shadows

Function = Callable[..., Any]
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OWN_THE_ORIGINALS = ("_io", "nt", "posix")


class _DirEntry:
    """An `os.DirEntry` of a folder that has shadows."""

    def __init__(self, folder: Any, name: Any, virtual: str) -> None:
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)
        self._virtual = virtual

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._virtual, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._virtual).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._virtual)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._virtual) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._virtual) and (follow_symlinks or not self.is_symlink())


class _Scan:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_DirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class Diversion:
    """Each of its handlers takes the original function, and then that function's arguments."""

    def __init__(self, shadows: Shadows) -> None:
        self._shadows = shadows
        self._folders: dict[int, str] = {}  # by descriptor, the folders that `os.open` has opened
        self._thread = threading.local()

    def install(self) -> None:
        handlers: dict[Function, tuple[str, ...]] = {
            self._read: ("stat", "access", "statvfs", "listxattr", "getxattr", "chdir"),
            partial(self._read, follow=False): ("lstat", "readlink"),
            self._alter: ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"),
            self._make: ("mkdir", "mkfifo"),
            self._remove_file: ("remove", "unlink"),
            self._remove_folder: ("rmdir",),
            self._move: ("rename", "replace"),
            self._link: ("link",),
            self._symlink: ("symlink",),
            self._listdir: ("listdir",),
            self._scandir: ("scandir",),
            self._getcwd: ("getcwd",),
            self._open_descriptor: ("open",),
        }
        wrappers = {id(io.open): self._wrapper(io.open, self._open)}
        for handler, names in handlers.items():
            for name in names:
                if hasattr(os, name):
                    wrappers[id(getattr(os, name))] = self._wrapper(getattr(os, name), handler)
        _replace_everywhere(wrappers)
        self._divert_libraries()

    def _divert_libraries(self) -> None:
        """These take a path, and use it in native code."""
        self._divert("subprocess", "Popen.__init__", 9, "cwd", self._to_read)
        self._divert("torch", "save", 1, "f", self._to_write)
        self._divert("torch", "UntypedStorage.from_file", 0, "filename", self._to_read)
        self._divert("torch", "jit.load", 0, "f", self._to_read)
        self._divert("torch", "_C.ScriptModule.save", 0, "filename", self._to_write)
        self._divert("safetensors", "serialize_file", 1, "filename", self._to_write)
        self._divert("safetensors", "safe_open", 0, "filename", self._to_read)
        self._divert("sqlite3.dbapi2", "connect", 0, "database", self._to_database)
        self._divert("pyarrow", "memory_map", 0, "path", self._to_read)

    def _divert(self, module: str, name: str, position: int, keyword: str, locate: Callable[[Any], Any]) -> None:
        """Have `locate` change one argument of a function, once the script has imported its module."""

        def diverted(function: Function, _instance: object, args: Any, kwargs: dict[str, Any]) -> Any:
            arguments = list(args)
            with self._undiverted():
                if keyword in kwargs:
                    kwargs[keyword] = locate(kwargs[keyword])
                elif len(arguments) > position:
                    arguments[position] = locate(arguments[position])
            return function(*arguments, **kwargs)

        def wrap(imported: ModuleType) -> None:
            with suppress(AttributeError):  # this version of the library lacks it
                wrapt.wrap_function_wrapper(imported, name, diverted)

        on_import(module, wrap)

    def _wrapper(self, original: Function, handler: Function) -> Function:
        def diverted(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_undiverted", False):
                return original(*args, **kwargs)
            with self._undiverted():
                return handler(original, *args, **kwargs)

        # Like the original, and unlike a function, it does not become a method when a class keeps it.
        return update_wrapper(Wrapper(original, diverted), original)

    @contextmanager
    def _undiverted(self) -> Iterator[None]:
        """The shadows themselves work on the real files."""
        self._thread.is_undiverted = True
        try:
            yield
        finally:
            self._thread.is_undiverted = False

    # From a path to its place

    def _find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        text = os.fsdecode(path)
        if not text:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not os.path.isabs(text):
            start = os.getcwd() if dir_fd is None else self._folders.get(dir_fd, f"/proc/self/fd/{dir_fd}")
            text = os.path.join(start, text)
        return self._shadows.find(text, follow)

    def _to_read(self, path: Any) -> Any:
        if not _is_path(path):
            return path
        return self._spelled_for_reading(path, self._find(path))

    def _spelled_for_reading(self, path: Any, entry: Entry) -> Any:
        """The program's own spelling, if that leads to the same place: errors and open files are named by it."""
        actual = entry.to_read
        if actual == os.path.abspath(os.fsdecode(path)):
            return path
        return os.fsencode(actual) if isinstance(path, bytes) else actual

    def _to_write(self, path: Any, keeps_content: bool = False) -> Any:
        if not _is_path(path):
            return path
        return self._shadows.for_writing(self._find(path), keeps_content)

    def _to_database(self, database: Any) -> Any:
        if os.fsdecode(database) in ("", ":memory:") or os.fsdecode(database).startswith("file:"):
            return database
        return self._to_write(database, keeps_content=True)

    # Handlers

    def _open(self, function: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not _is_path(file) or kwargs.get("opener") is not None:  # an opener calls `os.open` itself
            self._thread.is_undiverted = False
            return function(file, mode, *args, **kwargs)
        if "x" in mode:
            file = self._shadows.make_new(self._find(file, follow=False))
        elif "r" in mode and "+" not in mode:
            file = self._to_read(file)
        else:
            file = self._to_write(file, keeps_content="w" not in mode)
        return function(file, mode, *args, **kwargs)

    def _open_descriptor(
        self, function: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        entry = self._find(path, dir_fd, follow=not flags & (os.O_EXCL | getattr(os, "O_NOFOLLOW", 0)))
        if flags & os.O_CREAT and flags & os.O_EXCL:
            actual = self._shadows.make_new(entry)
        elif flags & _WRITING_FLAGS:
            actual = self._shadows.for_writing(entry, keeps_content=not flags & os.O_TRUNC)
        else:
            actual = entry.to_read
        descriptor: int = function(actual, flags, mode)
        if os.path.isdir(actual):
            self._folders[descriptor] = entry.virtual
        else:
            self._folders.pop(descriptor, None)
        return descriptor

    def _read(self, function: Function, path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
        if not _is_path(path):
            return function(path, *args, **kwargs)
        dir_fd = kwargs.pop("dir_fd", None)
        entry = self._find(path, dir_fd, follow and kwargs.get("follow_symlinks", True))
        actual = self._spelled_for_reading(path, entry) if dir_fd is None else entry.to_read
        return function(actual, *args, **kwargs)

    def _alter(self, function: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_path(path):
            entry = self._find(path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", True))
            path = self._shadows.for_writing(entry, keeps_content=True)
        return function(path, *args, **kwargs)

    def _make(self, function: Function, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        function(self._shadows.make_new(self._find(path, dir_fd, follow=False)), *args, **kwargs)

    def _remove_file(self, _: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadows.remove_file(self._find(path, dir_fd, follow=False))

    def _remove_folder(self, _: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadows.remove_folder(self._find(path, dir_fd, follow=False))

    def _move(
        self, _: Function, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        self._shadows.move(self._find(src, src_dir_fd, follow=False), self._find(dst, dst_dir_fd, follow=False))

    def _link(self, function: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._shadows.for_writing(self._find(src, kwargs.pop("src_dir_fd", None)), keeps_content=True)
        target = self._find(dst, kwargs.pop("dst_dir_fd", None), follow=False)
        function(source, self._shadows.make_new(target), **kwargs)

    def _symlink(self, function: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        link = self._find(dst, kwargs.pop("dir_fd", None), follow=False)
        function(src, self._shadows.make_new(link), *args, **kwargs)

    def _getcwd(self, function: Function) -> str:
        return self._shadows.virtual(function())

    def _folder_with_shadows(self, path: Any) -> Entry | None:
        """None for a folder that the original functions list rightly."""
        if isinstance(path, int):
            if path not in self._folders:
                return None
            path = self._folders[path]
        entry = self._find(path)
        is_as_given = entry.actual == os.path.abspath(os.fsdecode(path))
        return None if is_as_given else entry

    def _listdir(self, function: Function, path: Any = ".") -> list[Any]:
        path = "." if path is None else path
        folder = self._folder_with_shadows(path)
        if folder is None:
            return list(function(path))
        names = self._shadows.names_in(folder)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, function: Function, path: Any = ".") -> Any:
        path = "." if path is None else path
        folder = self._folder_with_shadows(path)
        if folder is None:
            return function(path)
        entries = []
        for name in self._listdir(os.listdir, path):
            entries.append(_DirEntry(path, name, os.path.join(folder.virtual, os.fsdecode(name))))
        return _Scan(entries)


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _replace_everywhere(wrappers: dict[int, Function]) -> None:
    """Replace functions, given by their ids, under every name: `bz2` and `tarfile` keep their own for `open`."""
    owners: list[Any] = [module for name, module in sys.modules.items() if name not in _OWN_THE_ORIGINALS]
    owners += [getattr(pathlib, "_NormalAccessor", None)]  # Python 3.10's pathlib has them in a class
    for owner in owners:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if id(value) in wrappers:
                setattr(owner, name, wrappers[id(value)])
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([wrappers[id(function)] for function in supported if id(function) in wrappers])
