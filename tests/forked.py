"""Runs a script under the probe in a process forked from one that has imported torch, which saves seconds."""

import multiprocessing
import os
import runpy
import sys
import textwrap

from samebits.model.plan import Plan
from samebits.model.runs import Ending, Run
from samebits.runs.reading import read_record

_CONTEXT = multiprocessing.get_context("forkserver")
# What the jobs would each import anew, which takes longer than most of them run. Importing installs no hook.
_OURS = ["probe.hooks", "probe.start", "probe.work", "probe.signing.signature"]
_OURS += ["probe.sources.watch", "probe.resume.watch", "probe.replicas.watch"]
_OURS += ["check.session", "cli.main", "checkpoint.checkpointer", "parallel.data_parallel"]
_LIBRARIES = ["waiting_threads", "torch", "torch._dynamo", "pytest"]
_CONTEXT.set_forkserver_preload([*_LIBRARIES, *(f"samebits.{name}" for name in _OURS)])

PRELUDE = "import torch; from torch import nn; torch.manual_seed(0)\n"


def _run(script, plan, variables):
    if plan is not None:
        from samebits.probe import hooks, writer
        from samebits.probe.sources.watch import Watch

        sys.modules["_samebits_probe.probe.hooks"] = hooks
        own = writer.Writer(plan)
        tracer = hooks.attach(plan, own).tracer
        if plan.window and plan.window.sources:
            multiprocessing.current_process()._identity = ()  # as if it had been started as a command
            Watch(own).join(tracer, sys.modules["torch"])
    runpy.run_path(script, variables)


def run_script(folder, source, *, window=None, probed=True, whole=False, **variables):
    """The script's record, or the `whole` run. `variables` become its globals. Its first line is line 2."""
    script = folder / "train.py"
    script.write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
    run = folder / f"run-{len(list(folder.glob('run-*')))}"
    plan = Plan((), str(folder), str(folder), str(run), 1000, window=window)
    os.makedirs(plan.records)
    process = _CONTEXT.Process(target=_run, args=(str(script), plan if probed else None, variables))
    process.start()
    process.join()
    assert process.exitcode == 0
    records = [read_record(str(path)) for path in (run / "records").glob("*.record")]
    assert not any(record.errors for record in records), records[0].errors
    if whole:
        return Run(run.name, plan, Ending.EXITED, 0, tuple(records))
    return records[0] if records else None


def line_of(source, marker="# here"):
    lines = textwrap.dedent(source).lstrip("\n").splitlines()
    return 2 + next(number for number, line in enumerate(lines) if marker in line)
