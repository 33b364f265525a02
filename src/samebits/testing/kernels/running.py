"""Gives each candidate a process of its own, and holds it to limits on time and memory. It is no sandbox."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from ...model.errors import UsageError
from .events import Account
from .request import CANDIDATE, EVENTS, OUTPUT, STACKS, Request

DEFAULT_TIMEOUT = 60.0
_PATIENCE = 10  # times the limit: for compilers, and for code that is not the candidate's
_POLL_SECONDS, _SEARCH_SECONDS, _DUMP_SECONDS = 0.05, 1.0, 0.3
_SHARE_OF_MEMORY = 0.75
_TAIL_BYTES, _MOST_OUTPUT_BYTES = 1 << 14, 64 << 20
_COMPILERS = ("ninja", "cc1", "cc1plus", "clang", "clang++", "nvcc", "cicc", "ptxas", "hipcc")
_START = "import sys; sys.path[:] = filter(None, sys.path); from samebits.testing.judge.nursery import serve; serve({})"


@dataclass(frozen=True)
class Limits:
    seconds: float  # for one call
    memory: int  # resident bytes, with those of its children


@dataclass(frozen=True)
class Ending:
    account: Account
    status: int
    exceeded: str | None  # "time" or "memory"
    waited: float  # seconds since the process last said anything
    stacks: str
    output: str
    seconds: float


def default_memory_limit() -> int:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # in a container
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(available * _SHARE_OF_MEMORY)


class Nursery:
    def __init__(self, folder: Path, preload: bool) -> None:
        self._folder = folder
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        # An extension's build looks for ninja on the path, where an environment that is not activated does not put it.
        environment["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
        with (folder / OUTPUT).open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START.format(preload)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                env=environment,
                start_new_session=True,
            )
        self._child: psutil.Process | None = None

    def judge(self, request: Request, limits: Limits) -> Ending:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([str(folder), asdict(request)]).encode() + b"\n")
        pid, began, account = self._answer(), time.monotonic(), Account(folder / EVENTS)
        exceeded, waited = None, 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            self._child = psutil.Process(pid)
            exceeded, waited = self._supervise(self._child, account, limits)
        self._end_child()
        status = self._answer()
        account.catch_up()
        stacks, output = (_tail(folder / name) for name in (STACKS, OUTPUT))
        return Ending(account, status, exceeded, waited, stacks, output, time.monotonic() - began)

    def _answer(self) -> int:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            with contextlib.suppress(ValueError):  # an import may print
                return int(line)
        last = _tail(self._folder / OUTPUT).strip().rpartition("\n")[2]
        raise UsageError(f"the process that judges kernels ended early: {last or f'status {self._process.wait()}'}")

    def _supervise(self, child: psutil.Process, account: Account, limits: Limits) -> tuple[str | None, float]:
        assert self._process.stdout is not None
        heard = compiled = time.monotonic()
        seen, searched, family = 0, 0.0, [child]
        while not select.select([self._process.stdout], [], [], _POLL_SECONDS)[0]:
            now = time.monotonic()
            account.catch_up()
            if account.activities != seen:
                seen, heard, compiled = account.activities, now, now
            if now - max(searched, heard) > _SEARCH_SECONDS / 4 and now - searched > _SEARCH_SECONDS / 2:
                searched, family = now, [child, *child.children(recursive=True)]  # only in a long call: it is slow
                compiled = now if any(map(_is_compiler, family)) else compiled
            if sum(map(_resident, family)) > limits.memory:
                return _stopped(child, "memory"), now - heard
            is_late = account.activity.actor == CANDIDATE and now - compiled > limits.seconds
            if is_late or now - heard > _PATIENCE * max(limits.seconds, DEFAULT_TIMEOUT):
                return _stopped(child, "time"), now - heard
            with contextlib.suppress(OSError):
                if (output := account.path.with_name(OUTPUT)).stat().st_size > _MOST_OUTPUT_BYTES:
                    os.truncate(output, 0)
        return None, 0.0

    def _end_child(self) -> None:
        child, self._child = self._child, None
        with contextlib.suppress(psutil.Error):
            for process in [*child.children(recursive=True), child] if child else ():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def close(self) -> None:
        self._end_child()
        self._process.kill()
        self._process.communicate()


@contextlib.contextmanager
def nursery(candidates: int) -> Iterator[Nursery]:
    with (
        tempfile.TemporaryDirectory(prefix="samebits-") as folder,
        contextlib.closing(Nursery(Path(folder), preload=candidates > 1)) as made,
    ):
        yield made


def _stopped(child: psutil.Process, limit: str) -> str:
    """Have it write its stacks first."""
    child.send_signal(signal.SIGUSR1)
    time.sleep(_DUMP_SECONDS if limit == "time" else _POLL_SECONDS)
    return limit


def _is_compiler(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() in _COMPILERS
    return False


def _resident(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""
