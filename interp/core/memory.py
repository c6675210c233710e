"""When the C library gives freed memory back to the system. This concerns glibc alone, and so Linux."""

import ctypes
import platform

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stop glibc from returning freed pages to the system, since faulting them in again can take a third of the time.

    The setting holds for the whole process, so the command makes it and the library does not.
    """
    if _glibc is not None:
        trim_threshold, mmap_threshold = -1, -3
        _glibc.mallopt(trim_threshold, 2**30)
        _glibc.mallopt(mmap_threshold, 2**27)


def return_freed_memory() -> None:
    """Return freed pages now. glibc fails to reuse large tensors of one size, so a loop over them can grow by GBs."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
