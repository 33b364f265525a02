"""Advice to Linux about pages of memory. The mmap module's own would hold the interpreter lock."""

from __future__ import annotations

import ctypes
import sys

HUGE_PAGES, WIPE_ON_FORK, READ_IN = 14, 18, 22
_libc = ctypes.CDLL(None)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def advise(address: int, size: int, advice: int) -> bool:
    """Whether it was followed."""
    return sys.platform == "linux" and not _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
