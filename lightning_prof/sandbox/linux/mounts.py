"""Gives this process its own view of the files: some folders are overlaid, and the rest are read-only.

An overlay lets every write succeed, and keeps the result in a separate *upper* folder.
"""

import os
import re
import struct
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lightning_prof.sandbox.files import is_inside
from lightning_prof.sandbox.linux import libc

_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x0002_0000, 0x1000_0000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x8_0000
_MOUNT_SETATTR = 442
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_READ_ONLY = 1


def mount_points() -> list[str]:
    points = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split(b" ")[4]
        points.append(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)))
    return points


def overlay_root(folder: str, points: Collection[str]) -> str | None:
    """The highest folder whose overlay would cover `folder`. One with a mount below it cannot be overlaid."""
    root = None
    for candidate in map(str, (Path(folder), *Path(folder).parents)):
        if any(point != candidate and is_inside(point, candidate) for point in points):
            break
        root = candidate
    return root


def enter_namespace() -> bool:
    """Leave the system's mounts for a private copy of them. Return whether that took a user namespace."""
    user, group = os.geteuid(), os.getegid()
    is_unprivileged = False
    try:
        libc.call("unshare", _NEW_MOUNT_NAMESPACE)
    except PermissionError:
        is_unprivileged = True
        libc.call("unshare", _NEW_MOUNT_NAMESPACE | _NEW_USER_NAMESPACE)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # No mount of ours goes out, but a folder that the system mounts on demand still comes in.
    _mount("none", "/", None, _RECURSIVE | _SLAVE)
    return is_unprivileged


def overlay(
    roots: Mapping[str, Sequence[str]], writable: Sequence[str], layers: str, is_unprivileged: bool
) -> list[str]:
    """Overlay each of `roots`, keep `writable` as they are, and make all else read-only. Return the roots that worked.

    Each root comes with the folders below it that the program is expected to write in. The upper folders are made in
    `layers`.
    """
    working_folder = os.getcwd()
    os.chdir(layers)  # from here, short relative paths reach the upper folders even once `layers` is overlaid
    real_folders = {folder: os.open(folder, os.O_PATH) for folder in writable}
    mounted = []
    for number, (root, folders) in enumerate(roots.items()):
        with suppress(OSError):  # not every file system can be overlaid
            _overlay(root, folders, f"disk{number}", f"memory{number}", is_unprivileged)
            mounted.append(root)
    if not mounted:
        raise OSError("the kernel mounts no overlay")
    for folder, descriptor in real_folders.items():
        if any(is_inside(folder, root) for root in mounted) or not os.path.ismount(folder):
            _mount(f"/proc/self/fd/{descriptor}", folder, None, _BIND | _RECURSIVE)
        os.close(descriptor)
    _set_attributes("/", _AT_RECURSIVE, add=_READ_ONLY)
    for point in mount_points():
        if point in mounted or any(is_inside(point, folder) for folder in writable):
            with suppress(OSError):  # it was read-only before, or another mount hides it
                _set_attributes(point, 0, remove=_READ_ONLY)
    os.chdir(working_folder)
    return mounted


def _overlay(root: str, folders: Sequence[str], on_disk: str, in_memory: str, is_unprivileged: bool) -> None:
    os.mkdir(on_disk)
    try:
        _overlay_with(on_disk, root, folders, is_unprivileged)
    except OSError:  # NFS cannot hold an upper folder, nor can the overlay that is a container's own disk
        os.mkdir(in_memory)
        _mount("tmpfs", in_memory, "tmpfs")
        _overlay_with(in_memory, root, folders, is_unprivileged)


def _overlay_with(layer: str, root: str, folders: Sequence[str], is_unprivileged: bool) -> None:
    upper, work = f"{layer}/upper", f"{layer}/work"
    os.mkdir(work)
    # In a user namespace the kernel copies up nothing that another user owns, such as the folder above a home.
    for folder in folders:
        os.makedirs(os.path.normpath(os.path.join(upper, os.path.relpath(folder, root))), exist_ok=True)
    options = "redirect_dir=on"  # so that a folder can be renamed
    if is_unprivileged:
        options = "userxattr"
        os.setxattr(work, "user.test", b"")  # without these the mount succeeds, but no folder can be made anew
    lower = os.open(root, os.O_PATH)  # its name may hold the commas and colons that separate options
    folder_options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work}"
    try:
        _mount("overlay", root, "overlay", 0, f"{folder_options},{options}")
    finally:
        os.close(lower)
    if os.statvfs(root).f_flag & os.ST_RDONLY:
        raise OSError("the overlay is read-only")


def _mount(source: str, target: str, kind: str | None, flags: int = 0, options: str = "") -> None:
    file_system = kind.encode() if kind else None
    libc.call("mount", os.fsencode(source), os.fsencode(target), file_system, flags, options.encode())


def _set_attributes(point: str, flags: int, add: int = 0, remove: int = 0) -> None:
    attributes = struct.pack("=4Q", add, remove, 0, 0)
    libc.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(point), flags, attributes, len(attributes))
