"""Runs a command as on a system with less to offer: `python as_system.py SYSTEM USER_ID COMMAND...`.

It forbids system calls as a container's runtime does, with a seccomp filter.
"""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

from lightning_prof.sandbox.linux import libc

UNSHARE = {"x86_64": 272, "aarch64": 97}[os.uname().machine]
SECCOMP = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
LANDLOCK = 444
FORBIDDEN = {
    "overlay": [],
    "overlay_alone": [LANDLOCK, SECCOMP],
    "landlock": [UNSHARE],
    "landlock_alone": [UNSHARE, SECCOMP],
    "neither": [UNSHARE, LANDLOCK],
}
NEW_MOUNT_NAMESPACE, RECURSIVE_PRIVATE, RECURSIVE_BIND = 0x20000, 0x44000, 0x5000


def forbid(numbers):
    program = [(0x20, 0, 0, 0)]  # load the call's number
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
    libc.give_up_new_privileges()
    libc.call("syscall", SECCOMP, 1, 0, struct.pack("HP", len(program), ctypes.addressof(code)))


def become(user):
    """Root may keep Python in a closed folder. In this process's own mounts, an open one takes that folder's place."""
    libc.call("unshare", NEW_MOUNT_NAMESPACE)
    libc.call("mount", b"none", b"/", None, RECURSIVE_PRIVATE, None)
    needed = [Path(folder).resolve() for folder in (sys.base_prefix, Path(__file__).parents[2], sys.prefix)]
    descriptors = [os.open(folder, os.O_PATH) for folder in needed]
    for folder, descriptor in zip(needed, descriptors, strict=True):
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                libc.call("mount", b"tmpfs", bytes(parent), b"tmpfs", 0, b"mode=755")
        if not folder.exists():
            folder.mkdir(parents=True)
            libc.call("mount", f"/proc/self/fd/{descriptor}".encode(), bytes(folder), None, RECURSIVE_BIND, None)
    os.setgroups([user + 1])
    os.setgid(user)
    os.setuid(user)


if __name__ == "__main__":
    system, user, *command = sys.argv[1:]
    if int(user) != os.geteuid():
        become(int(user))
    forbid(FORBIDDEN[system])
    os.execv(command[0], command)
