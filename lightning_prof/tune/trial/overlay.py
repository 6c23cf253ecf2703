"""Keeps a trial's training from changing the user's files.

A training loop saves `best.pt`, appends to a log and deletes old checkpoints. Once the overlay is on, each file that
Python would write goes to a *shadow* in the trial's folder, and is read back from there. The user's own files are
neither moved nor removed. Before that, writes are only noted: they may be downloads or caches that training needs.
"""

import builtins
import io
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_prof._patches import Patches
from lightning_prof.tune.trial.wrapping import edit_arguments

_WRITING_FLAGS = os.O_CREAT | os.O_TRUNC | os.O_APPEND
_MOST_NOTED = 100
_NOT_RESULTS = ("/dev", "/proc", "/sys", "~/.cache", "~/.config")


def _exists(path: Any) -> bool:
    """Really, as `os.path.exists` would look through the overlay."""
    return os.access(path, os.F_OK, follow_symlinks=os.access not in os.supports_follow_symlinks)


def _inductors_prefix() -> tuple[str, ...]:
    """Inductor runs the C++ compiler in a folder here, whatever its cache is set to."""
    # To call `gettempdir` would settle the folder before the script can set `TMPDIR`.
    return (os.path.join(tempfile.tempdir, "torchinductor_"),) if tempfile.tempdir else ()


class Overlay:
    def __init__(self, trial_folder: pathlib.Path) -> None:
        self.is_on = False
        self.written: dict[str, None] = {}  # before it was on
        self._folder = str(trial_folder)
        self._exempt = tuple(os.path.join(os.path.expanduser(one), "") for one in (trial_folder.parent, *_NOT_RESULTS))

    def install(self) -> None:
        kinds: dict[Callable[..., Any], tuple[str, ...]] = {
            self._read: ("stat", "lstat", "listdir", "scandir", "readlink", "listxattr", "getxattr"),
            self._make_folder: ("mkdir",),
            self._alter: ("remove", "unlink", "rmdir", "rmtree", "chmod", "utime", "truncate", "setxattr"),
            self._move: ("rename", "replace"),
            self._link: ("link", "symlink"),
        }
        wrappers = {name: wrapper for wrapper, names in kinds.items() for name in names}
        # Python 3.10's pathlib has its own references to these functions.
        of_pathlib = getattr(pathlib, "_normal_accessor", None)
        wraps = [(home, name, wrapper) for home in (os, shutil, of_pathlib) for name, wrapper in wrappers.items()]
        wraps += [(home, "open", self._open) for home in (builtins, io, of_pathlib)]
        for home, name, wrapper in (*wraps, (os, "open", self._open_descriptor)):
            Patches().wrap(home, name, partial(partial, wrapper))
        # A killed process cannot remove its temporary files. And a compiler must find them where it is told they are.
        for name in ("mkdtemp", "mkstemp", "NamedTemporaryFile", "TemporaryFile"):
            edit_arguments(f"tempfile:{name}", lambda given: given.update(dir=given.get("dir") or self._folder))
        # These two write from outside Python.
        for saver, argument in (("torch:save", "f"), ("safetensors.torch:save_file", "filename")):
            edit_arguments(saver, partial(self._divert_argument, argument))

    def _shadow_of(self, path: Any) -> str | None:
        """None for what is left alone."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        is_exempt = (whole + os.sep).startswith(self._exempt + _inductors_prefix())
        return None if is_exempt else f"{self._folder}{os.sep}shadows{os.path.splitdrive(whole)[1]}"

    def _to_write(self, path: Any) -> Any:
        if (shadow := self._shadow_of(path)) is None:
            return path
        if not self.is_on:
            if len(self.written) < _MOST_NOTED:
                self.written[os.path.abspath(os.fsdecode(path))] = None
            return path
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        return shadow

    def _to_read(self, path: Any) -> Any:
        if not self.is_on or (shadow := self._shadow_of(path)) is None or not _exists(shadow):
            return path
        return path if os.path.isdir(shadow) and _exists(path) else shadow

    def _is_the_users(self, path: Any) -> bool:
        return self.is_on and self._shadow_of(path) is not None and self._to_read(path) is path

    def _divert_argument(self, name: str, arguments: dict[str, Any]) -> None:
        arguments[name] = self._to_write(arguments[name])

    # Each of these takes the original function, and then its arguments.

    def _open(self, function: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # "r+" is left alone, since `numpy.memmap` opens whole datasets so.
        return function(self._to_read(file) if "r" in mode else self._to_write(file), mode, *args, **kwargs)

    def _open_descriptor(self, function: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return function(self._to_write(path) if flags & _WRITING_FLAGS else self._to_read(path), flags, *args, **kwargs)

    def _read(self, function: Callable[..., Any], path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        return function(self._to_read(path), *args, **kwargs)

    def _make_folder(self, function: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        return function(path if _exists(path) else self._to_write(path), *args, **kwargs)

    def _alter(self, function: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None:  # `rmtree` is at work, in a folder that it has been allowed
            return function(path, *args, **kwargs)
        return None if self._is_the_users(path) else function(self._to_read(path), *args, **kwargs)

    def _move(self, function: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> Any:
        return None if self._is_the_users(src) else function(self._to_read(src), self._to_write(dst), **kwargs)

    def _link(self, function: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self._to_read(src), self._to_write(dst), *args, **kwargs)
