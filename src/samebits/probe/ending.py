"""The end of a probed process: waiting to be stopped, or noting how it ended by itself."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ..model.plan import Plan

_PARK_SECONDS = 10


def park(plan: Plan) -> None:
    """Wait to be stopped from outside; but not for ever, as another rank may need this one to end its step."""
    if plan.resume is not None and plan.resume.stops:  # going on could begin another checkpoint
        _exit_when_stopped(plan)
    deadline = time.monotonic() + _PARK_SECONDS
    while time.monotonic() < deadline and not os.path.exists(plan.stop_file):
        time.sleep(0.02)
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down anyway
        threading.Thread(target=_exit_when_stopped, args=(plan,), daemon=True).start()


def _exit_when_stopped(plan: Plan) -> None:
    """The keeper cannot reach a process on another node or in a container."""
    while not os.path.exists(plan.stop_file) and os.path.exists(plan.folder):
        time.sleep(0.1)
    os._exit(1)


def at_any_exit(callback: Callable[[str], None], steps_done: Callable[[], int]) -> None:
    """Call back with how the process failed, or "". A shell or a parent may hide that, as `| tee` does."""
    leave, exit_with = os._exit, sys.exit
    last_exit: tuple[int, Any] = (-1, None)

    def failure(status: Any) -> str:
        if error := getattr(sys, "last_value", None):
            return f"raised {type(error).__name__}"
        return f"exited with status {status if isinstance(status, int) else 1}" if status else ""

    def note_and_exit(status: Any = None, /) -> NoReturn:
        nonlocal last_exit
        if threading.current_thread() is threading.main_thread():
            last_exit = steps_done(), status
        exit_with(status)

    def call_back_and_leave(status: int) -> NoReturn:  # multiprocessing's forked children skip atexit
        if threading.current_thread() is threading.main_thread():
            callback(failure(status))
        leave(status)

    # An exit that was followed by more steps had been caught.
    atexit.register(lambda: callback(failure(last_exit[1] if last_exit[0] == steps_done() else None)))
    sys.exit, os._exit = note_and_exit, call_back_and_leave
