"""Has Landlock refuse every write outside some folders, for this process and all that it starts."""

import os
import struct
from collections.abc import Iterable

from lightning_prof.sandbox.linux import libc

# These numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1

VERSION_THAT_STOPS_TRUNCATION = 3
# The rights to change something, by the version of Landlock that first knew them.
_WRITING_RIGHTS = {
    1: 0b1_1111_1111_0010,  # to write to a file, and to make or remove an entry of any kind
    2: 1 << 13,  # to move or link a file into another folder
    VERSION_THAT_STOPS_TRUNCATION: 1 << 14,
}


def version() -> int:
    """The version of the kernel's Landlock, or 0 if it has none."""
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    except OSError:
        return 0


def refuse_writes_outside(folders: Iterable[str]) -> None:
    rights = sum(bits for since, bits in _WRITING_RIGHTS.items() if since <= version())
    handled = struct.pack("=Q", rights)
    ruleset = libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.give_up_new_privileges()
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
