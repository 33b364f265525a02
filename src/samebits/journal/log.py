"""The journal on disk: an append-only log that several processes share, and the originals beside it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ..model.errors import FormatError

JOURNAL_FORMAT = 1

Signature = list[int]  # inode, size and modification time; empty where nothing is
DIRECTORY: Signature = [0]

_MAX_DEPTH = 500  # os.makedirs() recurses
_ID, _TIME = (-1, 2**32), (-(10**27), 10**27)
_BOUNDS = {"mode": (0, 2**16), "owner": _ID, "group": _ID, "accessed": _TIME, "modified": _TIME}


@dataclass(frozen=True)
class Original:
    """What was at a path before the run first touched it."""

    path: str
    mode: int = 0  # with the file type; 0 if nothing was there
    blob: str = ""  # the stem of the files that keep its content
    target: str = ""  # of a symbolic link
    inode: str = ""  # of a regular file, which other paths may reach too
    owner: int = -1
    group: int = -1
    accessed: int = 0
    modified: int = 0


def status_of(path: str) -> os.stat_result | None:
    """The status of exactly this path: None also if one of its folders has become a link."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status if has_real_parent(path) else None


def has_real_parent(path: str) -> bool:
    parent = os.path.dirname(path)
    return os.path.realpath(parent) == parent


def signature_of(status: os.stat_result | None) -> Signature:
    if status is None:
        return []
    return DIRECTORY if stat.S_ISDIR(status.st_mode) else [status.st_ino, status.st_size, status.st_mtime_ns]


def inode_of(status: os.stat_result) -> str:
    return f"{status.st_dev}-{status.st_ino}"


def _checked(entry: Any) -> dict[str, Any]:
    """Files are removed and overwritten on an entry's word, so one that makes no sense stops that before it begins."""
    if not isinstance(entry, dict):
        raise ValueError("a line is no entry")
    if entry.get("kind") == "header" and entry["format"] <= JOURNAL_FORMAT:
        _require_path(entry["written"])
    elif entry.get("kind") == "original":
        _require_path(entry["path"])
        for name, (least, most) in _BOUNDS.items():
            if type(entry[name]) is not int or not least <= entry[name] < most:
                raise ValueError(f"the {name} of a file is out of range")
        blob, mode = entry["blob"], entry["mode"]
        if stat.S_ISLNK(mode):
            _require_path(entry["target"])
        if not isinstance(blob, str) or not (blob.isascii() and blob.isalnum() if stat.S_ISREG(mode) else not blob):
            raise ValueError("a file does not match its original")
    return entry


def _require_path(path: str) -> None:
    if not (name := os.fsencode(path)) or b"\0" in name or name.count(b"/") > _MAX_DEPTH:
        raise ValueError("a path is impossible")


class Log:
    """The journal's entries, replayed into its current state."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.header: dict[str, Any] = {}
        self.originals: dict[str, Original] = {}
        self.superseded: list[Original] = []  # someone else changed the path in mid-run
        self.by_inode: dict[str, Original] = {}
        self.left: dict[str, Signature] = {}  # how the run left a path; absent while it may still be writing
        self.restoring: set[str] = set()
        self.fetched: set[str] = set()
        self.responses: set[tuple[int, int]] = set()  # size and CRC-32 of what came over HTTP
        self.refused: dict[str, str] = {}
        self.sealed = False  # every process of the run is known to have ended
        self.path = os.path.join(folder, "log.jsonl")
        self._offset = 0
        self._descriptor = -1

    @classmethod
    def create(cls, folder: str, written: str) -> Log:
        """Start a journal. What the run wrote will be moved to the folder `written`."""
        os.mkdir(folder)
        log = cls(folder)
        with open(log.path, "x"), open(log.heartbeat, "x"), log.locked():
            log.append("header", format=JOURNAL_FORMAT, folder=folder, written=written)
        return log

    @property
    def heartbeat(self) -> str:
        """A file whose modification time is when the run was last known to be alive."""
        return os.path.join(self.folder, "heartbeat")

    def link_of(self, original: Original) -> str:
        """A hard link to the original file. It outlives removal and replacement, at no cost."""
        return os.path.join(self.folder, original.blob + ".link")

    def copy_of(self, original: Original) -> str:
        """A copy of the original content, made once the file is about to be written in place."""
        return os.path.join(self.folder, original.blob + ".copy")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude other processes, and catch up with what they have written."""
        with open(self.path, "r+b", buffering=0) as file:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._offset)
            for line in file.readall().split(b"\n")[:-1]:  # a cut-off last line is overwritten by the next
                self._offset += len(line) + 1
                try:
                    self._apply(_checked(json.loads(line)))
                except (ValueError, KeyError, TypeError, RecursionError) as error:
                    raise FormatError(
                        f"the journal {self.path} is damaged ({str(error)[:100]}). The .copy and .link files beside "
                        "it are your files as they were before a check; take what you need, and remove the folder"
                    ) from error
            self._descriptor = file.fileno()
            try:
                yield
            finally:
                self._descriptor = -1
                with contextlib.suppress(OSError):  # closing is not enough if another thread has forked
                    fcntl.flock(file, fcntl.LOCK_UN)

    def append(self, kind: str, durable: bool = False, **fields: Any) -> None:
        """Add an entry. The caller holds the lock."""
        entry = {"kind": kind, **fields}
        line = json.dumps(entry).encode() + b"\n"
        written = 0
        while written < len(line):
            written += os.pwrite(self._descriptor, line[written:], self._offset + written)
        if durable:
            os.fsync(self._descriptor)
        self._offset += len(line)
        self._apply(entry)

    def append_original(self, original: Original) -> None:
        self.append("original", **asdict(original))

    def _apply(self, entry: dict[str, Any]) -> None:
        kind, path = entry.pop("kind"), entry.get("path", "")
        if not self.header and kind != "header":
            raise ValueError("it has no header")
        if kind == "header":
            if entry["format"] > JOURNAL_FORMAT:
                raise FormatError(f"the journal {self.path} is from a newer samebits; upgrade to put its files back")
            self.header = entry
        elif kind == "original":
            if path in self.originals:
                self.superseded.append(self.originals[path])
            original = self.originals[path] = Original(**entry)
            if original.inode:
                self.by_inode[original.inode] = original
            self.left.pop(path, None)
        elif kind == "left":
            self.left[path] = entry["signature"]
            self.restoring.discard(path)
        elif kind == "reopened":
            self.left.pop(path, None)
        elif kind == "fetched":
            (self.fetched.add if entry["fetched"] else self.fetched.discard)(path)
        elif kind == "response":
            self.responses.add((entry["size"], entry["crc"]))
        elif kind == "refused":
            self.refused[path] = entry["reason"]
        elif kind == "restoring":
            self.restoring.add(path)
        elif kind == "sealed":
            self.sealed = True
