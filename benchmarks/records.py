"""What `samebits run --record` keeps on disk and in memory, and how long `samebits diff` takes beside a plain read.

Arguments choose among `size`, `memory`, `diff` and `growth`. `diff` needs 5 GB in TMPDIR, and `growth` 6 GB.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from timing import row

from samebits.model.recordings import HEADER, StreamEncoder
from samebits.model.records import DECISIVE, Frame, Kind, Process, Trainer
from samebits.runs.recording import read_recording

SAMEBITS = [sys.executable, "-m", "samebits"]
RANKS, ODD_RANK = 1024, 700
TRAINEE = """
import sys, torch
from torch import nn
steps, layers, optimizer, models = sys.argv[1:]
nets = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(int(layers)))) for _ in range(int(models))]
optimizers, whole = [getattr(torch.optim, optimizer)(net.parameters()) for net in nets], nn.Sequential(*nets)
for step in range(1, int(steps) + 1):
    whole.zero_grad()
    whole(torch.randn(3, 4)).square().mean().backward()
    optimizers[step % len(nets)].step()
    if step in (1000, int(steps)):
        print(open("/proc/self/statm").read().split()[1])
"""


def record(path, *arguments):
    """The job's resident pages after step 1,000 and after its last."""
    command = [*SAMEBITS, "run", "--record", path, "--", sys.executable, "-c", TRAINEE, *map(str, arguments)]
    return [int(pages) for pages in subprocess.check_output(command).split()]


def size(folder):
    models = {
        "20 layers, Adam": (20, "Adam", 1),
        "a GAN of 2 x 3 layers, Adam": (3, "Adam", 2),
        "2 layers, Adam": (2, "Adam", 1),
        "2 layers, SGD": (2, "SGD", 1),
    }
    for name, model in models.items():
        record(folder / name, 1000, *model)
        steps = read_recording(folder / name).trainers[0].steps[1:]
        tensors = sum(slot.kind in DECISIVE for step in steps for slot in step.slots)
        each = (folder / name).stat().st_size / tensors
        row(f"Bytes per tensor and step: {name} ({tensors // len(steps)} tensors)", f"{each:.1f}", "at most 10")


def memory(folder):
    early, late = (pages * os.sysconf("SC_PAGE_SIZE") / 2**20 for pages in record(folder / "long", 10**5, 1, "SGD", 2))
    assert read_recording(folder / "long", 1).last_step == 10**5
    row("The job's memory at steps 1,000 and 100,000", f"{early:.1f} and {late:.1f} MiB", "flat")


def write_pair(folder, steps, tensors):
    """Two recordings that part ten steps before their end: first in one rank's loss, and in all ranks' weights."""
    names = ((Kind.LOSS, ("loss",)), (Kind.WEIGHT, tuple(f"layers.{n}.weight" for n in range(tensors - 1))))
    names += ((Kind.BATCH, ("batch",)), (Kind.GENERATOR, ("torch",)))
    encoders = [StreamEncoder() for _ in range(RANKS)]

    def append(file, numbers, differs=False):
        for number in numbers:
            draw = random.Random(number)
            shared = [draw.getrandbits(63) + differs for _ in range(tensors + 1)]
            for rank, encoder in enumerate(encoders):
                loss = number * RANKS + rank + (differs and rank == ODD_RANK)
                file.write(encoder.step(number, names, [loss, *shared], 0.5, 1))

    first, second = folder / "first", folder / "second"
    with first.open("wb") as file:
        for rank, encoder in enumerate(encoders):
            trainer = Trainer(rank, RANKS, (), "2.13", ("cpu",), "avx2", "optimizer", 0, None)
            file.write(HEADER + encoder.json(Frame.PROCESS, asdict(Process("", rank, 0, 0.0, "3.11"))))
            file.write(encoder.json(Frame.TRAINER, asdict(trainer)))
        append(file, range(steps - 10))
    shutil.copy(first, second)
    for path in (first, second):
        with path.open("ab") as file:
            append(file, range(steps - 10, steps + 1), path is second)
            file.writelines(encoder.json(Frame.EXIT, "") for encoder in encoders)
    return first, second


def diff(folder, steps=1000, tensors=300, target="at most 10 s and 500 MiB"):
    pair = write_pair(folder, steps, tensors)
    start = time.perf_counter()
    subprocess.run(["cat", *pair], stdout=subprocess.DEVNULL, check=True)
    floor, start = time.perf_counter() - start, time.perf_counter()
    page = folder / "page.html"
    process = subprocess.Popen([*SAMEBITS, "diff", "--json", "--html", page, *pair], stdout=subprocess.PIPE, cwd=folder)
    (finding,) = json.load(process.stdout)["findings"]
    usage, seconds = os.wait4(process.pid, 0)[2], time.perf_counter() - start
    assert (finding["step"], finding["ranks"]) == (steps - 10, [ODD_RANK])
    label = f"diff of {RANKS:,} ranks x {steps:,} steps x {tensors} tensors"
    row(label, f"{seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB", target)
    row("  its page", f"{page.stat().st_size / 1e6:.2f} MB", "at most 2 MB")
    row("  on processors, in all", f"{usage.ru_utime + usage.ru_stime:.1f} s")
    row(f"  beside cat of the {2 * pair[0].stat().st_size / 1e9:.1f} GB", f"{seconds / floor:.1f}x")


def growth(folder):
    for steps in (1000, 10_000):
        diff(folder, steps, 30, "linear")


if __name__ == "__main__":
    for measure in (size, memory, diff, growth):
        if measure.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch))
