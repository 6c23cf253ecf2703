"""What the operating system says of this process's memory, its workers', and the memory and CPUs that it may use."""

import multiprocessing.process
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_STATUS = "/proc/self/status"
_FIELDS = re.compile(rb"\n(VmHWM|VmRSS|VmData|RssFile):\s*(\d+)")


class HostReading(NamedTuple):
    resident: int
    peak: int | None  # the system's high-water mark of `resident`
    file_backed: int  # mapped files, which the system can drop
    reserved: int | None  # private memory, touched or not


class HostCounters:
    """On Linux it keeps /proc's file open until `close`: opening it costs as much as reading it."""

    def __init__(self) -> None:
        self._descriptor = os.open(_STATUS, os.O_RDONLY) if sys.platform == "linux" else None

    def read(self) -> HostReading:
        if self._descriptor is None:
            return _read_elsewhere()
        found = {
            name: int(kilobytes) * 1024 for name, kilobytes in _FIELDS.findall(os.pread(self._descriptor, 16384, 0))
        }
        return HostReading(found[b"VmRSS"], found.get(b"VmHWM"), found.get(b"RssFile", 0), found.get(b"VmData"))

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _read_elsewhere() -> HostReading:
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return HostReading(info.rss, info.peak_wset, 0, info.private)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return HostReading(info.rss, peak if sys.platform == "darwin" else peak * 1024, 0, None)


def reset_host_peak() -> None:
    """Only Linux offers this. It resets `ru_maxrss` too."""
    with suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")


def worker_bytes() -> int:
    """The memory that loader and environment workers hold alone; what they share with this process is in its own."""
    total = 0
    # `active_children()` would also reap the dead, under the feet of the loader that waits for them.
    for child in list(multiprocessing.process._children):  # type: ignore[attr-defined]
        with suppress(psutil.Error, ValueError):
            if child.pid is not None:
                total += psutil.Process(child.pid).memory_full_info().uss
    return total


def usable_cpus() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def host_capacity(membership: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the tightest limit of this process's cgroup and its ancestors."""
    limits = [psutil.virtual_memory().total]
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (groups / "memory", "memory.limit_in_bytes") if controllers else (groups, "memory.max")
        group = Path(path.lstrip("/"))
        texts = (_text(root / folder / name).strip() for folder in (group, *group.parents))
        limits += [int(text) for text in texts if text.isdecimal()]
    return int(min(limits))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
