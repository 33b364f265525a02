"""Finds the files, and gives their content as UTF-8 in pieces, however they were packed or encoded."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from ...model.errors import UsageError
from ...runs.store import furniture

PIECE_BYTES = 1 << 20
MAX_FILES, MAX_DEPTH = 100_000, 32
STANDARD_INPUT = "-"

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_MOST_LAYERS = 3
_ALWAYS_UNPACKED_BYTES, _MOST_EXPANSION = 256 << 20, 10_000  # one layer of gzip or xz stays below that
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def files_in(folder: str) -> list[str]:
    """Links to folders are not followed, and pipes and devices are left alone."""
    found: list[str] = []

    def refuse(error: OSError) -> None:
        if error.filename == folder:
            raise UsageError(f"cannot read {folder}: {error.strerror}")
        found.append(error.filename)  # to be reported when it is opened

    for parent, folders, names in os.walk(folder, onerror=refuse):
        left_out = {".git", *furniture(names)}
        folders[:], names = sorted({*folders} - left_out), list({*names} - left_out)
        if os.path.relpath(parent, folder).count(os.sep) >= MAX_DEPTH:
            raise UsageError(f"{folder} has folders nested over {MAX_DEPTH} deep")
        found += filter(os.path.isfile, (os.path.join(parent, name) for name in sorted(names)))
        if len(found) > MAX_FILES:
            raise UsageError(f"{folder} holds over {MAX_FILES:,} files; name the folders of the jobs that matter")
    return found


class Source:
    """`head` is its first piece. `damage` says why it ended early, once it has."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self.damage, self.is_packed = name, "", False
        self._file, self.head = file, b""
        self._packed: _Rejoined | None = None
        self._given = 0
        self.head = self._read()
        for _ in range(_MOST_LAYERS):
            if unpack := next((opener for magic, opener in _UNPACKERS.items() if self.head.startswith(magic)), None):
                rejoined = _Rejoined(self.head, self._file)
                self._file, self._packed = unpack(io.BufferedReader(rejoined)), self._packed or rejoined
                self.head, self.is_packed = self._read(), True
        encoding = _wide_encoding(self.head)
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace") if encoding else None
        self.head = self._as_utf8(self.head).removeprefix(codecs.BOM_UTF8)

    def pieces(self) -> Iterator[bytes]:
        yield self.head
        while piece := self._read():
            yield self._as_utf8(piece)

    def whole(self, most: int) -> bytes | None:
        """None if there is more than that."""
        data = io.BytesIO()
        for piece in self.pieces():
            if data.write(piece) and data.tell() > most:
                return None
        return data.getvalue()

    def _as_utf8(self, piece: bytes) -> bytes:
        return piece if self._decoder is None else self._decoder.decode(piece).encode(errors="replace")

    def _read(self) -> bytes:
        parts, size = [], 0
        try:
            while size < PIECE_BYTES and not self.damage:
                part = cast(io.BufferedReader, self._file).read1(PIECE_BYTES - size)
                if not part:
                    break
                parts.append(part)
                size += len(part)
        except EOFError:
            self.damage = "its packed data is cut off"
        except (OSError, zlib.error, lzma.LZMAError) as error:
            self.damage = getattr(error, "strerror", None) or f"its packed data is damaged ({error})"
        self._given += size
        if self._packed and self._given > _ALWAYS_UNPACKED_BYTES + _MOST_EXPANSION * self._packed.given:
            self.damage = f"it unpacks to over {_MOST_EXPANSION:,} times its size; unpack it first"
        return b"".join(parts)


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest
        self.given = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self.given += len(data)
        return len(data)


def _wide_encoding(head: bytes) -> str | None:
    if marked := next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[:2000:2], head[1:2000:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.9 * len(zeros) and letters.count(0) < 0.1 * len(letters):
            return encoding
    return None


@contextlib.contextmanager
def open_source(path: str) -> Iterator[Source]:
    if path == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("nothing is piped in for -")
        yield Source("standard input", sys.stdin.buffer)
        return
    try:
        mode = os.stat(path).st_mode
        if (stat.S_ISCHR(mode) or stat.S_ISBLK(mode)) and os.path.realpath(path) != os.devnull:
            raise UsageError(f"cannot read {path}: it is a device, and may never end")
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield Source(path, file)
