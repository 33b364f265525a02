"""Any other store that fsspec has a driver for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .driver import AbsentError, Driver


class AnyStore:
    """Only what every driver offers."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._files = driver, driver.files

    def entries(self, location: str) -> dict[str, int | None]:
        def listing() -> Any:
            with self._afresh():
                return self._files.ls(location, detail=True)

        found: dict[str, int | None] = {}
        with contextlib.suppress(AbsentError):
            for item in self._driver.retried(listing):
                if (name := item["name"].strip("/")) != location.strip("/"):
                    found[name.rpartition("/")[2]] = None if item["type"] == "directory" else item["size"]
        return found

    def fetch(self, location: str, start: int = 0, end: int | None = None) -> bytes:
        with self._afresh():
            size = self._files.size(location)
            end = size if end is None else min(end, size)
            data = bytes(self._files.cat_file(location, start=start, end=end)) if start < end else b""
        if len(data) < end - start:
            raise ConnectionError("the answer was cut off")
        return data

    def write(self, location: str, parts: list[list[memoryview]]) -> None:
        partial = f"{location}.partial"  # most drivers publish what they have so far when a file is closed

        def send() -> None:
            self._files.invalidate_cache()
            if bucket_of(location) is None:
                self._files.makedirs(location.rpartition("/")[0], exist_ok=True)
            with self._files.open(partial, "wb") as file:
                for part in parts:
                    file.write(b"".join(part))
            self._files.mv(partial, location)

        try:
            self._driver.retried(send)
        except BaseException:
            with contextlib.suppress(Exception):
                self._files.rm_file(partial)
            raise

    def remove(self, location: str) -> None:
        with self._afresh():
            self._files.rm_file(location)

    @contextlib.contextmanager
    def _afresh(self) -> Iterator[None]:
        """Past the driver's cache. What it cannot find is absent only if it can find the bucket."""
        self._files.invalidate_cache()
        try:
            yield
        except FileNotFoundError:
            if (bucket := bucket_of(self._driver.root)) is not None:
                try:
                    self._files.info(bucket)
                except FileNotFoundError as error:
                    raise OSError(f"the bucket {bucket} was not found") from error
            raise AbsentError from None


def bucket_of(location: str) -> str | None:
    """None for a store with real folders, whose paths fsspec begins with a slash."""
    return location.partition("/")[0] or None
