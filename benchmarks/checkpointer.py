"""The Checkpointer beside PyTorch's own ways, on a GPT with AdamW. Arguments: MiB of state, and layers.

Without arguments, it measures each of SIZES in a process of its own. It writes under the working directory. Linux only.
"""

import functools
import itertools
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from timing import ratio, row, take_turns, timed
from torch.nn import functional
from trainee import GPT

import samebits

SIZES = [(1024, 12), (400, 12), (4096, 12), (1024, 2), (1024, 208)]
ROUNDS = 7
STEPS_PER_CHECKPOINT = 4


class Job:
    def __init__(self, mib, layers):
        width = 4 * round((mib * 2**20 / (144 * layers)) ** 0.5 / 4)  # a layer has 12 * width**2 weights of 12 bytes
        self.model = GPT(words=65, width=width, layers=layers, heads=4, length=64)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.steps = itertools.count(1)
        self.train()
        self.tensors = [*self.model.parameters(), *(t for s in self.optimizer.state.values() for t in s.values())]
        self.size = sum(tensor.nbytes for tensor in self.tensors)

    def train(self, steps=1):
        for _ in range(steps):
            tokens = torch.randint(65, (1, 65))
            functional.cross_entropy(self.model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def checkpointer(self, folder, **options):
        """Each save but the first also deletes a checkpoint, as in a long run."""
        return samebits.Checkpointer(folder, self.state, keep=1, **options)


def compare(measure, seconds, ours, peer, target=""):
    medians = " against ".join(f"{1000 * statistics.median(seconds[name]):,.1f}" for name in (ours, peer))
    row(f"{measure}: {medians} ms", ratio(seconds[ours], seconds[peer]), target)


def resident(field):
    return int(next(line for line in Path("/proc/self/status").read_text().splitlines() if field in line).split()[1])


def measure_memory(job):
    """Saves follow one another faster than the disk can take them."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    with job.checkpointer("burst") as checkpoints:
        first = timed(checkpoints.save, 0)
        for step in range(1, 5):
            checkpoints.save(step)
    row("Extra memory, in copies", f"{1024 * (resident('VmHWM') - before) / job.size:.2f}", "at most 2")
    row("Stall of the first save, which allocates", f"{1000 * first:,.0f} ms")


def measure_default(job):
    warm = mmap.mmap(-1, job.size + -job.size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    warm.madvise(mmap.MADV_HUGEPAGE)
    sources = [tensor.detach().view(-1) for tensor in job.tensors]
    targets = torch.frombuffer(warm, dtype=torch.float32)[: job.size // 4].split(list(map(len, sources)))

    def copy():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def write(flags=0):
        descriptor, view = os.open("raw", os.O_WRONLY | os.O_CREAT | flags), memoryview(warm)
        while view:
            view = view[os.write(descriptor, view) :]
        os.fsync(descriptor)
        os.close(descriptor)

    def raw(flags):
        seconds = timed(write, flags)
        os.unlink("raw")
        return seconds

    def save():
        seconds = timed(checkpoints.save, next(job.steps))
        stalls.append(seconds)
        return seconds + timed(checkpoints.wait)

    stalls = []
    contenders = {"ours": save, "copy": lambda: timed(copy), "raw": lambda: raw(0), "direct": lambda: raw(os.O_DIRECT)}
    with job.checkpointer("default") as checkpoints:
        seconds = take_turns(contenders, ROUNDS)
    compare("Stall / warm copy", seconds | {"ours": stalls[-ROUNDS:]}, "ours", "copy", "at most 1.3x")
    compare("Durable / write and fsync", seconds, "ours", "raw", "at most 1.2x")
    compare("Durable / the same with O_DIRECT", seconds, "ours", "direct")


def measure_lazy(job):
    """The Checkpointer's hook, which may hold back the step, runs between two that read the clock."""

    def ours():
        seconds = timed(checkpoints.save, next(job.steps))
        job.train()
        checkpoints.wait()
        return seconds + clock[-1] - clock[-2]

    def asynchronous():
        shutil.rmtree("stock", ignore_errors=True)
        start = time.perf_counter()
        future = dcp.async_save(job.state, checkpoint_id="stock")
        seconds = time.perf_counter() - start
        future.result()
        return seconds

    def blocking():
        shutil.rmtree("stock", ignore_errors=True)
        return timed(dcp.save, job.state, checkpoint_id="stock")

    def clock_hook():
        return job.optimizer.register_step_pre_hook(lambda *_: clock.append(time.perf_counter()))

    clock = []
    with clock_hook(), job.checkpointer("lazy", lazy=True) as checkpoints, clock_hook():
        seconds = take_turns({"ours": ours, "async": asynchronous, "save": blocking}, ROUNDS)
    compare("dcp.async_save / lazy stall", seconds, "async", "ours", "at least 10x")
    compare("dcp.save / lazy stall", seconds, "save", "ours", "at least 50x")


def measure_restore(job):
    """From the folders that measure_lazy has left, each time with a new Checkpointer and so without warm buffers.

    A save by DCP leaves its files in the page cache, and ours does not.
    """

    def restore():
        with job.checkpointer("lazy") as checkpoints:
            assert checkpoints.restore()

    def load_stock():
        dcp.load(job.state, checkpoint_id="stock")

    def load(folder, work, is_cached):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            with open(path, "rb") as file:
                while is_cached and file.read(1 << 20):
                    pass
                if not is_cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(work)

    contenders = {}
    for is_cached in (False, True):
        contenders["ours", is_cached] = functools.partial(load, "lazy", restore, is_cached)
        contenders["dcp", is_cached] = functools.partial(load, "stock", load_stock, is_cached)
    seconds = take_turns(contenders, ROUNDS, 1)
    compare("dcp.load / restore, both cached", seconds, ("dcp", True), ("ours", True), "at least 3x")
    compare("dcp.load / restore, neither cached", seconds, ("dcp", False), ("ours", False), "at least 3x")
    compare("dcp.load / restore, as saved", seconds, ("dcp", True), ("ours", False), "at least 3x")


def measure_loop(job):
    """All that a loop loses to one checkpoint: the time of some steps with it, less that of as many without."""

    def loop(save):
        finish = save()
        job.train(STEPS_PER_CHECKPOINT)
        finish()

    def ours(checkpoints):
        checkpoints.save(next(job.steps))
        return checkpoints.wait

    def stock(save):
        shutil.rmtree("stock", ignore_errors=True)
        return getattr(save(job.state, checkpoint_id="stock"), "result", lambda: None)

    with job.checkpointer("default") as default, job.checkpointer("lazy", lazy=True) as lazy:
        ways = {
            "nothing": lambda: lambda: None,
            "the default": lambda: ours(default),
            "lazy=True": lambda: ours(lazy),
            "dcp.async_save": lambda: stock(dcp.async_save),
            "dcp.save": lambda: stock(dcp.save),
        }
        seconds = take_turns({name: lambda way=way: timed(loop, way) for name, way in ways.items()}, 2 * ROUNDS + 1, 1)
    bare = seconds.pop("nothing")
    row("A step", f"{1000 * statistics.median(bare) / STEPS_PER_CHECKPOINT:,.0f} ms")
    for name, times in seconds.items():
        low, median, high = statistics.quantiles([1000 * (a - b) for a, b in zip(times, bare, strict=True)], n=4)
        row(f"The loop loses, with {name}", f"{median:,.0f} ms ({low:,.0f} to {high:,.0f})")


def main(mib, layers):
    warnings.filterwarnings("ignore", "torch.distributed is")
    job = Job(mib, layers)
    print(f"\n{job.size / 2**20:,.0f} MiB in {len(job.tensors):,} tensors")
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder:
        os.chdir(folder)
        for measure in (measure_memory, measure_default, measure_lazy, measure_restore):
            measure(job)
        if mib <= 1024 and layers <= 12:  # beyond, its 400 steps and saves take longer than all the rest
            measure_loop(job)


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*map(int, sys.argv[1:]))
    else:
        for size in SIZES:
            subprocess.run([sys.executable, __file__, *map(str, size)], check=True)
