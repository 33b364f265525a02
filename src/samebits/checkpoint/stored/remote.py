"""Object stores, through fsspec. Only the store's own word counts as proof that something is not there."""

from __future__ import annotations

import base64
import contextlib
import errno
import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...model.errors import UsageError
from .driver import Driver, s3_answer
from .transfers import Place, cut_up

PART_BYTES = 8 << 20
MOST_PARTS = 10_000
DEADLINE_SECONDS = 300.0  # for one request: botocore's timeouts miss a server that stops reading
# Since botocore 1.36, uploads over TLS would end in a trailer that many servers but Amazon's refuse.
_S3_DEFAULTS = {"read_timeout": 60, "request_checksum_calculation": "when_required"}
_GAP_BYTES = 1 << 20  # cheaper to read through than to make another request

_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)([^@\s]+)(?=@)")
_URL_QUERY = re.compile(r"(://[^?\s]*)\?[^\s\"']*")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|header|connection_string", re.IGNORECASE)


class _AbsentError(Exception):
    """The store works, and does not hold what was asked for."""


class RemoteStorage:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._name = _without_url_secrets(url).removesuffix("/")
        passwords = [piece for match in _URL_PASSWORD.finditer(url) for piece in match[2].split("/")]
        self._secrets = sorted(filter(None, [*passwords, *_secrets_in(options)]), key=len, reverse=True)
        with self._explained("open"):
            self._driver = Driver(url, options)
            self._store = _S3(self._driver) if self._driver.protocol in ("s3", "s3a") else _AnyStore(self._driver)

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
        with self._explained("remove", path), contextlib.suppress(_AbsentError):
            self._driver.retried(lambda: self._store.remove(self._locate(path)))

    def remove_folder(self, folder: str) -> None:
        if _bucket_of(self._driver.root) is None:  # a bucket has no folders, and `rmdir` may remove the bucket itself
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
        except _AbsentError:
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
        return _without_url_secrets(reason)


class _S3:
    """Nearly plain requests, because s3fs takes a missing bucket for a missing file, and cannot retry one part."""

    def __init__(self, driver: Driver) -> None:
        from botocore.config import Config

        self._driver, self._files = driver, driver.files
        self._files.retries = 1  # or its attempts and botocore's would multiply ours
        self._files.max_concurrency = 1  # or it asks for the size first, and that answer does not say what is missing
        self._files.config_kwargs = {
            **{name: value for name, value in _S3_DEFAULTS.items() if name in Config.OPTION_DEFAULTS},
            **self._files.config_kwargs,
            "retries": {"mode": "standard", "total_max_attempts": 1},
        }

    def entries(self, location: str) -> dict[str, int | None]:
        bucket, prefix, _ = self._files.split_path(location)
        query = {"Bucket": bucket, "Prefix": f"{prefix}/" if prefix else "", "Delimiter": "/"}
        found: dict[str, int | None] = {}
        while True:
            page = self._driver.retried(lambda: self._call("list_objects_v2", **query))
            if "IsTruncated" not in page:
                raise OSError("the answer is not an S3 listing; check the endpoint")
            found |= {item["Key"].rpartition("/")[2]: item["Size"] for item in page.get("Contents", ())}
            found |= {item["Prefix"].split("/")[-2]: None for item in page.get("CommonPrefixes", ())}
            if not page["IsTruncated"]:
                return {name: size for name, size in found.items() if name}  # a console's mark for the folder itself
            query["ContinuationToken"] = page["NextContinuationToken"]

    def fetch(self, location: str, start: int | None = None, end: int | None = None) -> bytes:
        try:
            return bytes(self._files.cat_file(location, start=start, end=end, timeout=DEADLINE_SECONDS))
        except OSError as error:
            if s3_answer(error)[1] == "NoSuchKey":
                raise _AbsentError from None
            if s3_answer(error)[0] == 416:  # the range lies past the end
                return b""
            raise

    def write(self, location: str, parts: list[list[memoryview]]) -> None:
        target = self._target(location)
        if len(parts) == 1:
            self._driver.retried(lambda: self._call("put_object", **_body(parts[0], target), **target))
            return
        try:
            self._upload(target, parts)
        except OSError as error:
            if s3_answer(error)[1] != "NoSuchUpload":
                raise
            self._upload(target, parts)  # the server restarted, or it finished and its answer was lost

    def remove(self, location: str) -> None:
        try:
            self._call("delete_object", **self._target(location))
        except OSError as error:
            if s3_answer(error)[1] != "NoSuchKey":
                raise

    def _upload(self, target: dict[str, str], parts: list[list[memoryview]]) -> None:
        begun = self._driver.retried(lambda: self._call("create_multipart_upload", **target))
        upload = {**target, "UploadId": begun["UploadId"]}
        proofs = ("ETag", f"Checksum{begun.get('ChecksumAlgorithm')}")

        def send(number: int) -> dict[str, Any]:
            answer = self._call("upload_part", PartNumber=number, **_body(parts[number - 1], target), **upload)
            return {"PartNumber": number, **{name: answer[name] for name in proofs if name in answer}}

        try:
            sent = {"Parts": self._driver.each(send, range(1, len(parts) + 1))}
            self._driver.retried(lambda: self._call("complete_multipart_upload", MultipartUpload=sent, **upload))
        except BaseException:
            with contextlib.suppress(Exception):
                self._driver.retried(lambda: self._call("abort_multipart_upload", **upload))
            raise

    def _target(self, location: str) -> dict[str, str]:
        bucket, key, _ = self._files.split_path(location)
        return {"Bucket": bucket, "Key": key}

    def _call(self, method: str, **parameters: Any) -> Any:
        return self._files.call_s3(method, timeout=DEADLINE_SECONDS, **parameters)


class _AnyStore:
    """Only what every driver offers."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._files = driver, driver.files

    def entries(self, location: str) -> dict[str, int | None]:
        def listing() -> Any:
            with self._afresh():
                return self._files.ls(location, detail=True)

        found: dict[str, int | None] = {}
        with contextlib.suppress(_AbsentError):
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
            if _bucket_of(location) is None:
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
            if (bucket := _bucket_of(self._driver.root)) is not None:
                try:
                    self._files.info(bucket)
                except FileNotFoundError as error:
                    raise OSError(f"the bucket {bucket} was not found") from error
            raise _AbsentError from None


def _body(views: list[memoryview], target: Mapping[str, str]) -> dict[str, bytes | str]:
    """With MD5, the one proof of an undamaged upload that every server knows."""
    data = b"".join(views)
    if target["Bucket"].endswith("--x-s3"):  # but for Amazon's directory buckets, of S3 Express
        return {"Body": data}
    return {"Body": data, "ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}


def _bucket_of(location: str) -> str | None:
    """None for a store with real folders, whose paths fsspec begins with a slash."""
    return location.partition("/")[0] or None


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


def _without_url_secrets(text: str) -> str:
    return _URL_QUERY.sub(r"\1", _URL_PASSWORD.sub(r"\1***", text))


def _secrets_in(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        holds_secret = is_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets_in(value, holds_secret)
        elif holds_secret and isinstance(value, str):
            yield value.strip()  # a stray newline is quoted as an escape
