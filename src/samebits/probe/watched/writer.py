"""Connects the parts of the watched probe to the step detector, and sends a pulse for each step."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ... import torch_private
from ...model.plan import RealJob
from ...model.pulses import Blind, Control, Disputed, Restored, Stepped
from ...model.records import Names
from ...torch_private import collectives
from .. import hooks
from ..modules import Census
from ..notes import Notes
from ..observing import after_method, follow
from ..real_job.writer import JobWriter
from ..recorder import rank_and_world_size
from ..supervisor import Clearance, Supervisor
from .digests import Digests
from .drills import Drills
from .effort import Effort
from .line import Line
from .loader_workers import spare_loader_worker
from .preemption import Preemption
from .saves import CheckpointerSave, Saves
from .sentry import Sentry

supervisor: Supervisor | None = None  # the library looks for it here


class WatchWriter(JobWriter, Supervisor):
    def __init__(self, job: RealJob, line: Line) -> None:
        super().__init__(job)
        # A gradient that leaves no mark on weights or optimizer state has no effect, so the small ones will do.
        self.needs_all_gradients = bool(job.record)
        self._line, self._digests, self._effort, self._drills = line, Digests(), Effort(), Drills(line)
        self._saves, self._preemption = Saves(line, self._digests, self._drills.on_storing), Preemption(line)
        self._sentry = Sentry(line, self._on_tick, lambda: self._saves.is_saving)
        self._scalers: Notes[bool] = Notes()
        self._census, self._unaudited = Census(), 0

    def attach(self) -> None:
        global supervisor
        supervisor = self
        self._detector = detector = hooks.attach(self.plan, self)
        detector.on_first_step.append(self._on_step)
        detector.on_step.append(self._on_step)
        detector.on_batch.append(self._effort.on_batch)
        follow(detector, "before_backward", self._before_backward)
        follow(detector, "after_backward", self._effort.after_backward)
        after_method(self, DistributedDataParallel, "__init__", self._digests.on_ddp)
        after_method(self, torch.amp.GradScaler, "__init__", lambda scaler, *_: self._scalers.__setitem__(scaler, True))
        if torch.distributed.is_available():
            self._effort.install()
            after_method(self, torch.distributed.ProcessGroup, collectives.GROUP_SETUP, lambda *_: self._sentry.start())
        self._saves.install()
        torch_private.on_worker_start(spare_loader_worker)
        if self._line.identity is not None and self._line.identity.rank is not None:
            self._sentry.start()

    def _join(self) -> None:
        """From now on, the job fails with this process."""
        known = self._line.identity
        if known is None or not known.is_member or (known.world_size == 1 and torch_private.is_in_group()):
            rank, world_size = rank_and_world_size()
            if known is None or not known.is_member or (world_size or 1) > 1:
                self._line.begin(rank or 0, world_size or 1, is_member=True)
                self._sentry.start()

    def _on_tick(self, control: Control) -> None:
        if torch_private.is_in_group():
            self._join()
        self._preemption.on_tick(control)

    def _before_backward(self, outputs: tuple[Any, ...], _accumulates: bool) -> None:
        self._join()
        self._drills.before_backward(outputs, self._detector.steps_done + 1)
        if self._digests.has_ddp:
            self._effort.before_backward(outputs)

    def write_step(
        self, frames: bytes, number: int, names: Names, fingerprints: list[int], loss: float, threads: int
    ) -> None:
        load = self._effort.end_step()
        super().write_step(frames, number, names, fingerprints, loss, threads)
        self._join()
        assert self._line.identity is not None
        rank, has_company = self._line.identity.rank or 0, self._line.identity.world_size > 1
        pulse = Stepped(number, rank, time.time(), **self._digests.of(names, fingerprints, self._census))
        if not number:
            self._line.send(pulse)
            return
        pulse.work, pulse.idle, pulse.data, pulse.is_crowded = load
        pulse.loss = repr(loss / self._loss_scale()) if self._detector.has_loss else None
        pulse.collectives = collectives.collectives_so_far(None) if has_company and torch_private.is_in_group() else 0
        self._line.send(pulse, is_urgent=number == 1 or self._line.control.stop == "save")
        on_gpu = any(weight.is_cuda for _, weight in self._census.weights[:1])
        self._census, self._saves.step = Census(), number
        self._sentry.note_step()
        self._after_step(number, load.work)
        if has_company and torch_private.is_in_group():
            self._effort.begin_step(on_gpu)

    def _on_step(self, _number: int, census: Census) -> None:
        self._census = census

    def _after_step(self, number: int, work: float) -> None:
        if self._line.control.stop in ("halt", "end"):
            self._line.park()
        self._preemption.after_step(number)
        self._drills.after_step(work)

    def _loss_scale(self) -> float:
        return next((scaler.get_scale() for scaler, _ in self._scalers.items() if scaler.is_enabled()), 1.0) or 1.0

    def fail(self, error: BaseException) -> None:
        if not self.failed:
            self._line.send(Blind(f"{type(error).__name__}: {error}"))
        super().fail(error)

    # What the library tells us

    def restoring(self) -> Collection[str]:
        self._join()
        self._drills.before_restore()
        return self._line.read().distrusted

    def restored(self, checkpointer: Any, step: int, path: str | None, is_in_memory: bool) -> None:
        self._line.send(Restored(step, path and (path if "://" in path else os.path.abspath(path)), is_in_memory))
        self._preemption.on_restore(checkpointer, step)
        self._drills.on_restore(step)

    def saving(self, checkpointer: Any, step: int, is_durable: bool) -> Clearance:
        if self.failed:
            return Clearance()
        self._join()
        self._preemption.on_save(checkpointer, step, is_durable)
        return CheckpointerSave(self._saves, is_durable, self._unaudited)

    def closed(self, checkpointer: Any) -> None:
        self._preemption.on_close(checkpointer)

    def invariant_step(self, weights: Iterable[Any], group: Any, unaudited: int) -> None:
        self._digests.on_invariant(weights, group)
        self._unaudited = unaudited

    def disputed(self, ranks: tuple[int, ...], text: str, doubted: int) -> None:
        self._line.send(Disputed(ranks, text, doubted), is_urgent=True)
