"""Ends a real job's trainer after its last step, once the other ranks have theirs, without costing it a file."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import threading

from ...model.plan import DONE_SUFFIX, EXIT_SECONDS
from ..pausing import pause

_RANKS_SECONDS = 60
_POLL_SECONDS = 0.05
_FIRST_PROCESS = os.getpid()
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Stopper:
    """The host ends the whole job, lest a script go on to its next command. On another node, the trainer exits."""

    def __init__(self, signals: str) -> None:
        self._path = signals and os.path.join(signals, str(os.getpid()))
        self._ending = threading.Lock()

    def note_step(self) -> None:
        if self._path and not _touch(self._path):
            self._path = ""

    def end(self) -> None:
        if not threading.main_thread().is_alive() and threading.current_thread() is threading.main_thread():
            return  # it is exiting anyway, which is when the last update by hand is noticed
        with self._ending:
            with contextlib.suppress(Exception):
                _wait_for_ranks()
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down anyway
                timer = threading.Timer(EXIT_SECONDS, self._leave)
                timer.daemon = True
                timer.start()
            try:
                _wind_down()
            finally:
                self._leave()

    def _leave(self) -> None:
        try:
            _flush_files()
            if self._path and _touch(self._path + DONE_SUFFIX):
                while os.path.exists(self._path):
                    pause(_POLL_SECONDS)
        finally:
            os._exit(0)


def _touch(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
    except OSError:
        return False
    return True


def _wait_for_ranks() -> None:
    """Through the process group's store, which needs neither a shared disk nor a collective."""
    from ...torch_private.groups import default_store

    if (found := default_store()) is None:
        return
    store, world_size = found
    store.add("samebits/done", 1)
    for _ in range(int(_RANKS_SECONDS / _POLL_SECONDS)):
        if store.add("samebits/done", 0) >= world_size:
            return
        pause(_POLL_SECONDS)


def _wind_down() -> None:
    """What Python does at exit: it lets threads finish, such as one that saves, and runs the exit handlers."""
    _flush_files()
    if threading.current_thread() is threading.main_thread():
        threading._shutdown()  # type: ignore[attr-defined]
        if os.getpid() == _FIRST_PROCESS:  # a forked child's handlers are its parent's
            atexit._run_exitfuncs()


def _flush_files() -> None:
    for file in gc.get_objects():
        if type(file) in _BUFFERED:
            with contextlib.suppress(Exception):
                file.flush()
