"""Appends whole blocks to a file that other processes, also on other nodes, append to."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading

# On these, O_APPEND goes by the size that this node saw last, so nodes would overwrite each other. A lock renews it.
_NETWORKED = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs", "ceph", "beegfs")
_MOST_HELD_BYTES = 64 << 20
_PATIENCE_SECONDS = 30


class Appender:
    """A step never waits for the lock: while another process has it, a thread does, and the blocks are held for it."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        self._file = os.fstat(self._descriptor)
        self._locks = is_networked(self._file.st_dev)
        self._mutex = threading.Lock()
        self._held = bytearray()
        self._waiter: threading.Thread | None = None
        self._error: OSError | None = None

    def append(self, data: bytes, is_last: bool = False) -> None:
        with self._mutex:
            self._held += data
            if self._waiter is None and self._error is None:
                if self._lock(fcntl.LOCK_NB):
                    self._write_held()
                else:
                    self._waiter = threading.Thread(target=self._wait_and_write, daemon=True)
                    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                        self._waiter.start()
            waiter = self._waiter
        if is_last and waiter is not None:
            if waiter.ident is None:
                self._wait_and_write()
            else:
                waiter.join(_PATIENCE_SECONDS)
        if len(self._held) > _MOST_HELD_BYTES:
            raise TimeoutError(errno.ETIMEDOUT, "another process keeps it locked")
        if self._error is not None:
            raise self._error

    def _wait_and_write(self) -> None:
        self._lock(0)
        with self._mutex:
            self._write_held()
            self._waiter = None

    def _lock(self, flags: int) -> bool:
        try:
            if self._locks:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | flags)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:  # mounted without locks; a reader will notice what gets overwritten
            self._locks = False
        return True

    def _write_held(self) -> None:
        rest, self._held = memoryview(self._held), bytearray()
        try:
            if not os.path.samestat(os.fstat(self._descriptor), self._file):  # it may be a file of the user's now
                raise OSError(errno.EBADF, "the program closed it")
            try:
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            finally:
                if self._locks:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        except OSError as error:
            self._error = error


def is_networked(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError, IndexError), open("/proc/self/mountinfo", errors="replace") as mounts:
        return any(line.split()[2] == number and line.partition(" - ")[2].startswith(_NETWORKED) for line in mounts)
    return True
