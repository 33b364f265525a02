"""Runs a function of checkpoint/save_with_frameworks.py in a process that has its libraries loaded already."""

import os
import runpy
import sys
from pathlib import Path

from forked import exit_code

SCRIPT = str(Path(__file__).parents[1] / "checkpoint" / "save_with_frameworks.py")


def _save(function, folder):
    os.chdir(folder)
    sys.argv[1:] = folder, function
    runpy.run_path(SCRIPT, run_name="__main__")


def save_in_fork(function, folder):
    assert exit_code(_save, function, str(folder)) == 0
