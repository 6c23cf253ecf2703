"""Paths and files: the few places that stay writable, and moving and removing in spite of an overlay.

`linux/` and each of the program's processes import this, so it uses the standard library alone.
"""

import errno
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Drivers and shared memory are under /dev, and a thread is named through /proc.
SYSTEM_FOLDERS = ("/dev", "/proc")


def is_inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it. Both are absolute and normalized."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def nearest_folder(path: str) -> str:
    """The closest folder above `path` that exists."""
    for parent in Path(path).parents:
        if os.path.isdir(parent):
            return str(parent)
    return os.sep


def caches(users_folders: Sequence[str]) -> list[str]:
    """The model and compiler caches that exist, so that nothing is downloaded or built twice.

    A variable can point one anywhere. If it then holds one of `users_folders`, it is more than a cache.
    """
    variable = os.environ.get
    root = variable("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = variable("HF_HOME") or f"{root}/huggingface"
    torch = variable("TORCH_HOME") or f"{root}/torch"
    named = [
        variable("HF_HUB_CACHE") or f"{hugging_face}/hub",
        variable("HF_XET_CACHE") or f"{hugging_face}/xet",
        variable("HF_MODULES_CACHE") or f"{hugging_face}/modules",
        f"{torch}/hub",
        variable("PYTORCH_KERNEL_CACHE_PATH") or f"{root}/torch/kernels",
        variable("TORCH_EXTENSIONS_DIR") or f"{root}/torch_extensions",
        variable("CUDA_CACHE_PATH") or "~/.nv/ComputeCache",
    ]
    found = []
    for name in named:
        cache = os.path.realpath(os.path.expanduser(name))
        if os.path.isdir(cache) and not any(is_inside(folder, cache) for folder in users_folders):
            found.append(cache)
    return found


def move(rename: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    """Call `rename`, or copy and remove as `mv` does.

    Overlays divide one disk into several, and an ordinary user's overlay cannot rename a folder.
    """
    try:
        rename(src, dst, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or kwargs:
            raise
        if os.path.isdir(src) and not os.path.islink(src):
            if os.path.lexists(dst):
                os.rmdir(dst)
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            if os.path.lexists(dst):
                os.unlink(dst)
            shutil.copy2(src, dst, follow_symlinks=False)
            os.unlink(src)


def remove_tree(root: Path) -> None:
    """Remove a folder of ours. An overlay leaves folders in it that even their owner may not enter."""
    for folder, subfolders, _ in os.walk(root):
        for name in subfolders:
            path = os.path.join(folder, name)
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    shutil.rmtree(root)
