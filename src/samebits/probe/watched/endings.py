"""Tells the host how this process fails, and how its children ended. It must not wait for exit handlers."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ...intercept.callers import lines_that_raised
from ...intercept.patching import wrap_function
from ...model.pulses import Raised, note_reaped
from .line import Line

_MOST_CHARACTERS = 600


def install(line: Line) -> None:
    show, exit_with = sys.excepthook, sys.exit
    told: list[int] = []

    def tell(error: BaseException | None, is_fatal: bool) -> None:
        if error is None or isinstance(error, SystemExit) or told == [id(error)]:
            return
        with contextlib.suppress(Exception):
            told[:] = [id(error)] if is_fatal else []
            if line.identity is None:
                line.begin(None, 1, is_member=False)
            text = str(error).strip()[:_MOST_CHARACTERS]
            line.send(
                Raised(time.time(), type(error).__name__, text, lines_that_raised(error), is_fatal), is_urgent=True
            )

    def show_and_tell(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        try:
            show(kind, error, trace)
        finally:
            tell(error, is_fatal=getattr(sys, "last_value", None) is error and not sys.flags.inspect)

    def tell_and_exit(status: Any = None, /) -> NoReturn:  # as mp.spawn does with what it has caught
        if status:
            tell(sys.exc_info()[1], is_fatal=False)
        exit_with(status)

    def wait_and_tell(wait: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
        pid, status = wait(*args)
        if pid:
            with contextlib.suppress(Exception):  # the interpreter may be half gone
                if note_reaped(line.folder, pid, status, time.time()):
                    line.wake()
        return pid, status

    sys.excepthook, sys.exit = show_and_tell, tell_and_exit
    atexit.register(lambda: tell(getattr(sys, "last_value", None), is_fatal=False))  # the hook may have been replaced
    wrap_function(os, "waitpid", wait_and_tell)
