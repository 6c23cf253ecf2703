"""Moving and removing files, where the plain calls stumble over an overlay."""

import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any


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
