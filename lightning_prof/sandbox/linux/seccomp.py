"""Has the kernel pause a process at each call that would change a file, so that the host can look at the call.

Landlock alone does not say what it has refused, and a library's error often names no path. Nor does it guard a file's
mode, owner, times or attributes.
"""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

from lightning_prof.sandbox.linux import libc

Action = Literal["open", "make", "remove", "rename", "alter"]


class _Call(NamedTuple):
    action: Action
    # For each path, the positions of its arguments: the descriptor that it starts from, and its text.
    paths: tuple[tuple[int | None, int | None], ...]
    x86_64: int
    aarch64: int | None = None


_PATH, _PATH_AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
_CALLS = {
    "open": _Call("open", _PATH, 2),
    "openat": _Call("open", _PATH_AT, 257, 56),
    "creat": _Call("alter", _PATH, 85),
    "mkdir": _Call("make", _PATH, 83),
    "mkdirat": _Call("make", _PATH_AT, 258, 34),
    "mknod": _Call("make", _PATH, 133),
    "mknodat": _Call("make", _PATH_AT, 259, 33),
    "link": _Call("make", ((None, 1),), 86),
    "linkat": _Call("make", ((2, 3),), 265, 37),
    "symlink": _Call("make", ((None, 1),), 88),
    "symlinkat": _Call("make", ((1, 2),), 266, 36),
    "rmdir": _Call("remove", _PATH, 84),
    "unlink": _Call("remove", _PATH, 87),
    "unlinkat": _Call("remove", _PATH_AT, 263, 35),
    "rename": _Call("rename", ((None, 0), (None, 1)), 82),
    "renameat": _Call("rename", ((0, 1), (2, 3)), 264, 38),
    "renameat2": _Call("rename", ((0, 1), (2, 3)), 316, 276),
    "truncate": _Call("alter", _PATH, 76, 45),
    "chmod": _Call("alter", _PATH, 90),
    "fchmod": _Call("alter", _DESCRIPTOR, 91, 52),
    "fchmodat": _Call("alter", _PATH_AT, 268, 53),
    "fchmodat2": _Call("alter", _PATH_AT, 452, 452),
    "chown": _Call("alter", _PATH, 92),
    "lchown": _Call("alter", _PATH, 94),
    "fchown": _Call("alter", _DESCRIPTOR, 93, 55),
    "fchownat": _Call("alter", _PATH_AT, 260, 54),
    "utime": _Call("alter", _PATH, 132),
    "utimes": _Call("alter", _PATH, 235),
    "futimesat": _Call("alter", _PATH_AT, 261),
    "utimensat": _Call("alter", _PATH_AT, 280, 88),
    "setxattr": _Call("alter", _PATH, 188, 5),
    "lsetxattr": _Call("alter", _PATH, 189, 6),
    "fsetxattr": _Call("alter", _DESCRIPTOR, 190, 7),
    "setxattrat": _Call("alter", _PATH_AT, 463, 463),
    "removexattr": _Call("alter", _PATH, 197, 14),
    "lremovexattr": _Call("alter", _PATH, 198, 15),
    "fremovexattr": _Call("alter", _DESCRIPTOR, 199, 16),
    "removexattrat": _Call("alter", _PATH_AT, 466, 466),
}
_MACHINES = {"x86_64": (0xC000_003E, 317), "aarch64": (0xC000_00B7, 277)}  # the kernel's name, and `seccomp`'s number

# The filter is a classic BPF program, which reads a record of the call at these offsets.
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _MACHINE, _ARGUMENTS = 0, 4, 16
_ALLOW, _PAUSE = 0x7FFF_0000, 0x7FC0_0000
_SET_FILTER, _NEW_LISTENER, _WAIT_THROUGH_SIGNALS = 1, 8, 32
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_RECEIVE, _SEND = 0xC050_2100, 0xC018_2101
_NOTICE = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = 1
_AT_FDCWD = -100
_LONGEST_PATH = 4096


