"""Sees from outside what becomes of this node's processes, which they cannot tell themselves."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import io
import os
import re
import signal
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..model.plan import STACK_SIGNAL
from ..model.pulses import Begun, Dumped, Pulse, Reaped, Seen, place_of_process_ids
from ..model.records import STACK_SUFFIX
from ..runs.stacks import main_thread_in

_STATES = {b"T": "stopped", b"Z": "gone", b"X": "gone"}  # not "t": a debugger is somebody's wish
_STARTED, _EXIT_CODE = 19, 49  # places in /proc/PID/stat, after the name
_PIDFD_INFO, _GET_INFO, _HAS_EXIT = struct.Struct("Q52xi"), 0xC040FF0B, 8  # see linux/pidfd.h
_OOM_SECONDS = 10  # for a kill to end its victim, or a loader's worker to end its rank
_SILENT_SECONDS, _LONG_SILENCE_SECONDS, _DUMP_SECONDS = 3, 15, 0.3


@dataclass
class _Watched:
    pid: int
    handle: io.FileIO | None = None
    started: bytes | None = None
    is_member: bool = False
    state: str = "running"
    heard: float = 0.0
    dumped: float = 0.0

    @property
    def is_due(self) -> bool:
        """Once in each long silence, as of a thread that holds the GIL."""
        return self.state != "stopped" and self.dumped < self.heard < time.monotonic() - _LONG_SILENCE_SECONDS


class LocalProcesses:
    def __init__(self, folder: str) -> None:
        self._folder, self._place = folder, place_of_process_ids()
        self._watched: dict[str, _Watched] = {}  # by their files
        self._oom_file = _oom_file()
        self._oom_kills, self._oom_time = self._count_oom_kills(), -float("inf")

    def hear(self, source: str, begun: Begun | None) -> None:
        if begun is not None and begun.place == self._place and source not in self._watched:
            self._watched[source] = watched = _Watched(begun.pid)
            with contextlib.suppress(OSError, AttributeError):
                watched.handle = io.FileIO(os.pidfd_open(begun.pid))
        if source in self._watched:
            self._watched[source].heard = time.monotonic()
            self._watched[source].is_member |= begun is not None and begun.is_member

    def changes(self) -> Iterator[tuple[str, Pulse]]:
        if (kills := self._count_oom_kills()) > self._oom_kills:
            self._oom_kills, self._oom_time = kills, time.monotonic()
        for source, watched in list(self._watched.items()):
            fields = _stat(watched)
            if (state := _STATES.get(fields[0], "running") if fields else "gone") == watched.state:
                continue
            watched.state = state
            is_recent = self._count_oom_kills() > kills or time.monotonic() - self._oom_time < _OOM_SECONDS
            yield source, Seen(time.time(), state, is_recent)
            if state == "gone":
                del self._watched[source]
                if (status := _status_of(watched, fields)) is not None:
                    yield source, Reaped(time.time(), status)

    def signal_ranks(self, number: int) -> None:
        _signal([watched for watched in self._watched.values() if watched.is_member and _stat(watched)], number)

    def dumps(self, wakes: bool) -> Iterator[tuple[str, Pulse]]:
        silent = {s: w for s, w in self._watched.items() if time.monotonic() - w.heard > _SILENT_SECONDS and _stat(w)}
        files = {source: Path(self._folder, source + STACK_SUFFIX) for source in silent}
        asked = {s: w for s, w in silent.items() if files[s].exists() and (wakes or w.is_due)}
        stopped = [watched for watched in asked.values() if watched.state == "stopped"]
        for watched in asked.values():
            if watched.state != "stopped" or not _signal_main_thread(watched.pid):
                _signal([watched], STACK_SIGNAL)
        _signal(stopped, signal.SIGCONT)
        deadline = time.monotonic() + _DUMP_SECONDS * bool(asked)
        while time.monotonic() < deadline and not (stopped and all(files[s].stat().st_size for s in asked)):
            time.sleep(0.001)
        time.sleep(0.005 * bool(stopped))
        _signal(stopped, signal.SIGSTOP)
        for source, watched in asked.items():
            watched.dumped = time.monotonic()
            with contextlib.suppress(OSError):
                if stack := main_thread_in(files[source].read_text(errors="replace")):
                    yield source, Dumped(stack)

    def _count_oom_kills(self) -> int:
        with contextlib.suppress(OSError), open(self._oom_file, "rb", 0) as file:
            if found := re.search(rb"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return int(found[1])
        return 0


def _stat(watched: _Watched) -> list[bytes]:
    """Empty if it is gone, or its id is another's now."""
    try:
        with open(f"/proc/{watched.pid}/stat", "rb", 0) as file:
            fields = file.read().rpartition(b") ")[2].split()
    except OSError:
        return []
    watched.started = watched.started or (fields[_STARTED] if fields else None)
    return fields if fields and fields[_STARTED] == watched.started else []


def _status_of(watched: _Watched, fields: list[bytes]) -> int | None:
    """A parent that is no Python, such as a shell or Slurm's, does not tell us. From Linux 6.15 on, the kernel does."""
    with contextlib.suppress(OSError, ValueError), watched.handle or contextlib.nullcontext():
        if len(fields) > _EXIT_CODE and int(fields[_EXIT_CODE]):  # its parent has not asked yet
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE]))
        if watched.handle is not None:
            known, status = _PIDFD_INFO.unpack(fcntl.ioctl(watched.handle, _GET_INFO, _PIDFD_INFO.pack(_HAS_EXIT, 0)))
            return os.waitstatus_to_exitcode(status) if known & _HAS_EXIT else None
    return None


def _signal(processes: list[_Watched], number: int) -> None:
    for watched in processes:
        with contextlib.suppress(OSError):
            os.kill(watched.pid, number)


def _signal_main_thread(pid: int) -> bool:
    """Once woken, it would run on while another thread takes the signal, and show a later stack."""
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
    return tgkill is not None and tgkill(pid, pid, STACK_SIGNAL) == 0


def _oom_file() -> str:
    """Our control group's, in either version; else the whole machine's."""
    with contextlib.suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        candidates = (f"memory{groups.get('memory')}/memory.oom_control", f"{groups.get('')}/memory.events")
        return next(filter(os.path.exists, (f"/sys/fs/cgroup/{name}" for name in candidates)), "/proc/vmstat")
    return "/proc/vmstat"
