"""System calls that Python has no function for."""

import ctypes
import os
from functools import cache

_SET_NO_NEW_PRIVILEGES = 38


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    # A variadic function such as `syscall` reads whole words, and ctypes would pass 32 bits.
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result = getattr(_library(), function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return int(result)


def give_up_new_privileges() -> None:
    """Stop this process from gaining rights, as by `sudo`. Landlock and seccomp are then open to any user."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