def _calls_by_number() -> dict[int, _Call]:
    numbered = {getattr(call, os.uname().machine): call for call in _CALLS.values()}
    numbered.pop(None, None)
    return numbered


def _flags_position(call: _Call) -> int:
    """The position of an `open`'s flags, which follow its path."""
    return (call.paths[0][1] or 0) + 1


def _filter_program(machine: int, only_alterations: bool) -> list[tuple[int, int, int, int]]:
    """The BPF instructions, each as its code, how many to skip if true and if false, and its operand."""
    allow, pause = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _PAUSE)
    program = [(_LOAD, 0, 0, _MACHINE), (_JUMP_IF_EQUAL, 1, 0, machine), allow, (_LOAD, 0, 0, _NUMBER)]
    for number, call in _calls_by_number().items():
        if only_alterations and call.action != "alter":
            continue
        body = [pause]
        if call.action == "open":
            flags = _ARGUMENTS + 8 * _flags_position(call)
            body = [(_LOAD, 0, 0, flags), (_JUMP_IF_ANY_BIT, 0, 1, _WRITING_FLAGS), pause, allow]
        program += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    program.append(allow)
    return program


def pause_at_writes(only_alterations: bool) -> int | None:
    """Install the filter, and return the descriptor on which its calls arrive, or None if this system has no way.

    `only_alterations` leaves out the calls that Landlock guards, and with them nearly all of the cost.
    """
    if os.uname().machine not in _MACHINES:
        return None
    machine, seccomp = _MACHINES[os.uname().machine]
    program = _filter_program(machine, only_alterations)
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc.give_up_new_privileges()
    for options in (_NEW_LISTENER | _WAIT_THROUGH_SIGNALS, _NEW_LISTENER):  # the first needs Linux 5.19
        with suppress(OSError):  # a container may have a listener of its own, and there can be only one
            return libc.call("syscall", seccomp, _SET_FILTER, options, header)
    return None


class PausedCall:
    """A call that waits for the host to `allow` or `refuse` it."""

    def __init__(self, listener: int) -> None:
        """Take the next call. Raises `OSError` if its process has gone meanwhile."""
        notice = bytearray(_NOTICE.size)
        fcntl.ioctl(listener, _RECEIVE, notice)
        self._id, self._thread, _, number, _, _, *self._arguments = _NOTICE.unpack(notice)
        self._listener = listener
        self._call = _calls_by_number()[number]
        self.action = self._call.action
        self.flags: int = self._arguments[_flags_position(self._call)] if self.action == "open" else 0

    def paths(self) -> list[str]:
        """Its paths, made absolute. Raises `OSError` if the process may not be read."""
        return [self._path(start, text) for start, text in self._call.paths]

    def _path(self, start_position: int | None, text_position: int | None) -> str:
        process = f"/proc/{self._thread}"
        text = ""
        if text_position is not None and self._arguments[text_position]:
            with open(f"{process}/mem", "rb", buffering=0) as memory:
                memory.seek(self._arguments[text_position])
                text = os.fsdecode(memory.read(_LONGEST_PATH).partition(b"\0")[0])
        for own, seen_by_the_host in (("/proc/self/", f"{process}/"), ("/dev/fd/", f"{process}/fd/")):
            if text.startswith(own):
                return seen_by_the_host + text.removeprefix(own)
        if os.path.isabs(text):
            return text
        descriptor = _AT_FDCWD
        if start_position is not None:
            descriptor = ctypes.c_int(self._arguments[start_position]).value
        link = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
        start = os.readlink(f"{process}/{link}")
        # A pipe has a name that is no path.
        return os.path.join(process, start, text).rstrip("/") or "/"

    def allow(self) -> None:
        """Let the kernel go on with it, under Landlock's rules."""
        self._respond(0, _CONTINUE)

    def refuse(self) -> None:
        self._respond(-errno.EACCES, 0)

    def skip(self) -> None:
        """Tell the process that it succeeded, and do nothing."""
        self._respond(0, 0)

    def _respond(self, error: int, flags: int) -> None:
        with suppress(FileNotFoundError):  # the process has been killed
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, 0, error, flags))
