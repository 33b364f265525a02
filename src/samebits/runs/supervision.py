"""Decides when a run is over: done, ended, stuck, or of no use."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from ..journal.log import Log
from ..model.records import Record, world_size_of
from ..model.runs import Ending
from .checkpointing import BackgroundSaves
from .job import Job, is_local
from .processes import REMOTE_LAUNCHERS

DEFAULT_TIMEOUT_SECONDS = 600
IDLE_SECONDS = 60

_LAGGARD_SECONDS = 20
_BACKGROUND_START_SECONDS = 5
_LOOK_SECONDS = 1
# Less than these, since the last sign of work, is a launcher that only polls.
_BUSY_CPU_SHARE, _BUSY_CPU_SECONDS, _BUSY_BYTES = 0.03, 0.2, 128 << 10


@dataclass(frozen=True)
class Patience:
    timeout: float = DEFAULT_TIMEOUT_SECONDS  # without a step
    idle: float = IDLE_SECONDS  # without any sign of work


class Supervisor:
    def __init__(self, job: Job, patience: Patience) -> None:
        self._job, self._patience = job, patience
        self._steps = 0
        self._last_step = self._last_activity = self._last_look = time.monotonic()
        self._work = (0.0, 0)
        self._unprobed_looks = 0
        self._exited = 0.0
        resume = job.plan.resume
        self._saves = BackgroundSaves() if resume is not None and resume.stops and resume.background else None

    @property
    def waited(self) -> float:
        return time.monotonic() - self._last_step

    def ending(self, records: Sequence[Record]) -> Ending | None:
        """None while the run should go on."""
        now = time.monotonic()
        if (steps := sum(len(record.steps) for record in records)) != self._steps:
            self._steps, self._last_step, self._last_activity = steps, now, now
        if any(record.errors for record in records):
            return Ending.PROBE_FAILED
        if self._has_exited(records):
            return Ending.EXITED
        if self._is_done(records) and (self._saves is None or self._saves.are_over(records)):
            return Ending.STOPPED
        if now - self._last_look > _LOOK_SECONDS:
            self._last_look = now
            self._look(records)
            usage = shutil.disk_usage(self._job.plan.store)
            if usage.total and not usage.free:  # the probe cannot even record its failure
                return Ending.PROBE_FAILED
        if self._unprobed_looks > 1:
            return Ending.UNPROBED
        if now - self._last_activity > self._patience.idle:
            return Ending.EXITED if self._exited else Ending.IDLE
        return Ending.TIMED_OUT if self.waited > self._patience.timeout else None

    def on_their_way(self, records: Sequence[Record]) -> list[Record]:
        """Trainers that have steps left to do, and may still do them."""
        behind = [r for r in records if r.trainer and r.last_step < self._job.plan.steps and r.exit is None]
        alive = self._job.process_ids() if behind else set()
        return [r for r in behind if not is_local(r) or (r.process is not None and r.process.pid in alive)]

    def _has_exited(self, records: Sequence[Record]) -> bool:
        status = self._job.news.get("status")
        if status is None:
            return not self._job.has_keeper
        if status != 0:
            return True
        # A script may have put the training in the background.
        self._exited = self._exited or time.monotonic()
        alive = self._job.process_ids()
        if time.monotonic() - self._exited < _BACKGROUND_START_SECONDS:
            return not alive
        return not any(r.imports_torch and r.process and r.process.pid in alive for r in records)

    def _is_done(self, records: Sequence[Record]) -> bool:
        done = [record for record in records if record.last_step >= self._job.plan.steps]
        if not done:
            return False
        trainers = [record.trainer for record in records if record.trainer]
        ranks_are_missing = len({t.rank for t in trainers}) < world_size_of(records)
        if self.on_their_way(records):
            return False
        return self.waited > _LAGGARD_SECONDS or not (ranks_are_missing or self._has_silent_sibling(done, records))

    def _has_silent_sibling(self, done: Sequence[Record], records: Sequence[Record]) -> bool:
        """Without a process group, nothing says how many trainers there are. One may be slow to start."""
        ungrouped = {r.process.pid for r in done if r.process and r.trainer and r.trainer.world_size is None}
        stepping = {record.process.pid for record in records if record.process and record.trainer}
        with_torch = {record.process.pid for record in records if record.process and record.imports_torch}
        for trainer in (process for process in self._job.processes() if process.pid in ungrouped):
            with contextlib.suppress(psutil.Error):
                silent = [other for other in psutil.Process(trainer.ppid()).children() if other.pid not in stepping]
                # A forked process has no record until it steps, but has the same command line.
                if any(other.pid in with_torch or other.cmdline() == trainer.cmdline() for other in silent):
                    return True
        return False

    def _look(self, records: Sequence[Record]) -> None:
        processes = self._job.processes()
        cpu, transferred, elsewhere = 0.0, 0, False
        for process in processes:
            with contextlib.suppress(psutil.Error, AttributeError):
                elsewhere |= process.name() in REMOTE_LAUNCHERS
                cpu += sum(process.cpu_times()[:4])
                transferred += sum(process.io_counters()[4:6])
        with contextlib.suppress(OSError):  # the keeper is silent while it copies a large original
            elsewhere |= time.time() - os.stat(Log(self._job.plan.journal).heartbeat).st_mtime > _LOOK_SECONDS
        polling = _BUSY_CPU_SECONDS + _BUSY_CPU_SHARE * (time.monotonic() - self._last_activity)
        if elsewhere or abs(cpu - self._work[0]) > polling or abs(transferred - self._work[1]) > _BUSY_BYTES:
            self._last_activity, self._work = time.monotonic(), (cpu, transferred)
        unprobed = not any(record.imports_torch for record in records) and any(map(_has_loaded_torch, processes))
        self._unprobed_looks = self._unprobed_looks + 1 if unprobed else 0


def _has_loaded_torch(process: psutil.Process) -> bool:
    try:
        with open(f"/proc/{process.pid}/maps", "rb") as maps:
            return b"libtorch_python" in maps.read()
    except OSError:
        return False
