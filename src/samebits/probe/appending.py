"""Appends whole blocks to a file that other processes, also on other nodes, append to."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time

# On these, O_APPEND goes by the size that this node saw last, so nodes would overwrite each other. A lock renews it.
_NETWORKED = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs", "ceph", "beegfs")
_MOST_HELD_BYTES = 16 << 20
_PATIENCE_SECONDS = 30


class Appender:
    """A step never waits for the lock: while another process has it, the blocks are held for the next step."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        self._file = os.fstat(self._descriptor)
        self._locks = is_networked(self._file.st_dev)
        self._held = bytearray()

    def append(self, data: bytes, is_last: bool = False) -> None:
        if not os.path.samestat(os.fstat(self._descriptor), self._file):  # its number may be a file of the user's now
            raise OSError(errno.EBADF, "the program closed the record")
        self._held += data
        must_write = is_last or len(self._held) > _MOST_HELD_BYTES
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._lock():
            if not must_write:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process keeps the record locked")
            time.sleep(0.01)
        rest, self._held = memoryview(self._held), bytearray()
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        finally:
            if self._locks:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _lock(self) -> bool:
        try:
            if self._locks:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:  # mounted without locks; a reader will notice what gets overwritten
            self._locks = False
        return True


def is_networked(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError, IndexError), open("/proc/self/mountinfo", errors="replace") as mounts:
        return any(line.split()[2] == number and line.partition(" - ")[2].startswith(_NETWORKED) for line in mounts)
    return True
