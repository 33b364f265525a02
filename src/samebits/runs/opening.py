"""Recognises records by their content, and opens them as people keep them."""

from __future__ import annotations

import contextlib
import glob
import gzip
import os
import stat
import tempfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

from ..model.errors import FormatError, UsageError
from ..model.records import MAGIC, RECORD_SUFFIX

_GZIP = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20
_FREE_BYTES, _MOST_EXPANSION = 64 << 20, 200


def records_in(folder: str) -> list[str]:
    """Those of a run that `check` kept."""
    patterns = (os.path.join(glob.escape(folder), inner, "*" + RECORD_SUFFIX) for inner in ("", "records"))
    return sorted(path for pattern in patterns for path in glob.glob(pattern))


def is_record(path: str) -> bool:
    if os.path.isdir(path):
        return bool(records_in(path))
    with _open(path) as file:
        return _begins_as_record(file)


def _begins_as_record(file: BinaryIO) -> bool:
    if not _is_packed(file):
        return os.pread(file.fileno(), len(MAGIC), 0) == MAGIC
    try:
        return gzip.GzipFile(fileobj=file).read(len(MAGIC)) == MAGIC
    except (OSError, EOFError, zlib.error):
        return False
    finally:
        file.seek(0)


def _is_packed(file: BinaryIO) -> bool:
    return os.pread(file.fileno(), len(_GZIP), 0) == _GZIP


def _open(path: str) -> BinaryIO:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"cannot read {path}: it is not a regular file")
        return open(path, "rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def scratch_file() -> BinaryIO:
    return cast(BinaryIO, tempfile.NamedTemporaryFile(prefix="samebits-"))


@contextlib.contextmanager
def open_plain(path: str) -> Iterator[BinaryIO]:
    """The file, or an unpacked copy if it is a gzipped record."""
    with _open(path) as file:
        if not (_is_packed(file) and _begins_as_record(file)):
            yield file
            return
        with scratch_file() as copy:
            _unpack(file, copy, path)
            yield copy


def _unpack(file: BinaryIO, copy: BinaryIO, path: str) -> None:
    limit = _FREE_BYTES + _MOST_EXPANSION * os.fstat(file.fileno()).st_size
    packed = gzip.GzipFile(fileobj=file)
    try:
        with contextlib.suppress(EOFError):  # cut off
            while data := packed.read1(_CHUNK_BYTES):
                copy.write(data)
                if copy.tell() > limit:
                    raise FormatError(f"{path} unpacks to over {_MOST_EXPANSION} times its size; gunzip it first")
        copy.flush()
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot unpack {path} in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR") from None
