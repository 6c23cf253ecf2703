"""What glibc's allocator says of its heap. With any other C library the answer is 0."""

import ctypes
import sys


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


_mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
if _mallinfo is not None:
    _mallinfo.restype = _Mallinfo


def free_heap_bytes() -> int:
    """Memory that the program has freed, and that the allocator keeps. Counting it walks the free lists."""
    return 0 if _mallinfo is None else int(_mallinfo().fordblks)
