"""Checks the replicas guarantee on ranks forked from a process that has torch, which is far cheaper than torchrun."""

import contextlib
import gc
import multiprocessing.connection
import os
import runpy
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from forked import CONTEXT, new_plan

from samebits.check.replicas import check_replicas
from samebits.check.request import Request
from samebits.model.errors import StoppedError
from samebits.model.plan import Variation
from samebits.model.runs import Ending, Run
from samebits.runs.reading import RecordReader

PRELUDE = """\
import copy, ctypes, os, random, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.Generator().manual_seed(rank)
def batch(width=4, source=data): return torch.randn(6, width, generator=source)
def mlp(*more): return nn.Sequential(nn.Linear(4, 4), *more, nn.Tanh(), nn.Linear(4, 4))
"""


def _rank(script, plan, rank, world, launch):
    from samebits.probe import hooks, writer
    from samebits.probe.sources.watch import Watch

    torch = sys.modules["torch"]
    warnings.simplefilter("ignore")
    os.environ.update(SAMEBITS_DEBUG="1")
    own = writer.Writer(plan)
    own.write_frame(writer.Frame.TORCH)
    tracer = hooks.attach(plan, own).tracer
    if tracer is not None:
        Watch(own).join(tracer, torch)
    _as_rank(_run_path, f"{plan.folder}/store", rank, world, script, {"launch": launch})


def _as_rank(work, store, rank, world, *arguments):
    torch = sys.modules["torch"]
    gc.freeze()  # to walk the inherited objects would copy all their pages
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    _kept = work(rank, *arguments)  # until the other ranks are done too
    if torch.distributed.is_initialized():
        with contextlib.suppress(RuntimeError):  # another rank has died, as its own exit code tells
            torch.distributed.barrier()
    os._exit(0)


def _run_path(rank, script, variables):
    return runpy.run_path(script, variables)


def exit_codes(work, world, *arguments):
    """Of `work(rank, *arguments)` on each rank. Once one has failed, the others are killed."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(work, f"{folder}/store", rank, world, *arguments) for rank in range(world)]
        ranks = [CONTEXT.Process(target=_as_rank, args=job) for job in jobs]
        for process in ranks:
            process.start()
        try:
            while not any(codes := [process.exitcode for process in ranks]) and None in codes:
                multiprocessing.connection.wait([p.sentinel for p, c in zip(ranks, codes, strict=True) if c is None])
        finally:
            for process in ranks:
                process.kill(), process.join()
    return [process.exitcode for process in ranks]


def run_ranks(folder, source, world, **variables):
    """Without the probe. The script does its own asserting, and `folder` and `variables` become its globals."""
    script = folder / f"job-{len(list(folder.glob('job-*.py')))}.py"
    script.write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
    assert not any(exit_codes(_run_path, world, str(script), {"folder": folder, **variables}))


class ForkedLauncher:
    """Stands in for the launcher. The script sees the number of its launch as `launch`."""

    def __init__(self, script, world, most_launches):
        self._script, self._world, self._most = script, world, most_launches
        self.launches = 0
        self.progress = SimpleNamespace(say=lambda message: None)

    def variation(self, number):
        return Variation()

    def require_budget(self):
        if self.launches >= self._most:
            raise StoppedError("the limit of launches was reached")

    def launch(self, name, steps, variation, window=None, setup=None):
        self.launches += 1
        plan = new_plan(self._script.parent, steps, window=window, notes_sharing=setup.notes_sharing)
        jobs = [(str(self._script), plan, rank, self._world, self.launches) for rank in range(self._world)]
        ranks = [CONTEXT.Process(target=_rank, args=job) for job in jobs]
        for process in ranks:
            process.start()
        try:
            return self._follow(name, plan, ranks)
        finally:
            for process in ranks:
                process.kill()
                process.join()

    def _follow(self, name, plan, ranks):
        readers = {}
        while True:
            statuses = [process.exitcode for process in ranks]
            paths = map(str, sorted(Path(plan.records).glob("*.record")))
            records = tuple(readers.setdefault(path, RecordReader(path)).update() for path in paths)
            if None not in statuses or any(statuses):
                return Run(name, plan, Ending.EXITED, int(any(statuses)), records)
            if sum(record.last_step >= plan.steps for record in records) == len(ranks):
                return Run(name, plan, Ending.STOPPED, None, records)
            time.sleep(0.05)


def check_ranks(folder, source, world=3, steps=20, most_launches=3, **options):
    """The report, with the script's marked lines: `# here` gives `lines["here"]`."""
    text = PRELUDE + textwrap.dedent(source).lstrip("\n")
    script = folder / "train.py"
    script.write_text(text)
    launcher = ForkedLauncher(script, world, most_launches)
    report = check_replicas(launcher, Request((), steps, 2, guarantee="replicas", **options))
    lines = {line.partition("# ")[2]: number for number, line in enumerate(text.splitlines(), 1)}
    return report, lines


def slow_but(quick, names):
    """All the names as parameters. CI has time for the quick ones."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
