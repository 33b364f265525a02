"""Runs the real program in a folder."""

import json
import os
import subprocess
import sys
import textwrap
import time

SAMEBITS = [sys.executable, "-m", "samebits"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
LOCATE = ["--max-launches", "4"]  # enough to find the line, without the search for the cause

# It has no optimizer, whose first use makes torch import for another second.
LOOP = """
import torch
torch.manual_seed(0)
weight = torch.randn(3, requires_grad=True)
def train(steps, scale=1.0):
    for _ in range(steps):
        (weight * torch.randn(3) * scale).square().sum().backward()
        weight.data -= 0.1 * weight.grad
        weight.grad = None
"""


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(textwrap.dedent(part).lstrip("\n") for part in parts))
    return path


def samebits(folder, *arguments, **variables):
    environment = {**os.environ, "SAMEBITS_DEBUG": "1", **variables}
    command = [*SAMEBITS, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    assert 'samebits/cli/main.py", line' not in result.stderr, result.stderr
    return result


def check(folder, *command, options=(), **variables):
    """The JSON report, having made sure that the exit status goes with it."""
    result = samebits(
        folder, "check", "--json", *options, "--", *(command or [sys.executable, "train.py"]), **variables
    )
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == {"same": 0, "different": 1, "inconclusive": 3}[report["verdict"]]
    return report


def start_check(folder, *command, options=(), **variables):
    arguments = [*SAMEBITS, "check", "--json", *options, "--", *map(str, command)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(arguments, cwd=folder, env={**os.environ, **variables}, **pipes)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def snapshot(folder):
    """Everything in a folder but the store: content or target, mode and modification time."""
    found = {}
    for path in folder.rglob("*"):
        if ".samebits" not in path.parts:
            status = path.lstat()
            if path.is_symlink():
                found[path] = os.readlink(path)
            else:
                found[path] = (
                    status.st_mode if path.is_dir() else (path.read_bytes(), status.st_mode, status.st_mtime_ns)
                )
    return found
