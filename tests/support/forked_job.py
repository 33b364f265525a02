"""Whole checks whose jobs are forked from a process that has imported torch: a launch then takes no seconds."""

import contextlib
import functools
import json
import multiprocessing.forkserver
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import psutil
from forked import CONTEXT
from forked_main import run_job

from samebits.check.request import Request
from samebits.check.session import run_check
from samebits.journal.log import Log
from samebits.report.progress import ErrorStreamProgress
from samebits.runs import launch, supervision
from samebits.runs.job import Job
from samebits.runs.store import Store


class ForkedJob(Job):
    """Without a keeper, the probe guards the files."""

    def __init__(self, plan, environment, locks, main=run_job):
        self.plan, self.news, self._readers, self._output_offset = plan, {}, {}, 0
        self._process = CONTEXT.Process(target=main, args=(plan,))
        self._process.start()

    has_keeper = True

    def listen(self):
        os.utime(Log(self.plan.journal).heartbeat)
        if self._process.exitcode is not None:
            self.news["status"] = self._process.exitcode

    def processes(self):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)] if self._process.is_alive() else []
        return []

    def stop(self):
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()
        os.utime(Log(self.plan.journal).heartbeat)


@contextlib.contextmanager
def preloaded(*modules):
    """Fork from a process that has imported these too. Other tests must not find them loaded."""
    server = multiprocessing.forkserver._forkserver
    before = server._preload_modules
    try:
        server._stop()
        server.set_forkserver_preload([*before, *modules])
        yield
    finally:
        server._stop()
        server.set_forkserver_preload(before)


@contextlib.contextmanager
def forking(main=run_job):
    with (
        mock.patch.object(launch, "Job", functools.partial(ForkedJob, main=main)),
        mock.patch.object(launch.Launcher, "_wait_for_another_second"),
        mock.patch.object(supervision, "_has_loaded_torch", lambda _: False),  # it has, before the probe is in
    ):
        yield


def forked_check(folder, *arguments, script="train.py", steps=20, quiet=True, **fields):
    """The JSON report on `python train.py ARGUMENTS`."""
    request = Request([sys.executable, script, *arguments], steps, 2, **fields)
    with forking():
        report = run_check(request, Store(Path(".samebits"), Path(folder)), ErrorStreamProgress(quiet))
    return json.loads(report.to_json())
