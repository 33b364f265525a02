"""The parent of a watched command. If the watch dies, it lets saves finish, and then ends all of the job.

It takes orders on a socket, and answers with the command's status.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from ..model.pulses import CONTROL_FILE, WIND_DOWN_SECONDS, Control, note_reaped, pulse_file
from ..model.records import STACK_SUFFIX
from ..runs.processes import adopt_orphans, descendants, end_processes, signal_on_parents_death

START, SIGNAL, KILL, RELEASE, WIND_DOWN = "start", "signal", "kill", "release", "wind-down"
# A scheduler sends these to every process. They are the watch's to answer.
_IGNORED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_REMOTE_SECONDS, _LAST_SECONDS = 10, 60
_NOT_FOUND = 127


class Keeper:
    def __init__(self, folder: str, line: socket.socket, command: Sequence[str]) -> None:
        self._folder, self._line, self._command = folder, line, command
        self._job: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        adopt_orphans()
        signal.pthread_sigmask(signal.SIG_SETMASK, _IGNORED)
        woken, waking = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waking)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        poller = select.poll()
        for descriptor in (woken, self._line.fileno()):
            poller.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in poller.poll():
                if descriptor == woken:
                    os.read(woken, 4096)
                    self._reap()
                elif not self._obey():
                    return

    def _obey(self) -> bool:
        try:
            order, _, number = self._line.recv(100).decode().partition(" ")
        except OSError:
            order = ""
        if order == START:
            self._start()
        elif order == SIGNAL and self._job is not None and self._job.returncode is None:
            with contextlib.suppress(OSError):  # a terminal's goes to the whole group
                (os.killpg if int(number) == signal.SIGINT else os.kill)(self._job.pid, int(number))
        elif order in (KILL, WIND_DOWN, ""):
            if order != KILL:
                self._wind_down()
            self._kill_all()
        return order in (START, SIGNAL)

    def _start(self) -> None:
        def in_child() -> None:
            signal_on_parents_death(signal.SIGTERM)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())

        try:
            self._job = subprocess.Popen(self._command, close_fds=False, start_new_session=True, preexec_fn=in_child)
        except OSError as error:
            print(f"samebits: cannot run {self._command[0]}: {error.strerror}", file=sys.stderr)
            self._tell(_NOT_FOUND)

    def _tell(self, status: int) -> None:
        with contextlib.suppress(OSError):
            self._line.send(str(status).encode())

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                note_reaped(self._folder, *ended, time.time())
                if self._job is not None and ended[0] == self._job.pid:
                    self._job.returncode = os.waitstatus_to_exitcode(ended[1])
                    self._tell(self._job.returncode)

    def _wind_down(self) -> None:
        """Each rank ends by itself when its saves are done. A launcher would end the others with the first."""
        ranks = [p for p in descendants() if os.path.exists(pulse_file(self._folder, p.pid) + STACK_SUFFIX)]
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                for parent in set(rank.parents()).intersection(descendants()).difference(ranks):
                    parent.suspend()
        with contextlib.suppress(OSError, ValueError):
            replace(Control.parse(Path(self._folder, CONTROL_FILE).read_bytes()), stop="end").save(self._folder)
        if ranks:
            with contextlib.suppress(OSError):
                os.write(2, b"samebits: the watch has died, so the job ends once its saves are done.\n")
        deadline = time.monotonic() + WIND_DOWN_SECONDS + 1
        while any(map(_is_at_work, ranks)) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _kill_all(self) -> None:
        began, asked = time.monotonic(), set[psutil.Process]()
        while (processes := descendants()) and (waited := time.monotonic() - began) < _LAST_SECONDS:
            end_processes(processes, asked, is_overdue=waited > _REMOTE_SECONDS)
            time.sleep(0.01)
            self._reap()


def _is_at_work(process: psutil.Process) -> bool:
    try:
        return process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


def main(folder: str, line: str, lock: str, *command: str) -> None:
    for descriptor in {int(line), int(lock)} - {-1}:
        os.set_inheritable(descriptor, False)
    Keeper(folder, socket.socket(fileno=int(line)), command).run()
