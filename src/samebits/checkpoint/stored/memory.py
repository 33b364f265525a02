"""Folders in shared memory, which outlive the worker. Each rank has one tier, with a folder for each of its slots."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import stat
import time
from pathlib import Path

from ...model.errors import CheckpointError
from .disk import DiskStorage
from .folders import Folder
from .storage import Storage

SLOTS = 2
_TOKEN_FILE, _OWNER_FILE = "samebits-memory", "owner"  # not hidden, so that `rm -r directory/*` takes it
_TOKEN = re.compile(r"[0-9a-f]{16}")
_TIER = re.compile(rf"({_TOKEN.pattern})-rank-\d+-of-(\d+)")
_LIFETIME_SECONDS = 24 * 3600


def token_of(storage: Storage) -> str:
    """Ties the tiers to the directory, so that a user who empties it does start afresh."""
    token = storage.read(_TOKEN_FILE).decode(errors="replace") if _TOKEN_FILE in storage.entries() else ""
    if not _TOKEN.fullmatch(token):
        storage.write(_TOKEN_FILE, [(token := os.urandom(8).hex()).encode()])
    return token


class Tier:
    def __init__(self, storage: Storage, token: str, rank: int, world_size: int) -> None:
        home = _home()
        home.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(home):
            raise CheckpointError(f"{home} belongs to another user or is open to others; set SAMEBITS_MEMORY")
        self._path = home / f"{token}-rank-{rank}-of-{world_size}"
        with _locked(home):
            self._path.mkdir(exist_ok=True)
            self._owner = open(self._path / _OWNER_FILE, "wb", buffering=0)  # noqa: SIM115  held until release
            fcntl.flock(self._owner, fcntl.LOCK_SH)
            self._owner.write(os.fsencode(storage.path_of(_TOKEN_FILE)) if isinstance(storage, DiskStorage) else b"")
        sweep(current=(token, world_size))
        self.storage = DiskStorage(str(self._path), is_memory=True)
        self.folders = [Folder(self.storage, f"slot-{number}") for number in range(SLOTS)]

    def release(self, remove: bool) -> None:
        if remove:
            shutil.rmtree(self._path, ignore_errors=True)
        self._owner.close()


def sweep(current: tuple[str, int] | None = None) -> int:
    """Remove the tiers that no process holds and no job can use any more. Returns how many."""
    if not _is_private(home := _home()):
        return 0
    removed = 0
    with _locked(home):
        for path in home.iterdir():
            if match := _TIER.fullmatch(path.name):
                with contextlib.suppress(OSError), open(path / _OWNER_FILE, "rb") as owner:
                    fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_outgrown = current is not None and current[0] == match[1] and current[1] != int(match[2])
                    if is_outgrown or _is_abandoned(path, match[1], os.fsdecode(owner.read())):
                        shutil.rmtree(path)
                        removed += 1
    return removed


def _is_abandoned(tier: Path, token: str, token_file: str) -> bool:
    if time.time() - max(entry.stat().st_mtime for entry in tier.iterdir()) > _LIFETIME_SECONDS:
        return True
    return bool(token_file) and not (os.path.isfile(token_file) and Path(token_file).read_bytes() == token.encode())


def _home() -> Path:
    return Path(os.environ.get("SAMEBITS_MEMORY", "/dev/shm"), f"samebits-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def _locked(home: Path) -> contextlib.ExitStack:
    """A tier that is being made has no lock of its own yet."""
    descriptor = os.open(home, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    held = contextlib.ExitStack()
    held.callback(os.close, descriptor)
    return held
