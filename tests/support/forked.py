"""Runs a script under the probe in a process forked from one that has imported torch, which saves seconds."""

import multiprocessing
import os
import runpy
import sys
import textwrap
from pathlib import Path

from samebits.model.plan import Plan
from samebits.model.runs import Ending, Run
from samebits.runs.reading import read_record

CONTEXT = multiprocessing.get_context("forkserver")
# What the jobs would each import anew, which takes longer than most of them run. Importing installs no hook.
_OURS = ["probe.hooks", "probe.start", "probe.work", "probe.signing.signature"]
_OURS += ["probe.sources.watch", "probe.resume.watch", "probe.replicas.watch"]
_OURS += ["check.session", "cli.main", "checkpoint.checkpointer", "parallel.data_parallel"]
_LIBRARIES = ["waiting_threads", "torch", "torch._dynamo", "pytest"]
CONTEXT.set_forkserver_preload([*_LIBRARIES, *(f"samebits.{name}" for name in _OURS)])

PRELUDE = "import torch; from torch import nn; torch.manual_seed(0)\n"


def write_program(path, source):
    """Its first line is line 2."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
    return path


def new_plan(folder, steps=1000, command=(), **fields):
    """For the next run in this folder."""
    run = folder / f"run-{len(list(folder.glob('run-*')))}"
    plan = Plan(command, str(folder), str(folder), str(run), steps, **fields)
    os.makedirs(plan.records)
    return plan


def exit_code(target, *arguments):
    """Of a forked process that makes this call."""
    process = CONTEXT.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode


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
    script, plan = write_program(folder / "train.py", source), new_plan(folder, window=window)
    assert exit_code(_run, str(script), plan if probed else None, variables) == 0
    records = [read_record(str(path)) for path in Path(plan.records).glob("*.record")]
    assert not any(record.errors for record in records), records[0].errors
    if whole:
        return Run(Path(plan.folder).name, plan, Ending.EXITED, 0, tuple(records))
    return records[0] if records else None


def line_of(source, marker="# here"):
    lines = textwrap.dedent(source).lstrip("\n").splitlines()
    return 2 + next(number for number, line in enumerate(lines) if marker in line)
