"""The few things that checkpoints need of a file system."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

PAGE = 4096


class Storage(Protocol):
    """A directory. Paths are relative to it, with slashes. Failures are OSErrors, after any retries."""

    def name_of(self, path: str = "") -> str:
        """As the user would write it."""

    def entries(self, folder: str = "") -> dict[str, int | None]:
        """The size of each file, and None for each folder. Empty if the folder does not exist. Never cached."""

    def read(self, path: str) -> bytes: ...

    def read_into(self, path: str, places: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each view from its offset in the file, or up to the file's end. Both are multiples of PAGE."""

    def mapped(self, path: str, extents: Sequence[tuple[int, int]]) -> memoryview | None:
        """The whole file with these pages, from start to end, read in; or None if `read_into` must do."""

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        """When this returns, the file and its folder are durable. It holds no further copy of all the parts."""

    def remove(self, path: str) -> None:
        """Durably. A file that is not there is no error."""

    def remove_folder(self, folder: str) -> None:
        """Only if it is empty."""


def open_storage(directory: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Storage:
    """`options` are for fsspec, where `directory` is a URL."""
    location = os.fspath(directory).removeprefix("file://")
    if "://" in location:
        from .remote import RemoteStorage

        return RemoteStorage(location, options or {})
    from .disk import DiskStorage

    return DiskStorage(location)
