"""`samebits diff` of two checkpoints of 1 GiB, beside torch.load and torch.equal. Both include starting Python."""

import os
import subprocess
import sys
import tempfile

from timing import interleave, ratio, row

SAVE = """
import torch, torch.distributed.checkpoint as dcp
state = {str(number): torch.rand(4096, 4096) for number in range(16)}
torch.save(state, "first")
torch.save(state, "equal")
dcp.save(state, checkpoint_id="folder")
for tensor in state.values():
    tensor.view(torch.int32).add_(1)
torch.save(state, "other")
"""
LOAD = """
import sys, torch
first, second = map(torch.load, sys.argv[1:])
print([torch.equal(first[name], second[name]) for name in first])
"""
PAIRS = {"equal": "equal files", "folder": "a file and an equal DCP folder", "other": "files that differ everywhere"}


def peak_mib(folder, *arguments):
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        peak_mib(folder, "-W", "ignore", "-c", SAVE)
        commands = {name: ("-m", "samebits", "diff", "first", name) for name in PAIRS}
        commands["load"] = ("-c", LOAD, "first", "equal")
        peaks = {}
        contenders = {name: lambda n=name: peaks.update({n: peak_mib(folder, *commands[n])}) for name in commands}
        seconds = interleave(contenders, rounds=3, warm_up=0)
    for name, label in PAIRS.items():
        row(f"diff of {label}: time", ratio(seconds[name], seconds["load"]))
        row("  peak memory", f"{peaks[name]} MiB against {peaks['load']} MiB")
