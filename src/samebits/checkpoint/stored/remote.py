"""Object stores, through fsspec. Only the store's own word counts as proof that something is not there."""

from __future__ import annotations

import contextlib
import errno
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...model.errors import UsageError
from .any_store import AnyStore, bucket_of
from .driver import AbsentError, Driver, s3_answer
from .s3 import S3Store
from .secrets import secrets_of, without_url_secrets
from .transfers import Place, cut_up

PART_BYTES = 8 << 20
MOST_PARTS = 10_000
_GAP_BYTES = 1 << 20  # cheaper to read through than to make another request


class RemoteStorage:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._name = without_url_secrets(url).removesuffix("/")
        self._secrets = secrets_of(url, options)
        with self._explained("open"):
            self._driver = Driver(url, options)
            self._store = S3Store(self._driver) if self._driver.protocol in ("s3", "s3a") else AnyStore(self._driver)

    def name_of(self, path: str = "") -> str:
        return f"{self._name}/{path}" if path else self._name

    def entries(self, folder: str = "") -> dict[str, int | None]:
        with self._explained("list", folder):
            return self._store.entries(self._locate(folder))

    def read(self, path: str) -> bytes:
        with self._explained("read", path):
            return self._driver.retried(lambda: self._store.fetch(self._locate(path)))

    def read_into(self, path: str, places: Sequence[Place]) -> None:
        def fill(neighbours: list[Place]) -> None:
            start, end = neighbours[0][0], max(offset + len(view) for offset, view in neighbours)
            data = memoryview(self._store.fetch(self._locate(path), start, end))
            if len(data) > end - start:
                raise OSError("the server ignores requests for a range")
            for offset, view in neighbours:
                found = data[offset - start :][: len(view)]
                view[: len(found)] = found

        with self._explained("read", path):
            self._driver.each(fill, _neighbourhoods(places))

    def mapped(self, path: str, extents: Sequence[tuple[int, int]]) -> memoryview | None:
        return None

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        with self._explained("write", path):
            self._store.write(self._locate(path), _cut(parts))

    def remove(self, path: str) -> None:
        with self._explained("remove", path), contextlib.suppress(AbsentError):
            self._driver.retried(lambda: self._store.remove(self._locate(path)))

    def remove_folder(self, folder: str) -> None:
        if bucket_of(self._driver.root) is None:  # a bucket has no folders, and `rmdir` may remove the bucket itself
            with contextlib.suppress(Exception):
                self._driver.files.rmdir(self._locate(folder))

    def _locate(self, path: str) -> str:
        return f"{self._driver.root.rstrip('/')}/{path}".rstrip("/")

    @contextlib.contextmanager
    def _explained(self, verb: str, path: str = "") -> Iterator[None]:
        """The driver's errors are not chained, since they may quote secrets."""
        try:
            yield
        except UsageError:
            raise
        except AbsentError:
            raise FileNotFoundError(errno.ENOENT, "No such object", self.name_of(path)) from None
        except Exception as error:
            number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            raise OSError(number, f"could not {verb} {self.name_of(path)}: {self._reason(error)}") from None

    def _reason(self, error: Exception) -> str:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        status, code = s3_answer(error)
        reason = f"{reason} (HTTP {status}, {code})" if status else f"{reason} ({type(error).__name__})".lstrip()
        for secret in self._secrets:
            reason = reason.replace(secret, "***")
        return without_url_secrets(reason)


def _cut(parts: Sequence[bytes | memoryview]) -> list[list[memoryview]]:
    """Views of the same bytes, in groups of one size but for the last. Some servers insist on that."""
    part_bytes = max(PART_BYTES, math.ceil(sum(map(len, parts)) / MOST_PARTS))
    groups: list[list[memoryview]] = [[]]
    room = part_bytes
    for part in parts:
        view = memoryview(part)
        while len(view):
            if not room:
                groups.append([])
                room = part_bytes
            piece, view = view[:room], view[room:]
            groups[-1].append(piece)
            room -= len(piece)
    return groups


def _neighbourhoods(places: Sequence[Place]) -> list[list[Place]]:
    """What one request fills: a piece of a large place, or many small ones that lie close together."""
    groups: list[list[Place]] = []
    end = 0
    for offset, view in sorted(cut_up(places, PART_BYTES), key=lambda piece: piece[0]):
        if not groups or offset > end + _GAP_BYTES or offset + len(view) > groups[-1][0][0] + PART_BYTES:
            groups.append([])
        groups[-1].append((offset, view))
        end = offset + len(view)
    return groups
