"""Recognises downloads, so that they stay in place for the next run.

A new file is one if it holds exactly what an HTTP response held, or was unpacked from such a file. Nothing
looser will do: a file that the script computed itself would hide a difference from the next run.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from ...intercept.imports import when_imported
from .files import FileGuard

_UNPACKING_MODULES = ("tarfile", "zipfile")
_UNPACKING_FUNCTIONS = {("shutil", "unpack_archive"), ("torchvision.datasets.utils", "extract_archive")}


class _Body:
    """The size and CRC of a response so far."""

    def __init__(self) -> None:
        self.size = self.crc = 0

    def add(self, data: Any) -> None:
        self.size, self.crc = self.size + len(data), zlib.crc32(data, self.crc)


def install(guard: FileGuard) -> None:
    sizes: set[int] = set()

    def finish(body: _Body) -> None:
        if body.size:
            sizes.add(body.size)
            guard.is_fetching = lambda: _is_unpacking(sizes)
            guard.hook()
            with contextlib.suppress(OSError):
                guard.note_response(body.size, body.crc)

    when_imported("http.client", lambda module: _watch_reads(module, finish))
    # These two also decompress, so what they yield is what a script saves.
    when_imported("requests", lambda module: _watch_chunks(module.Response, "iter_content", finish))
    when_imported("httpx", lambda module: _watch_chunks(module.Response, "iter_bytes", finish))


def _watch_reads(client: ModuleType, finish: Callable[[_Body], None]) -> None:
    read, readinto = client.HTTPResponse.read, client.HTTPResponse.readinto

    def add(response: Any, data: Any) -> None:
        vars(response).setdefault("_samebits_body", _Body()).add(data)
        if response.isclosed():
            finish(vars(response).pop("_samebits_body"))

    @functools.wraps(read)
    def watched_read(response: Any, amt: int | None = None) -> bytes:
        data: bytes = read(response, amt)
        add(response, data)
        return data

    @functools.wraps(readinto)
    def watched_readinto(response: Any, b: Any) -> int:
        count: int = readinto(response, b)
        add(response, memoryview(b).cast("B")[:count])
        return count

    client.HTTPResponse.read, client.HTTPResponse.readinto = watched_read, watched_readinto


def _watch_chunks(response_class: type, name: str, finish: Callable[[_Body], None]) -> None:
    iterate = getattr(response_class, name)

    def watch(chunks: Iterator[Any]) -> Iterator[Any]:
        body = _Body()
        for chunk in chunks:
            if isinstance(chunk, bytes):
                body.add(chunk)
            yield chunk
        finish(body)

    setattr(response_class, name, functools.wraps(iterate)(lambda *args, **kwargs: watch(iterate(*args, **kwargs))))


def _is_unpacking(sizes: set[int]) -> bool:
    """Whether the caller is extracting an archive that is a stream, or a file of the size of a response."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module in _UNPACKING_MODULES and "extract" in function) or (module, function) in _UNPACKING_FUNCTIONS:
            fields = {**getattr(frame.f_locals.get("self"), "__dict__", {}), **frame.f_locals}
            archive = next(filter(None, map(fields.get, ("from_path", "filename", "name"))), None)
            is_file = isinstance(archive, str | os.PathLike) and os.path.isfile(archive)
            return not is_file or os.path.getsize(archive) in sizes  # type: ignore[arg-type]
        frame = frame.f_back
    return False
