"""Tells of events as they happen: on standard error, as JSON lines, and to the user's command."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..model.findings import EVENTS_FORMAT, Finding
from ..model.wording import printable, ranks_in_words

_COMMAND_SECONDS = 60
_SHOWN_STACKS, _SHOWN_FRAMES = 8, 6


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        os.write(2, f"samebits: {printable(message)}\n".encode(errors="replace"))


class Teller:
    def __init__(self, files: Sequence[Path], on_incident: str | None) -> None:
        self._files, self._on_incident = files, on_incident
        self._commands: list[threading.Thread] = []
        self._unwritten: set[Path] = set()

    def event(self, name: str, **fields: object) -> bytes:
        line = json.dumps({"format": EVENTS_FORMAT, "event": name, **fields, "time": time.time()}).encode() + b"\n"
        for path in self._files:
            try:
                with open(path, "ab") as file:
                    file.write(line)
            except OSError as error:
                if path not in self._unwritten:
                    self._unwritten.add(path)
                    say(f"cannot write {path}: {error.strerror}. The job goes on, and events are missing there.")
        return line

    def finding(self, name: str, finding: Finding) -> None:
        at = "" if finding.step is None else f", at step {finding.step}"
        say(f"{'suspected ' * (name == 'suspicion')}{finding.cause}{at}: {finding.summary}")
        for stack in finding.stacks[:_SHOWN_STACKS] if name == "suspicion" else ():
            say(f"  {ranks_in_words(stack.ranks)}, {stack.state}: {' < '.join(stack.frames[:_SHOWN_FRAMES])}")
        line = self.event(name, **asdict(finding))
        if self._on_incident:
            self._commands = [thread for thread in self._commands if thread.is_alive()]
            self._commands.append(threading.Thread(target=_run, args=(self._on_incident, line)))
            self._commands[-1].start()

    def close(self) -> None:
        for thread in self._commands:
            thread.join()


def _run(command: str, line: bytes) -> None:
    """The event is only ever its input. Its failure is no reason to hold up the job."""
    try:
        with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=2, start_new_session=True) as process:
            try:
                process.communicate(line, _COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
    except OSError as error:
        say(f"cannot run the command of --on-incident: {error.strerror}")
    else:
        if process.returncode:
            say(f"the command of --on-incident has failed with status {process.returncode}.")
