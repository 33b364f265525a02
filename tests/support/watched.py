"""Writes a small job with a fault of the test's choosing, and watches it."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from command_line import SAMEBITS, wait_until

SCRIPT = """\
import ctypes, os, signal, sys, time
import torch, torch.distributed as dist
from torch import nn
import samebits

torch.set_num_threads(1)
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo", os.environ.get("INIT"), rank=rank, world_size=world)

def once(name="fault"):
    try:
        return open(f"once-{{name}}", "x").close() is None and "healthy" not in sys.argv
    except FileExistsError:
        return False

def flip(tensor):
    ctypes.c_uint32.from_address(tensor.data_ptr()).value ^= 1 << 20

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
state = {{"net": net, "optimizer": optimizer, "schedule": schedule}}
{setup}
def loss_of(x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()

for step in range(done + 1, {steps} + 1):
    optimizer.zero_grad()
{before}
{passes}
    optimizer.step()
    schedule.step()
{after}
{save}
{end}
if rank == 0:
    os.write(1, f"final {{samebits.fingerprint([net.state_dict(), optimizer.state_dict()])}}\\n".encode())
if world > 1:
    dist.barrier()
    time.sleep(0.05)  # gloo may abort at exit while a peer still reads
    dist.destroy_process_group()
"""
WRAP = "model = nn.parallel.DistributedDataParallel(net) if world > 1 else net\ntorch.manual_seed(rank)\n"
RESTORE = "checkpoints = samebits.Checkpointer('checkpoints', state, {options})\ndone = checkpoints.restore()\n"
PARTS = {
    "setup": WRAP + RESTORE.format(options=""),
    "passes": "loss_of(torch.randn(16, 8)).backward()",
    "save": "if step % 5 == 0:\n    checkpoints.save(step)",
    "end": "checkpoints.close()",
}
INVARIANT = {
    "setup": "model = net\n"
    + RESTORE.format(options="keep=1")
    + "parallel = samebits.InvariantDataParallel(net, microbatches=6, audit_every=8)",
    "passes": "for index in parallel.microbatches(step - 1):\n    loss_of(torch.randn(4, 8)).backward()",
}
# With two ranks, the order of DDP's buckets does not matter to a sum.
OWN_SAVES = {
    "setup": WRAP
    + """\
done = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    done = saved.pop("done")
    for name, value in saved.items():
        state[name].load_state_dict(value)""",
    "passes": "torch.manual_seed(100 * step + rank)\n" + PARTS["passes"],
    "save": """\
if step % 5 == 0 and rank == 0:
    torch.save({"done": step, **{name: part.state_dict() for name, part in state.items()}}, "last.pt")""",
    "end": "",
}


def write_job(folder, base=(), steps=20, **given):
    parts = {"before": "", "after": "", **PARTS, **dict(base)}
    parts |= {name: textwrap.dedent(text).strip() for name, text in given.items()}
    for name in ("before", "passes", "after", "save"):
        parts[name] = textwrap.indent(parts[name], "    ")
    Path(folder, "train.py").write_text(SCRIPT.format(steps=steps, **parts))


def line_with(folder, text):
    return next(n for n, line in enumerate(Path(folder, "train.py").read_text().splitlines(), 1) if text in line)


@dataclass
class Watched:
    status: int
    report: dict
    output: str

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def blame(self):
        return [(finding["cause"], finding["ranks"], finding["step"]) for finding in self.findings]

    @property
    def proofs(self):
        return [finding["replayed"] and finding["replayed"]["summary"] for finding in self.findings]

    @property
    def final(self):
        return final_in(self.output)


def final_in(output):
    return [line.rpartition("final ")[2] for line in output.splitlines() if "final " in line][-1]


def start_watch(folder, command, *options, log="watch.log", prefix=(), **variables):
    words = [*prefix, *SAMEBITS, "watch", "--json", *map(str, options), "--", *map(str, command)]
    with open(Path(folder, log), "w") as output:
        environment = {**os.environ, "SAMEBITS_DEBUG": "1", **variables}
        process = subprocess.Popen(words, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=output, text=True)
    process.log = Path(folder, log)
    return process


def finish(process):
    try:
        printed = process.communicate(timeout=200)[0]
    finally:
        process.kill()
    output = process.log.read_text()
    assert printed and "the probe has stopped" not in output, output
    report = json.loads(printed)
    assert report["job"]["status"] == process.returncode
    return Watched(process.returncode, report, output)


def watch(folder, command, *options, **variables):
    return finish(start_watch(folder, command, *options, **variables))


def undisturbed(folder, command):
    """The final fingerprint of the same script without a fault and without samebits, in another folder."""
    (other := Path(folder, "undisturbed")).mkdir()
    (other / "train.py").write_text(Path(folder, "train.py").read_text())
    return final_in(subprocess.run([*command, "healthy"], cwd=other, capture_output=True, text=True, check=True).stdout)


def events_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def await_file(path):
    wait_until(Path(path).exists)


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]
