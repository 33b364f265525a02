"""Announces this process's file operations to the journal, where the keeper cannot see its system calls."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...intercept.imports import when_imported
from ...journal.guard import GUARDED_ERRNO, HANDSHAKE_PATH, WRITING_FLAGS, Change, Effect, Guard, opening, resolve
from ...model.plan import Plan

# For each audit event: its effect, the positions of its path and folder descriptor, and whether links are followed.
_EVENTS = {
    "os.remove": (Effect.REMOVE, 0, 1, False),
    "os.rmdir": (Effect.REMOVE, 0, 1, False),
    "os.mkdir": (Effect.CREATE, 0, 2, False),
    "os.symlink": (Effect.CREATE, 1, 2, False),
    "os.truncate": (Effect.WRITE, 0, None, True),
    "os.chmod": (Effect.ALTER, 0, 2, True),
    "os.chown": (Effect.ALTER, 0, 3, True),
    "os.utime": (Effect.ALTER, 0, 3, True),
}
_WATCHED = frozenset({"open", "os.rename", "os.link", "sqlite3.connect", *_EVENTS})


class FileGuard:
    def __init__(self, plan: Plan) -> None:
        self._guard = Guard(plan)
        self._lock = threading.RLock()
        self._busy = False  # the journal's own operations raise events too
        self._is_needed = "/" not in plan.kept and not _is_guarded_by_keeper()
        self._hooked = False
        self.is_fetching: Callable[[], bool] = lambda: False
        os.register_at_fork(after_in_child=self._unlock)

    def _unlock(self) -> None:
        self._lock, self._busy = threading.RLock(), False

    def install(self) -> None:
        if not self._is_needed:
            return
        self.hook()
        # These write from C++ or Rust, and raise no audit event.
        when_imported("torch.serialization", lambda module: self._wrap(module, "save", 1, "f"))
        when_imported("safetensors", lambda module: self._wrap(module, "serialize_file", 1, "filename"))
        when_imported("h5py", self._wrap_h5py)

    def hook(self) -> None:
        """Start listening. Under the keeper that is needed only to tell downloads from other writes."""
        if not self._hooked:
            self._hooked = True
            sys.addaudithook(self._on_event)

    def note_response(self, size: int, crc: int) -> None:
        with self._lock, self._guard.log.locked():
            self._guard.log.append("response", size=size, crc=crc)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _WATCHED and (event != "open" or arguments[2] & WRITING_FLAGS):
            self._announce(lambda: _changes(event, arguments))

    def _announce(self, changes: Callable[[], list[Change]]) -> None:
        with self._lock:
            if self._busy:
                return
            self._busy = True
            try:
                self._guard.announce(changes(), self.is_fetching())
            except (TypeError, ValueError):  # not a path: the operation itself will say so
                pass
            finally:
                self._busy = False

    def _announce_write(self, target: object) -> None:
        if isinstance(target, str | bytes | os.PathLike):
            self._announce(lambda: [Change(Effect.WRITE, _resolve(target, None, True))])

    def _wrap(self, module: ModuleType, name: str, position: int, keyword: str) -> None:
        write = getattr(module, name)

        @functools.wraps(write)
        def announce_and_write(*args: Any, **kwargs: Any) -> Any:
            self._announce_write(args[position] if len(args) > position else kwargs.get(keyword))
            return write(*args, **kwargs)

        setattr(module, name, announce_and_write)

    def _wrap_h5py(self, h5py: ModuleType) -> None:
        initialize = h5py.File.__init__

        @functools.wraps(initialize)
        def announce_and_open(file: object, name: object, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            if mode != "r":
                self._announce_write(name)
            initialize(file, name, mode, *args, **kwargs)

        h5py.File.__init__ = announce_and_open


def _is_guarded_by_keeper() -> bool:
    try:
        os.rmdir(HANDSHAKE_PATH)
    except OSError as error:
        return error.errno == GUARDED_ERRNO
    return False


def _changes(event: str, arguments: tuple[Any, ...]) -> list[Change]:
    if isinstance(arguments[0], int):  # a descriptor, which was announced when it was opened
        return []
    if event == "open":
        path = os.fsdecode(arguments[0])
        return [opening(path, _base(path, None), arguments[2])]
    if event == "sqlite3.connect":
        name = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0]
        suffixes = () if name in ("", ":memory:") else ("", "-wal", "-shm", "-journal")
        return [Change(Effect.WRITE, _resolve(name + suffix, None, True)) for suffix in suffixes]
    if event in ("os.rename", "os.link"):
        source, destination = _resolve(arguments[0], arguments[2], False), _resolve(arguments[1], arguments[3], False)
        if event == "os.rename":
            return [Change(Effect.MOVE, source, destination)]
        return [Change(Effect.ALTER, source), Change(Effect.CREATE, destination)]
    effect, path_at, folder_at, follow = _EVENTS[event]
    return [Change(effect, _resolve(arguments[path_at], None if folder_at is None else arguments[folder_at], follow))]


def _resolve(path: Any, folder: int | None, follow: bool) -> str:
    text = os.fsdecode(path)
    return resolve(text, _base(text, folder), follow)


def _base(path: str, folder: int | None) -> str:
    if os.path.isabs(path):
        return "/"
    if folder is None or folder < 0:
        return os.getcwd()
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(folder, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{folder}")
