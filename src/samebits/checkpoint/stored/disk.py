"""Local and shared disks. Large writes bypass the page cache, which would cost a copy and a core."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
from collections.abc import Callable, Sequence

from .pages import HUGE_PAGES, READ_IN, address_of, advise
from .storage import PAGE
from .transfers import cut_up, in_threads

_DIRECT = getattr(os, "O_DIRECT", 0)
_LEAST_DIRECT_BYTES = 1 << 20
_CALL_BYTES = 64 << 20
_READ_BYTES, _READERS = 4 << 20, 4


class DiskStorage:
    def __init__(self, directory: str, is_memory: bool = False) -> None:
        self._given, self.is_memory = os.path.expanduser(directory), is_memory
        self._root = os.path.abspath(self._given)  # the job may change its working directory

    def name_of(self, path: str = "") -> str:
        return os.path.join(self._given, path) if path else self._given

    def path_of(self, path: str) -> str:
        return os.path.join(self._root, path)

    def entries(self, folder: str = "") -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path_of(folder)) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):  # retention is at work, or a link leads nowhere
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return found

    def read(self, path: str) -> bytes:
        with open(self.path_of(path), "rb") as file:
            return file.read()

    def read_into(self, path: str, places: Sequence[tuple[int, memoryview]]) -> None:
        """Several readers keep the disk busy while the system clears the fresh pages that they read into."""

        def read(piece: tuple[int, memoryview]) -> None:
            offset, view = piece
            with open(self.path_of(path), "rb", buffering=0) as file:
                left = os.fstat(file.fileno()).st_size - file.seek(offset)
                _transfer(file.fileno(), view, left, lambda part: file.readinto(part) or 0)

        in_threads(read, cut_up(places, _READ_BYTES), _READERS)

    def mapped(self, path: str, extents: Sequence[tuple[int, int]]) -> memoryview | None:
        """Through the page cache, so that the ranks of a node read what they share only once."""
        with open(self.path_of(path), "rb") as file:
            if os.fstat(file.fileno()).st_size < _LEAST_DIRECT_BYTES:
                return None
            try:
                view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))  # torch wants it writable
            except OSError:
                return None
        advise(start := address_of(view), len(view), HUGE_PAGES)  # which also makes the reads large
        pieces = cut_up([(first, view[first:end]) for first, end in extents], _READ_BYTES)
        # Touching a page that the disk cannot give would be a SIGBUS. This fails instead, as on Linux before 5.14.
        are_read = in_threads(lambda piece: advise(start + piece[0], len(piece[1]), READ_IN), pieces, _READERS)
        return view if all(are_read) else None

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        target = self.path_of(path)
        _make_folder(os.path.dirname(target))
        with open(target, "wb", buffering=0) as file:
            for part in parts:
                _transfer(file.fileno(), memoryview(part), len(part), file.write)
            os.fsync(file.fileno())
        _sync_folder(os.path.dirname(target))

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path_of(path))
            _sync_folder(os.path.dirname(self.path_of(path)))

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path_of(folder))


def _transfer(descriptor: int, view: memoryview, size: int, move: Callable[[memoryview], int]) -> None:
    """Read or write `size` bytes: directly, unless the file system or the alignment forbids it."""
    is_direct = _set_direct(descriptor, len(view) >= _LEAST_DIRECT_BYTES and len(view) % PAGE == 0)
    done = 0
    while done < min(size, len(view)):
        try:
            moved = move(view[done : done + _CALL_BYTES])
        except OSError as error:
            if not is_direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                raise
            is_direct = _set_direct(descriptor, False)
            continue
        if not moved:
            raise OSError(errno.EIO, "the file ended early")
        done += moved


def _set_direct(descriptor: int, wanted: bool) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _DIRECT if wanted else 0)
    except OSError:
        return False
    return wanted and bool(_DIRECT)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(PermissionError):  # a parent that may be entered but not read
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some shared file systems cannot
                raise
        finally:
            os.close(descriptor)
