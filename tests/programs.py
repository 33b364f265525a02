"""Runs whole checks, with each launch of `python SCRIPT ARGS` forked from a process that has imported torch."""

import multiprocessing
import os
import runpy
import sys
import textwrap

import forked

from samebits.model.plan import Plan
from samebits.model.runs import Ending, Run
from samebits.runs.reading import read_record


def _run(plan, environment, variables):
    from samebits.probe import hooks, steps, writer

    leave = os._exit
    steps.park = lambda _plan: leave(0)
    multiprocessing.current_process()._identity = ()
    os.chdir(plan.working_directory)
    os.environ.update(environment)
    script, sys.argv = os.path.abspath(plan.command[1]), list(plan.command[1:])
    sys.path[:0] = [os.path.dirname(os.path.realpath(script)), *environment.get("PYTHONPATH", "").split(os.pathsep)]
    sys.dont_write_bytecode = True
    hooks.attach(plan, writer.Writer(plan))
    runpy.run_path(script, variables, "__main__")


def _launch(name, plan, environment, variables):
    process = multiprocessing.get_context("forkserver").Process(target=_run, args=(plan, environment, variables))
    process.start()
    process.join()
    paths = sorted(os.path.join(plan.records, name) for name in os.listdir(plan.records) if name.endswith(".record"))
    return Run(name, plan, Ending.EXITED, process.exitcode, tuple(map(read_record, paths)))


def write_program(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(forked.PRELUDE + textwrap.dedent(source).lstrip("\n"))


def run_program(folder, source, *, signs=False, **variables):
    write_program(folder / "train.py", source)
    run = folder / f"run-{len(list(folder.glob('run-*')))}"
    plan = Plan(("python", "train.py"), str(folder), str(folder), str(run), 1000, signs=signs)
    os.makedirs(plan.records)
    made = _launch(run.name, plan, {}, variables)
    assert made.status == 0
    return made
