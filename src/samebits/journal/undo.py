"""Puts the originals back. It can be interrupted at any point and run again."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import stat
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .log import DIRECTORY, Log, Original, has_real_parent, inode_of, signature_of, status_of
from .scope import is_within

_HEARTBEAT_SLACK_NS = 100_000_000
_SMALLEST_DOWNLOAD = 16  # an empty or tiny file could equal a response by chance


@dataclass
class Outcome:
    restored: list[str] = field(default_factory=list)
    downloads: list[str] = field(default_factory=list)  # left in place
    conflicts: dict[str, str | None] = field(default_factory=dict)  # changed by someone else; where the original is
    failures: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # why, and where the original is
    refused: dict[str, str] = field(default_factory=dict)
    discarded: list[str] = field(default_factory=list)  # written by the run, and too large to keep

    def joined(self, other: Outcome) -> Outcome:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        parts: list[Any] = [ours | theirs if isinstance(ours, dict) else ours + theirs for ours, theirs in pairs]
        return Outcome(*parts)


def undo(folder: str, *, rescue: str, base: str, room: float, keep_downloads: bool) -> Outcome:
    """Undo the journal in `folder`, and remove it.

    Originals that cannot go back are moved under `rescue`. Up to `room` bytes of what the run wrote are kept.
    Both are laid out relative to `base`.
    """
    log, outcome = Log(folder), Outcome()
    if os.listdir(folder):  # else it was cut off while being created
        with log.locked():
            outcome = _Undo(log, rescue, base, room).run(keep_downloads)
    finished = folder + ".done"
    shutil.rmtree(finished, ignore_errors=True)
    os.rename(folder, finished)
    shutil.rmtree(finished, ignore_errors=True)
    return outcome


def accept_as_left(folder: str, paths: Iterable[str]) -> None:
    """These paths are again as this journal's run left them, though a copy put back has another inode."""
    log = Log(folder)
    with contextlib.suppress(OSError), log.locked():
        for path in log.originals.keys() & paths:
            log.append("left", path=path, signature=signature_of(status_of(path)))


