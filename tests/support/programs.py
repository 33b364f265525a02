"""Runs whole checks, with each launch of `python SCRIPT ARGS` forked from a process that has imported torch."""

import contextlib
import json
import multiprocessing
import os
import runpy
import sys
from dataclasses import replace
from unittest import mock

from click.testing import CliRunner
from forked import exit_code, new_plan, write_program

from samebits.cli.main import samebits
from samebits.model.runs import Ending, Run
from samebits.runs.launch import Launcher
from samebits.runs.reading import read_record


def _run(plan, environment, variables):
    from samebits.probe import hooks, writer

    leave = os._exit
    writer.park = lambda _plan: leave(0)
    multiprocessing.current_process()._identity = ()
    os.chdir(plan.working_directory)
    os.environ.update(environment)
    script, sys.argv = os.path.abspath(plan.command[1]), list(plan.command[1:])
    sys.path[:0] = [os.path.dirname(os.path.realpath(script)), *environment.get("PYTHONPATH", "").split(os.pathsep)]
    sys.dont_write_bytecode = True
    if "OMP_NUM_THREADS" in environment:  # torch has read it long ago
        sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
    hooks.attach(plan, writer.Writer(plan))
    runpy.run_path(script, variables, "__main__")


def _launch(name, plan, environment, variables):
    status = exit_code(_run, plan, environment, variables)
    paths = sorted(os.path.join(plan.records, name) for name in os.listdir(plan.records) if name.endswith(".record"))
    records = tuple(replace(read_record(path), imports_torch=True) for path in paths)
    return Run(name, plan, Ending.EXITED, status, records)


def run_program(folder, source, *, signs=False, **variables):
    write_program(folder / "train.py", source)
    plan = new_plan(folder, command=("python", "train.py"), signs=signs)
    made = _launch(os.path.basename(plan.folder), plan, {}, variables)
    assert made.status == 0
    return made


class _ForkingLauncher(Launcher):
    """It undoes no writes. The scripts get the number of their launch as LAUNCH."""

    def launch(self, name, steps, variation, window=None, has_shown_enough=None, pins=(), setup=None):
        setup, self._boot_folder = setup or self.setup, "unused"
        plan = self._prepare(name, steps, variation, window, (*self.pins, *pins), setup)
        self.launches += 1
        return _launch(name, plan, {"OMP_NUM_THREADS": "1", **setup.variables}, {"LAUNCH": self.launches})


def check(folder, *options, command=("train.py",)):
    """The JSON report of `samebits check OPTIONS -- python COMMAND`. An error is raised, not printed."""
    arguments = ["check", "--json", "--quiet", *options, "--", sys.executable, *command]
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        stack.enter_context(mock.patch("samebits.check.session.Launcher", _ForkingLauncher))
        result = CliRunner().invoke(samebits, arguments, catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == {"same": 0, "different": 1, "inconclusive": 3}[report["verdict"]]
    return report
