"""The probe goes into whatever Python the job has. This tries those on PATH, with the parts that need no torch."""

import ast
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from command_line import write

import samebits

NAMES = [f"{number * 7919 % 101:03}" for number in range(30)]
LISTING = """
import glob, os, pathlib
import samebits
samebits.pin("file-order")
here = pathlib.Path()
paths = [here.iterdir(), here.glob("*"), here.rglob("*")]
print([os.listdir(), glob.glob("*"), next(os.walk("."))[2], *([path.name for path in found] for found in paths)])
"""


@pytest.fixture(params=[f"python3.{minor}" for minor in range(10, 16)])
def python(request):
    if not shutil.which(request.param) or subprocess.run([request.param, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs {request.param}")
    return request.param


def test_a_pin_reaches_modules_that_were_imported_before_it(python, tmp_path):
    for name in NAMES:
        write(tmp_path / name, "")
    environment = {**os.environ, "PYTHONPATH": str(Path(samebits.__file__).parents[1])}
    printed = subprocess.check_output([python, "-c", LISTING], cwd=tmp_path, env=environment, text=True)
    assert ast.literal_eval(printed) == [sorted(NAMES)] * 6
