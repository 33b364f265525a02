"""Runs a function of checkpoint/save_with_frameworks.py in a process that has its libraries loaded already."""

import os
import runpy
import sys
from pathlib import Path

from forked import _CONTEXT

SCRIPT = str(Path(__file__).parent / "checkpoint" / "save_with_frameworks.py")


def _save(function, folder):
    os.chdir(folder)
    sys.argv[1:] = folder, function
    runpy.run_path(SCRIPT, run_name="__main__")


def save_in_fork(function, folder):
    process = _CONTEXT.Process(target=_save, args=(function, str(folder)))
    process.start()
    process.join()
    assert process.exitcode == 0
