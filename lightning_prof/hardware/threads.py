"""What Linux says of this process's threads. On other systems each answer is None."""

import ctypes
import os
import struct
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from lightning_prof._atomic import Step, has_gil

# A thread either runs Python, computes in a library that has let go of the GIL, or waits for something else.
State = Literal["python", "native", "waiting"]

_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None  # its calls keep the GIL
_PR_SET_TIMERSLACK = 29
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the C library has no function for this system call
_SCHED_ATTR = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline, period
_SHORTEST_SLICE_NS = 100_000
_SETTLING_US = 60
_Usage = ctypes.c_long * 18  # struct rusage
_RUSAGE_THREAD, _VOLUNTARY_SWITCHES = 1, 16


def wake_precisely() -> None:
    """Ask that the calling thread runs as soon as its timeouts end. Neither request needs a privilege.

    Linux puts timeouts off by 50 µs. And where all CPUs are busy, a thread waits until one is idle or its holder's time
    slice is over, unless it asks for a shorter slice, which it can from Linux 6.12 on. Without that, a sleep's
    share of a busy run comes out half as large again.
    """
    if _libc is None:
        return
    _libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000), 0, 0, 0)
    number = _SCHED_SETATTR.get(os.uname().machine)
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, _SHORTEST_SLICE_NS, 0, 0)
        _libc.syscall(ctypes.c_long(number), 0, attributes, 0)


def _cpu_clock(native_id: int) -> int:
    """It is built here, because `pthread_getcpuclockid` can crash on a thread that has just ended."""
    return ~native_id << 3 | 6


def cpu_seconds(native_id: int) -> float | None:
    if _libc is not None:
        with suppress(OSError):
            return time.clock_gettime(_cpu_clock(native_id))
    return None


def queued_seconds(native_id: int) -> float | None:
    """How long the thread has been ready to run while it had no CPU."""
    try:
        return int(Path(f"/proc/self/task/{native_id}/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return None


def times_woken() -> int | None:
    """How often the calling thread has waited, and been woken. To import `resource` could run a file of the user's."""
    if _libc is None:
        return None
    usage = _Usage()
    _libc.getrusage(_RUSAGE_THREAD, usage)
    return int(usage[_VOLUNTARY_SWITCHES])


class StateProbe:
    """Tells another thread's `State` from whether it runs while the caller holds the GIL, and once it has let go.

    Run `steps` at once, and then ask for `state`. With no GIL, that is None.
    """

    def __init__(self, native_id: int) -> None:
        self.steps: list[Step] = []
        self._native_id = native_id
        self._descriptor: int | None = None
        self._stat = ctypes.create_string_buffer(64)
        self._before, self._after = (ctypes.c_long * 2)(), (ctypes.c_long * 2)()  # CPU time: seconds and nanoseconds
        with suppress(OSError):
            self._descriptor = os.open(f"/proc/self/task/{native_id}/stat", os.O_RDONLY)
        if _libc is not None and self._descriptor is not None and has_gil():
            self.steps = [
                partial(_libc.clock_gettime, _cpu_clock(native_id), self._before),
                partial(_libc.usleep, _SETTLING_US),  # the thread may need this very CPU to come to ask for the GIL
                partial(_libc.clock_gettime, _cpu_clock(native_id), self._after),
                partial(_libc.pread, self._descriptor, self._stat, ctypes.c_size_t(64), ctypes.c_long(0)),
            ]

    def state(self) -> State | None:
        """None too if the thread got no CPU, and so could not show what it does."""
        if not self.steps or self._descriptor is None:
            return None
        if _is_running(self._stat.raw):
            ran_us = (self._after[0] - self._before[0]) * 1e6 + (self._after[1] - self._before[1]) / 1e3
            return "native" if ran_us > _SETTLING_US / 2 else None
        try:
            if _is_running(os.pread(self._descriptor, 64, 0)):
                return "python"
        except ProcessLookupError:  # the thread has ended
            return None
        # On a shared CPU, the thread can take the GIL and come to a later wait before this one has looked.
        ran_s = (cpu_seconds(self._native_id) or 0.0) - (self._after[0] + self._after[1] / 1e9)
        return "python" if ran_s * 1e6 > _SETTLING_US else "waiting"

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _is_running(stat: bytes) -> bool:
    return stat.rpartition(b") ")[2].startswith(b"R")
