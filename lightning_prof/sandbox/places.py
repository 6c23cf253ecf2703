"""The few places where a program in the sandbox writes to the real files."""

import os
from collections.abc import Sequence
from pathlib import Path

# Drivers and shared memory are under /dev, and a thread is named through /proc.
SYSTEM_FOLDERS = ("/dev", "/proc")


def is_inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it. Both are absolute and normalized."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def nearest_folder(path: str) -> str:
    """The closest folder above `path` that exists."""
    return next((str(parent) for parent in Path(path).parents if os.path.isdir(parent)), os.sep)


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
