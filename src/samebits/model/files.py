"""How a file of ours is replaced, and how one that people have written is read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from .errors import UsageError

INCOMPLETE_MARKER = ".samebits-incomplete"  # a checkpoint's folder that holds it does not count


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """At one stroke, so that neither a crash nor another writer leaves half a file. A link and a mode are kept."""
    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f".samebits-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # there is no old file, or the file system has no modes
            os.chmod(partial, os.stat(target).st_mode)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def require_place(option: str, path: str) -> None:
    """For a file that is yet to be written."""
    names = () if "\0" in path else (path, os.path.realpath(path))
    if not names or any(os.path.isdir(name) or not os.path.isdir(os.path.dirname(name) or ".") for name in names):
        raise UsageError(f"{option} {path} must name a file in a folder that exists")


def decode_text(data: bytes) -> str:
    """As editors save it: UTF-8 with or without a mark, or UTF-16 with one."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")


def path_text(value: Any, what: str) -> str:
    with contextlib.suppress(TypeError):
        if "\0" not in (text := os.fsdecode(value)):
            return text
    raise UsageError(f"{what} must be a path, not {value!r:.50}")
