"""The parent of the job. It guards the job's writes, and ends all of it when the host lets go or dies.

The host sends the job's environment as one line on standard input, and closes that to stop the run.
The keeper answers with JSON lines on standard output.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time

import psutil

from ..journal.guard import GUARDED_ERRNO, HANDSHAKE_PATH, Change, Effect, Guard
from ..model.plan import Plan
from . import seccomp
from .fetching import Fetching
from .processes import adopt_orphans, descendants, end_processes, signal_on_parents_death
from .settling import Settler

_TICK_SECONDS = 0.02
_GRACE_SECONDS = 10


class Keeper:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._guard = Guard(plan)
        self._settler = Settler(self._guard.log)
        self._listener: int | None = None
        self._job: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self._fetching = Fetching()
        self._written: set[str] = set()

    def run(self, environment: dict[str, str]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        adopt_orphans()
        try:
            self._start(environment)
            _tell(guarded=self._listener is not None)
            while not self._stopping:
                self._serve(watch_host=True)
        except OSError as error:
            _tell(error=error.strerror or str(error), errno=error.errno)
        finally:
            self._end_job()
            with contextlib.suppress(OSError):
                self._settler.seal()

    def _start(self, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        use_filter = seccomp.is_supported() and environment.get("SAMEBITS_SECCOMP") != "0" and _can_read_memory()

        def in_child() -> None:
            signal_on_parents_death(signal.SIGKILL)
            listener = seccomp.install_filter() if use_filter else None
            socket.send_fds(theirs, [b"."], [] if listener is None else [listener])

        with ours, theirs, open(self._plan.output_log, "ab") as log:
            self._job = subprocess.Popen(
                self._plan.command,
                cwd=self._plan.working_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that a script's `kill 0` misses us
                preexec_fn=in_child,
            )
            self._listener = next(iter(socket.recv_fds(ours, 1, 1)[1]), None)

    def _serve(self, watch_host: bool) -> None:
        """Answer the job's system calls for one tick."""
        poller = select.poll()
        for descriptor in (self._listener, 0 if watch_host else None):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + _TICK_SECONDS
        while (remaining := deadline - time.monotonic()) > 0:
            for descriptor, events in poller.poll(1000 * remaining):
                if descriptor == self._listener and events & select.POLLIN:
                    self._answer(descriptor)
                else:
                    poller.unregister(descriptor)
                    self._stopping |= descriptor == 0
        self._reap()
        with contextlib.suppress(OSError):
            os.utime(self._guard.log.heartbeat)
            self._settler.tick(lambda: [process.pid for process in descendants()])

    def _answer(self, listener: int) -> None:
        request = seccomp.receive(listener)
        if request is None:
            return
        try:
            changes = seccomp.changes_of(request)
            if changes and changes[0].path == HANDSHAKE_PATH:
                raise OSError(GUARDED_ERRNO, "guarded")
            self._settler.expect(self._guard.announce(changes, self._is_fetched(request.thread, changes)))
        except OSError as error:
            seccomp.answer(listener, request, error.errno or errno.EIO)
        else:
            seccomp.answer(listener, request)

    def _is_fetched(self, thread: int, changes: list[Change]) -> bool | None:
        """None leaves it to the probe. A download that is written again is one no longer."""
        if not changes or changes[-1].effect not in (Effect.WRITE, Effect.CREATE):
            return None
        is_again = changes[-1].path in self._written
        self._written.add(changes[-1].path)
        if self._fetching.is_fetching(thread, self._guard.log.fetched):
            return True
        return False if is_again and changes[-1].effect is Effect.WRITE else None

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._job is not None and ended[0] == self._job.pid:
                    self._job.returncode = os.waitstatus_to_exitcode(ended[1])
                    _tell(status=self._job.returncode)

    def _end_job(self) -> None:
        with contextlib.suppress(OSError), open(self._plan.stop_file, "w"):
            pass
        deadline = time.monotonic() + _GRACE_SECONDS
        asked: set[psutil.Process] = set()
        while (processes := descendants()) and time.monotonic() < deadline + _GRACE_SECONDS:
            end_processes(processes, asked, is_overdue=time.monotonic() > deadline)
            self._serve(watch_host=False)


def _can_read_memory() -> bool:
    """Yama's stricter settings forbid reading even a child's paths."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as file:
            return int(file.read()) < 2
    except OSError:
        return os.path.exists("/proc/self/mem")


def _tell(**message: object) -> None:
    with contextlib.suppress(OSError):  # the host may be dead
        os.write(1, json.dumps(message).encode() + b"\n")


def main(plan_path: str) -> None:
    if line := sys.stdin.buffer.readline():
        Keeper(Plan.load(plan_path)).run(json.loads(line))
