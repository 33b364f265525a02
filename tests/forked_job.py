"""Whole checks whose jobs are forked from a process that has imported torch: a launch then takes no seconds."""

import contextlib
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import psutil
import torch
from forked import _CONTEXT

from samebits.check.request import Request
from samebits.check.session import run_check
from samebits.intercept import callers
from samebits.journal.log import Log
from samebits.report.progress import ErrorStreamProgress
from samebits.runs import launch, supervision
from samebits.runs.job import Job
from samebits.runs.store import Store


def _main(plan):
    from samebits.probe import hooks
    from samebits.probe.start import start

    os.setsid()
    os.chdir(plan.working_directory)
    log = os.open(plan.output_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["SAMEBITS_DEBUG"] = "1"
    sys.modules["_samebits_probe.probe.hooks"] = hooks
    sys.argv = list(plan.command[1:])
    sys.path.insert(0, plan.working_directory)
    callers.kinds[__file__] = callers.PYTHON
    torch.save = lambda *args, **kwargs: torch.serialization.save(*args, **kwargs)  # which the probe guards
    start(plan.path)
    try:
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)


class ForkedJob(Job):
    """Without a keeper, the probe guards the files."""

    def __init__(self, plan, environment, locks):
        self.plan, self.news, self._readers, self._output_offset = plan, {}, {}, 0
        self._process = _CONTEXT.Process(target=_main, args=(plan,))
        self._process.start()

    has_keeper = True

    def listen(self):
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


def forked_check(folder, *arguments, steps=20, quiet=True, **fields):
    """The JSON report on `python train.py ARGUMENTS`."""
    request = Request([sys.executable, "train.py", *arguments], steps, 2, **fields)
    with (
        mock.patch.object(launch, "Job", ForkedJob),
        mock.patch.object(launch.Launcher, "_wait_for_another_second"),
        mock.patch.object(supervision, "_has_loaded_torch", lambda _: False),  # it has, before the probe is in
    ):
        report = run_check(request, Store(Path(".samebits"), Path(folder)), ErrorStreamProgress(quiet))
    return json.loads(report.to_json())
