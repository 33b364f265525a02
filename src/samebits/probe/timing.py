"""Provokes another schedule of threads and workers: a race that they usually win by a length must not pass as none."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ..intercept import tasks
from ..intercept.callers import users_call
from ..intercept.imports import when_imported
from ..intercept.patching import wrap_method
from .pausing import pause

_MOST_DELAYS = 8

has_workers = False


def provoke(seconds: float) -> None:
    """The user's new threads get a head start. The first task of its kind, and the first child process, start late."""
    delays = itertools.count()

    def delay() -> None:
        global has_workers
        has_workers = True
        if next(delays) < _MOST_DELAYS:
            pause(seconds)

    def start_thread(original: Callable[..., None], thread: Any) -> None:
        original(thread)
        if users_call():
            delay()

    def start_process(original: Callable[..., None], process: Any) -> None:
        global has_workers
        has_workers = True
        original(process)

    def begin_process(original: Callable[..., Any], process: Any, /, *args: Any, **kwargs: Any) -> Any:
        if process._identity[-1:] == (1,):
            delay()
        return original(process, *args, **kwargs)

    def wrap_processes(module: Any) -> None:
        wrap_method(module.BaseProcess, "start", start_process)
        wrap_method(module.BaseProcess, "_bootstrap", begin_process)

    when_imported("threading", lambda module: wrap_method(module.Thread, "start", start_thread))
    when_imported("multiprocessing.process", wrap_processes)
    tasks.install()
    tasks.on_start.append(lambda task: delay() if task.name.endswith("#1") else None)
