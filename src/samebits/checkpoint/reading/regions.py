"""Stretches of bytes in files, which are read only when asked for."""

from __future__ import annotations

import contextlib
import io
import mmap
import operator
import os
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, cast

from ...model.errors import FormatError

BLOCK_BYTES = 1 << 20
_MAX_INFLATION, _ALWAYS_INFLATED_BYTES = 50, 256 << 20
_MALFORMED = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, NotImplementedError, TypeError, ValueError),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class Region:
    source: str | bytes = field(repr=False)  # a path, or the bytes themselves
    start: int
    size: int
    crc: int | None = None  # what the file says that these bytes should give

    @staticmethod
    def of(source: str | bytes) -> Region:
        return Region(source, 0, len(source) if isinstance(source, bytes) else os.path.getsize(source))

    @property
    def packed_size(self) -> int:
        """At most that of the file which it was unpacked from."""
        return min(self.size, self.source.packed_size) if isinstance(self.source, _TemporaryPath) else self.size

    def part(self, start: int, size: int, crc: int | None = None) -> Region:
        start, size = operator.index(start), operator.index(size)  # both may come from a file
        if not 0 <= start <= start + size <= self.size:
            raise FormatError(
                f"it is cut off or damaged: it needs {start + size:,} bytes where there are {self.size:,}"
            )
        return Region(self.source, self.start + start, size, crc)

    def read(self, start: int = 0, at_most: int | None = None) -> bytes:
        size = max(self.size - start, 0) if at_most is None else max(min(at_most, self.size - start), 0)
        if isinstance(self.source, bytes):
            return self.source[self.start + start : self.start + start + size]
        with open(self.source, "rb") as file:
            file.seek(self.start + start)
            data = file.read(size)
        if len(data) != size:
            raise FormatError(f"{self.source} got shorter while it was read; wait until it has been saved")
        return data

    def blocks(self) -> Iterator[bytes]:
        return (self.read(start, BLOCK_BYTES) for start in range(0, self.size, BLOCK_BYTES))

    def fails_its_crc(self) -> bool:
        crc = 0
        for block in self.blocks() if self.crc else ():  # torch writes 0 when it is told not to compute one
            crc = zlib.crc32(block, crc)
        return crc != (self.crc or 0)

    def mapped(self) -> memoryview:
        """Writable, as torch wants it, but no write would reach the file. Unmapped when the last view is dropped."""
        if isinstance(self.source, bytes):
            return memoryview(bytearray(self.read()))
        lead = self.start % mmap.ALLOCATIONGRANULARITY
        with open(self.source, "rb") as file:
            pages = mmap.mmap(file.fileno(), lead + self.size, offset=self.start - lead, access=mmap.ACCESS_COPY)
        return memoryview(pages)[lead:]

    def stream(self) -> IO[bytes]:
        return cast("IO[bytes]", _Stream(self))


class _Stream(io.RawIOBase):
    """Unlike a file, it ends with its region, and allocates no more than is there."""

    def __init__(self, region: Region) -> None:
        self._region, self._position = region, 0
        self._ahead, self._ahead_from = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._region.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        size, start = self._region.size if size < 0 else size, self._position - self._ahead_from
        if not 0 <= start <= len(self._ahead) - size:
            self._ahead = self._region.read(self._position, max(size, io.DEFAULT_BUFFER_SIZE))
            self._ahead_from, start = self._position, 0
        data = self._ahead[start : start + size]
        self._position += len(data)
        return data


class _TemporaryPath(str):
    """Its file lasts as long as a region refers to it."""

    packed_size = 0


def inflate(streams: Iterable[IO[bytes]], compressed_size: int) -> list[Region]:
    """What each of these decompressing streams gives, in one temporary file."""
    limit = max(_MAX_INFLATION * compressed_size, _ALWAYS_INFLATED_BYTES)
    descriptor, name = tempfile.mkstemp(prefix="samebits-")
    path, regions = _TemporaryPath(name), []
    path.packed_size = compressed_size
    weakref.finalize(path, os.unlink, name)
    with open(descriptor, "wb") as file:
        for stream in streams:
            start = file.tell()
            while block := stream.read(BLOCK_BYTES):
                if file.tell() + file.write(block) > limit:
                    raise FormatError(f"it unpacks to more than {_MAX_INFLATION} times its size; unpack it first")
            regions.append(Region(path, start, file.tell() - start))
    return regions


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Turn whatever goes wrong with a file's content into an error that names the file."""
    try:
        yield
    except FormatError as error:
        if str(error).startswith("cannot read "):
            raise
        raise type(error)(f"cannot read {path}: {error}") from None
    except RecursionError:
        raise FormatError(f"cannot read {path}: it is nested too deeply") from None
    except OSError as error:
        raise FormatError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except _MALFORMED as error:
        raise FormatError(f"cannot read {path}: it is cut off or damaged ({ascii(str(error)[:100])[1:-1]})") from None