class _Undo:
    def __init__(self, log: Log, rescue: str, base: str, room: float) -> None:
        self._log, self._rescue, self._base, self._room = log, rescue, base, room
        self._outcome = Outcome(refused=log.refused)

    def run(self, keep_downloads: bool) -> Outcome:
        log, outcome = self._log, self._outcome
        moved = log.header.get("folder", log.folder) != log.folder  # the paths are of another copy of the project
        ours = []
        for path, original in sorted(log.originals.items(), key=lambda item: item[0].split("/")):
            if moved or not self._is_as_left(original):
                outcome.conflicts[path] = self._set_aside(original)
            elif keep_downloads and self._is_download(original):
                outcome.downloads.append(path)
            else:
                ours.append(original)
        for original in log.superseded:
            outcome.conflicts[original.path] = self._set_aside(original) or outcome.conflicts.get(original.path)
        for original in ours:  # a run may have made a folder read-only
            if signature_of(status_of(original.path)) == DIRECTORY and not os.access(original.path, os.W_OK | os.X_OK):
                with contextlib.suppress(OSError):
                    os.chmod(original.path, 0o700)
        for action, originals in ((self._clear, ours[::-1]), (self._restore, ours), (_restore_metadata, ours[::-1])):
            for original in originals:
                try:
                    if original.path not in outcome.failures:
                        action(original)
                except OSError as error:
                    outcome.failures[original.path] = (error.strerror or str(error), self._set_aside(original))
        return outcome

    def _is_as_left(self, original: Original) -> bool:
        log, status = self._log, status_of(original.path)
        if status is None or original.path in log.restoring or self._is_original(original, status):
            return True
        if original.path in log.left:
            return log.left[original.path] == signature_of(status)
        if log.sealed or stat.S_ISDIR(status.st_mode):
            return True
        return status.st_mtime_ns <= os.stat(log.heartbeat).st_mtime_ns + _HEARTBEAT_SLACK_NS

    def _is_original(self, original: Original, status: os.stat_result) -> bool:
        """Whether the path already holds what it held before the run."""
        if stat.S_IFMT(status.st_mode) != stat.S_IFMT(original.mode):
            return False
        if not stat.S_ISREG(status.st_mode):
            return not original.target or os.readlink(original.path) == original.target
        if os.path.exists(self._log.link_of(original)) and inode_of(status) != original.inode:
            return False
        copy = self._log.copy_of(original)
        return not os.path.exists(copy) or _same_content(copy, original.path)

    def _is_download(self, original: Original) -> bool:
        status = status_of(original.path)
        if original.mode or status is None or stat.S_ISDIR(status.st_mode) or inode_of(status) in self._log.by_inode:
            return False
        if original.path in self._log.fetched:
            return True
        checks = {crc for size, crc in self._log.responses if size == status.st_size >= _SMALLEST_DOWNLOAD}
        return bool(checks) and stat.S_ISREG(status.st_mode) and _crc_of(original.path) in checks

    def _clear(self, original: Original) -> None:
        """Take away what the run left at the path, but for a file that is to be rewritten in place."""
        path, status = original.path, status_of(original.path)
        if status is None or self._is_original(original, status):
            return
        if stat.S_ISDIR(status.st_mode):
            entries = [os.path.join(path, name) for name in os.listdir(path)]
            sockets = [entry for entry in entries if stat.S_ISSOCK(os.lstat(entry).st_mode)]  # not seen being made
            if original.mode or sockets == entries:  # downloads and other people's files keep their folder
                for socket in sockets:
                    os.unlink(socket)
                os.rmdir(path)
            return
        in_place = stat.S_ISREG(status.st_mode) and inode_of(status) == original.inode
        if stat.S_ISREG(status.st_mode):
            self._keep_written(path, status)
        if not in_place:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _keep_written(self, path: str, status: os.stat_result) -> None:
        twin = self._log.by_inode.get(inode_of(status))
        if path in self._log.restoring or (twin and not os.path.exists(self._log.copy_of(twin))):
            return  # half restored, or merely one of the user's files under another name
        try:
            if status.st_size > self._room:
                raise OSError("no room")
            destination = self._place(self._log.header["written"], path)
            (shutil.copy2 if twin else shutil.move)(path, destination)
            self._room -= status.st_size
        except OSError:
            if not self._log.sealed:  # it might be someone else's after all
                raise
            self._outcome.discarded.append(path)

    def _restore(self, original: Original) -> None:
        path, status = original.path, status_of(original.path)
        if not original.mode or (status is not None and self._is_original(original, status)):
            return
        if not has_real_parent(path):
            raise OSError("its folder has been replaced by a link")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if stat.S_ISDIR(original.mode):
            os.mkdir(path)
        elif stat.S_ISLNK(original.mode):
            os.symlink(original.target, path)
        elif stat.S_ISREG(original.mode):
            self._restore_file(original, status is not None)
        else:
            os.mknod(path, original.mode)
        self._outcome.restored.append(path)

    def _restore_file(self, original: Original, present: bool) -> None:
        """The file gets its own inode back, so that its other hard links and open handles stay right."""
        link, copy = self._log.link_of(original), self._log.copy_of(original)
        with contextlib.suppress(OSError):  # a full disk must not stop the restoring
            self._log.append("restoring", path=original.path)
        if not present and os.path.exists(link):
            os.link(link, original.path)
        if os.path.exists(copy):
            if os.path.exists(original.path) and not os.access(original.path, os.W_OK):
                os.chmod(original.path, 0o600)
            shutil.copyfile(copy, original.path)
            with open(original.path, "rb") as file:
                os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            self._log.append("left", path=original.path, signature=signature_of(status_of(original.path)))

    def _set_aside(self, original: Original) -> str | None:
        """Give an original that cannot go back a lasting home. An error here keeps the whole journal."""
        if not original.blob:
            return None
        copy, link = self._log.copy_of(original), self._log.link_of(original)
        destination = self._place(self._rescue, original.path)
        source = copy if os.path.exists(copy) else link
        try:
            os.link(source, destination)
        except OSError:
            shutil.copyfile(source, destination)
        return destination

    def _place(self, folder: str, path: str) -> str:
        """A free name under `folder` that mirrors `path`."""
        relative = os.path.relpath(path, self._base) if is_within(path, self._base) else "@root" + path
        destination = os.path.join(folder, relative)
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        while os.path.lexists(destination):
            destination += "~"
        return destination


def _restore_metadata(original: Original) -> None:
    status = status_of(original.path)
    if status is None or not original.mode:
        return
    if (status.st_uid, status.st_gid) != (original.owner, original.group):
        with contextlib.suppress(PermissionError):
            os.lchown(original.path, original.owner, original.group)
    if status.st_mode != original.mode and not stat.S_ISLNK(status.st_mode):
        os.chmod(original.path, stat.S_IMODE(original.mode))
    if status.st_mtime_ns != original.modified:
        with contextlib.suppress(PermissionError):  # only the owner may set the time
            os.utime(original.path, ns=(original.accessed, original.modified), follow_symlinks=False)


def _same_content(first: str, second: str) -> bool:
    filecmp.clear_cache()
    try:
        return filecmp.cmp(first, second, shallow=False)
    except PermissionError:
        return False


def _crc_of(path: str) -> int:
    crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(4 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc
