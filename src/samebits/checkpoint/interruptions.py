"""Calls from a signal handler, which can come at any point of a step. The stack tells, so nothing must be reset."""

from __future__ import annotations

import signal
import sys
import traceback

USE_A_FLAG = "Have a signal handler only set a flag, and save when the step has ended."
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGALRM)


def is_in_signal_handler() -> bool:
    return is_called_from(*map(signal.getsignal, _SIGNALS))


def is_called_from(*functions: object) -> bool:
    codes = {id(getattr(getattr(function, "func", function), "__code__", None)) for function in functions}
    return any(id(frame.f_code) in codes for frame, _ in traceback.walk_stack(sys._getframe()))
