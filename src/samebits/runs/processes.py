"""Holds on to the processes of a job, so that none of them outlives it."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterable

import psutil

# These must get the chance to end their work elsewhere. Everything else is killed outright, since a script's
# own handler might upload a model or requeue a job.
REMOTE_LAUNCHERS = frozenset({"srun", "mpirun", "mpiexec", "orterun", "prterun", "pdsh", "ssh", "docker", "podman"})

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Orphans and daemons stay descendants of this process."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_parents_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def descendants() -> list[psutil.Process]:
    """Parents come first. Killed in this order, no shell goes on to its next command, and no worker is restarted."""
    return psutil.Process().children(recursive=True)


def end_processes(processes: Iterable[psutil.Process], asked: set[psutil.Process], is_overdue: bool) -> None:
    """Until it `is_overdue`, a remote launcher is only asked to end, once, and is then added to `asked`."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name() not in REMOTE_LAUNCHERS or is_overdue:
                process.kill()
            elif process not in asked:
                asked.add(process)
                process.terminate()
