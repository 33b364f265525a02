"""Saves what a file operation is about to destroy. The keeper and the probe both announce operations here."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import errno
import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..model.plan import Plan
from .log import Log, Original, inode_of, signature_of, status_of
from .scope import Scope, is_virtual, is_within

# Removing this path fails with GUARDED_ERRNO in a process whose system calls the keeper guards.
HANDSHAKE_PATH = "/proc/samebits-guard"
GUARDED_ERRNO = errno.EALREADY
# Opening a file with any of these can change it.
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_FICLONE = 0x40049409
_PARTIAL = ".part"
_SPARE_BYTES = 1 << 20


class Effect(enum.Enum):
    WRITE = enum.auto()  # changes a file's content in place, or creates the file
    CREATE = enum.auto()  # makes a new name, and fails if it exists
    REMOVE = enum.auto()
    ALTER = enum.auto()  # changes metadata, or gives the file a second name
    MOVE = enum.auto()
    EXCHANGE = enum.auto()


class Change(NamedTuple):
    effect: Effect
    path: str
    destination: str = ""  # of a move or an exchange


def resolve(path: str, base: str, follow: bool) -> str:
    """The real, absolute form of a path. Without `follow`, a link at its end is the thing meant."""
    path = os.path.join(base, path)
    if is_virtual(path):  # /proc/self and /dev/fd mean other things in other processes
        return path
    parent, name = os.path.split(path.rstrip("/"))
    if follow or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(parent), name)


def opening(path: str, base: str, flags: int) -> Change:
    """What opening a file for writing does to it."""
    exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    return Change(Effect.CREATE if exclusive else Effect.WRITE, resolve(path, base, follow=not exclusive))


class Guard:
    def __init__(self, plan: Plan) -> None:
        self.log = Log(plan.journal)
        self._scope = Scope(plan)
        self._store, self._began = plan.store, plan.began

    def announce(self, changes: Sequence[Change], fetched: bool | None = None) -> list[str]:
        """Keep the originals, and return the paths that are about to change.

        Raises OSError if the operation must be refused. `fetched` says whether it is part of a download.
        """
        touches = [touch for change in changes for touch in self._touches(change)]
        if not touches:
            return []
        with self.log.locked():
            for path, in_place, source in touches:
                try:
                    self._keep(path, in_place)
                    is_fetched = source in self.log.fetched if source else fetched
                    if is_fetched is not None and is_fetched != (path in self.log.fetched):
                        self.log.append("fetched", path=path, fetched=is_fetched)
                except OSError as error:
                    reason = f"its original could not be kept: {error.strerror}"
                    with contextlib.suppress(OSError):
                        self.log.append("refused", path=path, reason=reason)
                    raise OSError(error.errno, f"samebits refused this write, because {reason}", path) from None
        return [path for path, _, _ in touches]

    def _touches(self, change: Change) -> Iterator[tuple[str, bool, str]]:
        """Each path that changes, whether its content does so in place, and where its new content comes from."""
        effect, path, destination = change
        status = status_of(path)
        if (status is None) != (effect is Effect.CREATE) and effect is not Effect.WRITE:
            return  # the operation will fail
        if effect is Effect.WRITE and status is not None and not stat.S_ISREG(status.st_mode):
            return
        for end in filter(None, (path, destination)):
            if self._scope.is_protected(end) and not self._is_harmless(effect, end):
                raise PermissionError(errno.EPERM, "samebits keeps your original files in its store", end)
        if not destination:
            touches = [(path, effect is Effect.WRITE, "")]
        else:
            touches = list(_moved(path, destination))
            if effect is Effect.EXCHANGE:
                touches += _moved(destination, path)
        yield from (touch for touch in touches if self._is_undone(touch[0], effect))
        if effect is Effect.WRITE and status and status.st_nlink > 1:
            yield from ((name, False, "") for name in self._other_names(path, status))

    def _is_undone(self, path: str, effect: Effect) -> bool:
        """New files in a cache stay. But a file that was there before the check may be the user's own."""
        if not self._scope.is_undone(path):
            return False
        if path in self.log.originals or not self._scope.is_in_cache(path):
            return True
        status = None if effect is Effect.ALTER else status_of(path)
        return bool(status and stat.S_ISREG(status.st_mode) and status.st_size and status.st_mtime < self._began)

    def _other_names(self, path: str, status: os.stat_result) -> list[str]:
        """A write shows under each of a file's names. And the file may be an original, moved to where writes stay."""
        with self.log.locked():
            if not self._is_undone(path, Effect.WRITE):
                self._copy_if_original(path, status)
            original = self.log.by_inode.get(inode_of(status))
            ours = bool(original and os.path.exists(self.log.link_of(original)))
            names = [name for name in self.log.originals if name != path] if status.st_nlink > 1 + ours else []
        return [name for name in names if (other := status_of(name)) and os.path.samestat(other, status)]

    def _is_harmless(self, effect: Effect, path: str) -> bool:
        """Changing the mode of a folder above the store; or what a probe does to add to the journal."""
        if not is_within(path, self._store):
            return effect is Effect.ALTER
        if os.path.dirname(path) != self.log.folder:
            return False
        return path.endswith(_PARTIAL) or not os.path.lexists(path) or (effect, path) == (Effect.WRITE, self.log.path)

    def _keep(self, path: str, in_place: bool) -> None:
        log, status = self.log, status_of(path)
        is_users = status is not None and (path not in log.originals or inode_of(status) in log.by_inode)
        if in_place and status and is_users and status.st_nlink > 1 and status.st_dev != os.stat(log.folder).st_dev:
            raise OSError(errno.EXDEV, "it has other hard links, and the store is on another file system")
        changed_by_another = path in log.left and log.left[path] != signature_of(status)
        if path not in log.originals or changed_by_another:
            self._keep_original(path, status, changed_by_another)
        elif path in log.left:
            log.append("reopened", path=path)
        if in_place and status is not None:
            self._copy_if_original(path, status)

    def _keep_original(self, path: str, status: os.stat_result | None, afresh: bool) -> None:
        log = self.log
        if status is None:
            log.append_original(Original(path))
            return
        twin = None if afresh else log.by_inode.get(inode_of(status))
        # Without our link to it, the inode may have been freed and given to another file.
        if twin and (os.path.exists(log.link_of(twin)) or twin.modified == status.st_mtime_ns):
            log.append_original(dataclasses.replace(twin, path=path))
            return
        original = Original(
            path,
            status.st_mode,
            target=os.readlink(path) if stat.S_ISLNK(status.st_mode) else "",
            owner=status.st_uid,
            group=status.st_gid,
            accessed=status.st_atime_ns,
            modified=status.st_mtime_ns,
        )
        if stat.S_ISREG(status.st_mode):
            original = dataclasses.replace(original, blob=os.urandom(8).hex(), inode=inode_of(status))
            try:
                os.link(path, log.link_of(original))
            except OSError:  # another file system, or one without hard links
                _copy(path, log.copy_of(original), status.st_size)
        log.append_original(original)

    def _copy_if_original(self, path: str, status: os.stat_result) -> None:
        original = self.log.by_inode.get(inode_of(status))
        if original is not None and not os.path.exists(self.log.copy_of(original)):
            _copy(path, self.log.copy_of(original), status.st_size)
            self.log.append("copied", durable=True, path=original.path)


def _moved(source: str, destination: str) -> Iterator[tuple[str, bool, str]]:
    """Moving a folder removes every path in it, and creates as many."""
    yield source, False, ""
    yield destination, False, source
    status = status_of(source)
    if status is not None and stat.S_ISDIR(status.st_mode):
        for name in os.listdir(source):
            yield from _moved(os.path.join(source, name), os.path.join(destination, name))


def _copy(source: str, destination: str, size: int) -> None:
    """The destination appears only once it is whole and on the disk."""
    partial = destination + _PARTIAL
    try:
        with open(source, "rb") as reader, open(partial, "wb", opener=_private) as writer:
            if not _clone(reader.fileno(), writer.fileno()):
                if shutil.disk_usage(os.path.dirname(destination)).free < size + _SPARE_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                shutil.copyfileobj(reader, writer, 4 << 20)
                writer.flush()
            os.fsync(writer.fileno())
        os.rename(partial, destination)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _clone(source: int, destination: int) -> bool:
    """Share the blocks, on file systems that can."""
    try:
        return sys.platform == "linux" and fcntl.ioctl(destination, _FICLONE, source) == 0
    except OSError:
        return False
