"""Starts the real job: by giving way to it, or as its parent if it must end after some steps."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import psutil

from ..model.errors import UsageError
from ..model.plan import DONE_SUFFIX, EXIT_SECONDS
from ..model.statuses import shell_status
from .processes import adopt_orphans, descendants, signal_on_parents_death

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGXCPU, signal.SIGURG, signal.SIGCONT),
}
_SI_KERNEL = 0x80
_POLL_SECONDS = 0.1
_SIBLING_SECONDS, _LAGGARD_SECONDS = 20, 120


def give_way(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}; check its first line (#!)") from None


def warn_at_end(is_needless: Callable[[], bool], warning: str) -> None:
    """Leave a process behind that outlives this one, and the job that takes its place, only to give a warning."""
    with contextlib.suppress(OSError, AttributeError):
        job = os.pidfd_open(os.getpid())
        if child := os.fork():
            os.close(job)
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():  # so that the job has no child that it does not know of
                os.dup2(job, 0)
                os.close(1)
                os.closerange(3, os.sysconf("SC_OPEN_MAX"))
                while not is_needless():
                    if select.select([0], [], [], 1)[0] and not is_needless():
                        os.write(2, f"{warning}\n".encode(errors="replace"))
                        break
        finally:
            os._exit(0)


def run_until_done(command: Sequence[str], environment: Mapping[str, str], signals: str) -> int | None:
    """The job's wait status, or None if it was ended because its trainers were done."""
    adopt_orphans()
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (job := os.fork()):
        try:
            signal_on_parents_death(signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            give_way(command, environment)
        except UsageError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(2)
    while True:
        arrived = signal.sigtimedwait(awaited, _POLL_SECONDS)
        # What the terminal sends, the job has got itself.
        if arrived is not None and arrived.si_signo in _PASSED_ON and arrived.si_code != _SI_KERNEL:
            os.kill(job, arrived.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == job:
                return ended[1]
        if _is_done(signals):
            _end_descendants()
            return None


def exit_as(status: int) -> NoReturn:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        os.kill(os.getpid(), -code)
    sys.exit(shell_status(code))


def _is_done(signals: str) -> bool:
    try:
        times = {entry.name: entry.stat().st_mtime for entry in os.scandir(signals)}
    except OSError:
        return False
    done = {int(name.removesuffix(DONE_SUFFIX)) for name in times if name.endswith(DONE_SUFFIX)}
    if not done:
        return False
    stepping = {int(name) for name in times if name.isdigit()}
    alive = {process.pid for process in descendants() if _is_running(process)}
    for pid in done - alive:  # another's child, as under srun: without its file, it exits by itself
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(signals, str(pid)))
    if not done & alive:
        return False
    quiet = time.time() - max(times.values())
    if (stepping - done) & alive:
        return quiet > _LAGGARD_SECONDS + EXIT_SECONDS  # then it waits for one that is done
    return quiet > _SIBLING_SECONDS or not any(_has_silent_sibling(pid, stepping) for pid in done & alive)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _has_silent_sibling(pid: int, stepping: set[int]) -> bool:
    """Without a process group, nothing says how many trainers there are. One may be slow to start."""
    with contextlib.suppress(psutil.Error):
        trainer = psutil.Process(pid)
        others = (other for other in psutil.Process(trainer.ppid()).children() if other.pid not in stepping)
        return any(other.name() == trainer.name() and not _is_helper(other) for other in others)
    return False


def _is_helper(process: psutil.Process) -> bool:
    return not _is_running(process) or any("resource_tracker" in word for word in process.cmdline())


def _end_descendants() -> None:
    """All are frozen first, so that no launcher complains of its workers' end, or starts them again."""
    processes: set[psutil.Process] = set()
    while new := [process for process in descendants() if process not in processes]:
        for process in new:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        processes.update(new)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
