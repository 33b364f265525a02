"""Notes how the run has left each file once it has closed it, so that a later change is known to be another's."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..journal.log import Log, Signature, signature_of, status_of

# An operation that leaves no sign, such as opening a file to append nothing, has surely happened by then.
_SURELY_DONE_SECONDS = 1.0
_PATHS_PER_TICK = 500


@dataclass
class _Unsettled:
    before: Signature
    since: float
    last: Signature | None = None
    holder: str | None = None  # the descriptor, under /proc, through which the run had it open


class Settler:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._unsettled: dict[str, _Unsettled] = {}

    def expect(self, paths: Iterable[str]) -> None:
        """The run is about to change these paths."""
        for path in paths:
            self._unsettled.pop(path, None)
            self._unsettled[path] = _Unsettled(signature_of(status_of(path)), time.monotonic())

    def tick(self, process_ids: Callable[[], list[int]]) -> None:
        quiet = []
        for path in list(self._unsettled)[:_PATHS_PER_TICK]:
            entry = self._unsettled[path] = self._unsettled.pop(path)  # to the back of the queue
            if entry.holder is not None and entry.last and _inode_behind(entry.holder) == entry.last[0]:
                continue
            previous, entry.last = entry.last, signature_of(status_of(path))
            has_happened = entry.last != entry.before or time.monotonic() - entry.since > _SURELY_DONE_SECONDS
            if has_happened and entry.last == previous:
                quiet.append(path)
        if not quiet:
            return
        holders = _open_files(process_ids())
        with self._log.locked():
            for path in quiet:
                entry = self._unsettled[path]
                entry.holder = holders.get(entry.last[0]) if entry.last else None
                if entry.holder is None and signature_of(status_of(path)) == entry.last:
                    self._log.append("left", path=path, signature=entry.last)
                    del self._unsettled[path]

    def seal(self) -> None:
        """Every process of the run has ended, so all that it touched is as it left it."""
        with self._log.locked():
            for path in self._log.originals.keys() - self._log.left.keys():
                self._log.append("left", path=path, signature=signature_of(status_of(path)))
            self._log.append("sealed")


def _inode_behind(link: str) -> int | None:
    try:
        return os.stat(link).st_ino
    except OSError:
        return None


def _open_files(process_ids: list[int]) -> dict[int | None, str]:
    """By inode, since a file may have several names: what the processes hold by a descriptor or a shared mapping."""
    holders: dict[int | None, str] = {}
    for pid in process_ids:
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{descriptor}"
                holders[_inode_behind(link)] = link
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            for line in maps:
                if b"s " in line:
                    addresses, permissions, _, _, inode = line.split()[:5]
                    if permissions.endswith(b"s"):
                        holders.setdefault(int(inode), f"/proc/{pid}/map_files/{addresses.decode()}")
    return holders
