"""Progress and the job's own output, on standard error."""

from __future__ import annotations

import contextlib
import shutil
import sys
import time

from ..model.wording import printable

_LOG_INTERVAL_SECONDS = 15


class ErrorStreamProgress:
    """On a terminal, one line that is redrawn below the job's output. In a log, a line now and then."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._is_terminal = sys.stderr.isatty()
        self._name, self._steps, self._step = "", 0, 0
        self._began = self._shown = 0.0
        self._drawn = self._in_line = False

    def begin(self, name: str, steps: int) -> None:
        self._name, self._steps, self._step = name, steps, 0
        self._began = self._shown = time.monotonic()

    def advance(self, step: int) -> None:
        self._step, now = step, time.monotonic()
        if self._quiet or now - self._shown < (0.2 if self._is_terminal else _LOG_INTERVAL_SECONDS):
            return
        self._shown = now
        if not self._is_terminal:
            self.say(self._status())
        elif not self._in_line:  # else the job is drawing a progress bar of its own
            self._write(f"samebits: {self._status()}"[: shutil.get_terminal_size().columns - 1].encode())
            self._drawn = True

    def output(self, data: bytes) -> None:
        if not self._quiet:
            self._write(data)
            self._in_line = not data.endswith(b"\n")

    def end(self) -> None:
        self.say(self._status())

    def say(self, message: str) -> None:
        if not self._quiet:
            self.notify(message)

    def notify(self, message: str) -> None:
        """For what even a quiet command must tell, as the report will not."""
        self._write(b"\n" * self._in_line + f"samebits: {printable(message)}\n".encode())
        self._in_line = False

    def _status(self) -> str:
        position = f"step {self._step} of {self._steps}" if self._step else "no step yet"
        return f"{self._name}: {position}, {time.monotonic() - self._began:.0f} s"

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not stop the putting back of files
            sys.stderr.buffer.write(b"\r\x1b[K" * self._drawn + data)
            sys.stderr.buffer.flush()
        self._drawn = False
