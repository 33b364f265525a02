"""Page-aligned memory that is allocated once and used again, since fresh pages cost more than a copy."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable

import torch

from .stored.pages import HUGE_PAGES, WIPE_ON_FORK, address_of, advise
from .stored.storage import PAGE

_HUGE_PAGE = 2 << 20


class Buffer:
    """With `path`, it is that file, mapped."""

    def __init__(self, path: str | None = None) -> None:
        self._path, self._is_pinned = path, False
        self.view, self.address = memoryview(b""), 0
        self.content: object = None  # what its last user says is still in it

    def reserve(self, size: int) -> None:
        size = max(whole_pages(size), PAGE)
        if size == len(self.view) or (size < len(self.view) and self._path is None):
            return
        self.release()
        self.view = _private(size) if self._path is None else memoryview(_shared(self._path, size))
        self.address = address_of(self.view)

    def pin(self) -> None:
        """For CUDA, whose own pinned allocator rounds up to a power of two. If it fails, copies are only slower."""
        if not self._is_pinned:
            self._is_pinned = int(torch.cuda.cudart().cudaHostRegister(self.address, len(self.view), 1)) == 0
            if not self._is_pinned:
                with contextlib.suppress(RuntimeError):  # the next launch would report that failure as its own
                    torch.ones(1, device="cuda")

    def release(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self.address)
        self.view, self.address, self.content, self._is_pinned = memoryview(b""), 0, None, False


def whole_pages(size: int) -> int:
    return size + -size % PAGE


def extents_of(stretches: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest runs of whole pages, as start and end, that hold each (start, size)."""
    extents: list[tuple[int, int]] = []
    for start, size in sorted(stretches):
        first, end = start - start % PAGE, whole_pages(start + size)
        if extents and first <= extents[-1][1]:
            extents[-1] = extents[-1][0], max(end, extents[-1][1])
        else:
            extents.append((first, end))
    return extents


def tensor_on(view: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return (
        torch.frombuffer(view, dtype=dtype).view(shape) if len(view) else torch.empty(shape, dtype=dtype, device="cpu")
    )


def ask_for_huge_pages(address: int, size: int) -> None:
    if size >= _HUGE_PAGE:
        start = whole_pages(address)
        advise(start, (address + size - start) // PAGE * PAGE, HUGE_PAGES)


def _private(size: int) -> memoryview:
    """Unless a fork wipes it, a DataLoader's workers would make each page be copied again, and keep the old one."""
    pages = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    for advice in (HUGE_PAGES, WIPE_ON_FORK):
        advise(address_of(pages), size, advice)
    return pages


def _shared(path: str, size: int) -> mmap.mmap:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        file.truncate(size)
        os.posix_fallocate(file.fileno(), 0, size)  # a page that cannot be had later would be a SIGBUS
        return mmap.mmap(file.fileno(), size, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
