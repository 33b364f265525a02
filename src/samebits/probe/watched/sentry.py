"""The thread that speaks for a rank while it makes no step, and that carries out the host's orders."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Callable

from ...model.plan import STACK_SIGNAL
from ...model.pulses import WIND_DOWN_SECONDS, Blind, Control
from ...model.records import STACK_SUFFIX
from ..pausing import pause
from .line import Line
from .vitals import Vitals

_TICK_SECONDS, _STILL_SECONDS, _REPORT_SECONDS = 0.25, 1.0, 1.0


class Sentry:
    """It is not one of `threading`'s, so a program that joins all threads does not find it."""

    def __init__(self, line: Line, on_tick: Callable[[Control], None], is_saving: Callable[[], bool]) -> None:
        self._line, self._on_tick, self._is_saving = line, on_tick, is_saving
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(lambda: self._working.acquire(timeout=1))  # a thread that is cut off within C++ aborts

    def _forget(self) -> None:
        self._has_started, self._working = False, threading.Lock()
        self.note_step()

    def note_step(self) -> None:
        self._stepped, self._thread = time.monotonic(), threading.get_ident()

    def start(self) -> None:
        if not self._has_started:
            self._has_started = True
            with contextlib.suppress(OSError, RuntimeError):  # for a thread that holds the GIL, or is stopped
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                faulthandler.register(STACK_SIGNAL, os.open(self._line.path + STACK_SUFFIX, flags, 0o600), chain=False)
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        vitals, stepped, reported = Vitals(), self._stepped, 0.0
        try:
            while True:
                pause(_TICK_SECONDS)
                with self._working:
                    control, now = self._line.read(), time.monotonic()
                    if control.stop == "end" or self._has_lost_keeper(control):
                        self._end()
                    self._on_tick(control)
                    if stepped != self._stepped:
                        stepped = self._stepped
                        vitals.restart()
                    if now - stepped > _STILL_SECONDS:
                        vitals.look(self._thread)
                        if now - reported > _REPORT_SECONDS:
                            reported = now
                            self._line.send(vitals.report(self._thread))
        except Exception as error:
            self._line.send(Blind(f"{type(error).__name__}: {error}"))

    def _has_lost_keeper(self, control: Control) -> bool:
        if not control.keeper or control.place != self._line.place:
            return False
        try:
            with open(f"/proc/{control.keeper}/stat", "rb") as stat:
                return stat.read().rpartition(b") ")[2].startswith(b"Z")
        except (FileNotFoundError, ProcessLookupError):
            return os.path.exists("/proc/self/stat")
        except OSError:
            return False

    def _end(self) -> None:
        deadline = time.monotonic() + WIND_DOWN_SECONDS
        while self._is_saving() and time.monotonic() < deadline:
            pause(0.05)
        os._exit(1)
