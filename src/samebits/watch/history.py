"""A few digests of each step of the job, on disk, so that a restart or a requeue can be compared with them."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..model.errors import FormatError

HISTORY_FORMAT = 1
_MAGIC = b"sb-steps"
_HEADER = struct.Struct("<8sIQ")  # with the number of the first step
_ENTRY = struct.Struct("<QQQId??2x")
_CHUNK_ENTRIES = 4096


class Entry(NamedTuple):
    weights: int  # of the first rank
    shared: int  # its weights, gradients and optimizer state, which InvariantDataParallel keeps on any world size
    state: int  # of all ranks
    world_size: int
    time: float
    is_invariant: bool
    is_distrusted: bool = False


class History:
    """If the disk is full, steps go unnoted, and there is less to compare."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        header, self.first = os.pread(self._descriptor, _HEADER.size, 0), 0
        if len(header) == _HEADER.size:
            magic, version, self.first = _HEADER.unpack(header)
            if magic != _MAGIC or version > HISTORY_FORMAT:
                raise FormatError(f"{path} is damaged, or of a newer samebits; remove its folder to start afresh")
        self.end = self.first + max(os.fstat(self._descriptor).st_size - _HEADER.size, 0) // _ENTRY.size

    def close(self) -> None:
        os.close(self._descriptor)

    def get(self, step: int) -> Entry | None:
        data = os.pread(self._descriptor, _ENTRY.size, self._place(step)) if self.first <= step < self.end else b""
        entry = Entry(*_ENTRY.unpack(data)) if len(data) == _ENTRY.size else None
        return entry if entry and entry.world_size else None

    def put(self, step: int, entry: Entry) -> None:
        with contextlib.suppress(OSError, struct.error):  # the second for the numbers of a damaged pulse
            packed, header = _ENTRY.pack(*entry), _HEADER.pack(_MAGIC, HISTORY_FORMAT, step)
            if self.first == self.end or not self.first <= step <= self.end + _CHUNK_ENTRIES:
                os.ftruncate(self._descriptor, 0)
                self.first = self.end = step
                os.pwrite(self._descriptor, header, 0)
            os.pwrite(self._descriptor, packed, self._place(step))
            self.end = max(self.end, step + 1)

    def forget_from(self, step: int) -> None:
        if step < self.end:
            self.end = max(step, self.first)
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._place(self.end))

    def distrust_after(self, step: int) -> None:
        for later in range(max(step + 1, self.first), self.end):
            if entry := self.get(later):
                self.put(later, entry._replace(is_distrusted=True))

    def steps_with(self, weights: int) -> Iterator[int]:
        """The latest first."""
        needle = struct.pack("<Q", weights % 2**64)
        for end in range(self.end, self.first, -_CHUNK_ENTRIES):
            start = max(end - _CHUNK_ENTRIES, self.first)
            data = os.pread(self._descriptor, (end - start) * _ENTRY.size, self._place(start))
            if needle in data:
                steps = range(end - 1, start - 1, -1)
                yield from (step for step in steps if data.startswith(needle, (step - start) * _ENTRY.size))

    def _place(self, step: int) -> int:
        return _HEADER.size + (step - self.first) * _ENTRY.size
