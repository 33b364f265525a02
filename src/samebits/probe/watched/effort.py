"""Measures a rank's own work in a step: its time without the waits for other ranks, and the amount of its data."""

from __future__ import annotations

import contextlib
import os
import resource
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from ...intercept.patching import wrap_method
from ...torch_private import never_compile
from ...torch_private.autograd import call_when_gradients_are_computed
from ...torch_private.ddp import DDP_BROADCAST
from ..state import is_capturing_graph, tensors_in

_MOST_WAITS = 10_000  # in a step. An evaluation may have more, and its step is not measured
_CROWDED_SWITCHES = 50  # a second


class Load(NamedTuple):
    """These are fields of a pulse."""

    work: float = 0.0
    idle: float = 0.0
    data: int = 0
    is_crowded: bool = False


class Effort:
    def __init__(self) -> None:
        self._thread = 0  # that steps; none until a step of several ranks has ended
        self._schedule = ""
        self._on_gpu = False
        self._marks: list[Any] = []  # the step's beginning, then the beginning and the end of each wait
        self._data = self._switches = 0

    def install(self) -> None:
        wrap_method(torch.distributed.Work, "wait", self._around_wait)
        wrap_method(DistributedDataParallel, DDP_BROADCAST, self._around_wait)

    def begin_step(self, on_gpu: bool) -> None:
        if not self._thread:
            self._thread, self._on_gpu = threading.get_ident(), on_gpu
            self._schedule = f"/proc/self/task/{threading.get_native_id()}/schedstat"
        self._marks, self._data, self._switches = [self._mark()], 0, _forced_switches()

    def end_step(self) -> Load:
        if not self._marks or len(self._marks) > _MOST_WAITS or threading.get_ident() != self._thread:
            return Load()
        marks, self._marks = [*self._marks, self._mark()], []
        spans = list(zip(marks[::2], marks[1::2], strict=False))
        if not self._on_gpu:
            work, computing = (sum(end[clock] - start[clock] for start, end in spans) for clock in (0, 1))
            switches, seconds = _forced_switches() - self._switches, marks[-1][0] - marks[0][0]
            is_crowded = torch.get_num_threads() > 1 and switches > _CROWDED_SWITCHES * seconds
            return Load(work, work - computing, self._data, is_crowded)
        marks[-1].synchronize()
        return Load(sum(start.elapsed_time(end) for start, end in spans) / 1000, data=self._data)

    def on_batch(self, batch: object) -> None:
        if self._marks:
            self._data += sum(tensor.numel() for _, tensor in tensors_in(batch))

    def before_backward(self, outputs: tuple[Any, ...]) -> None:
        """DDP waits for its all-reduces in a callback at the end of the pass. Ours is queued earlier, so runs first."""
        if self._is_working():
            call_when_gradients_are_computed(outputs, self._begin_wait)

    def after_backward(self, *_: object) -> None:
        if self._marks and not len(self._marks) % 2:
            self._marks.append(self._mark())

    def _begin_wait(self) -> None:
        if len(self._marks) % 2:
            self._marks.append(self._mark())

    def _is_working(self) -> bool:
        is_open = len(self._marks) % 2 == 1 and len(self._marks) <= _MOST_WAITS
        return is_open and threading.get_ident() == self._thread and not is_capturing_graph()

    def _around_wait(self, wait: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_working():
            return wait(*args, **kwargs)
        self._marks.append(self._mark())
        try:
            return wait(*args, **kwargs)
        finally:
            self._marks.append(self._mark())

    def _mark(self) -> Any:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event
        return time.perf_counter() - self._seconds_without_a_core(), time.thread_time()

    def _seconds_without_a_core(self) -> float:
        """A busy neighbour must not make a rank look slow."""
        with contextlib.suppress(OSError, ValueError, IndexError):
            descriptor = os.open(self._schedule, os.O_RDONLY)
            try:
                return int(os.read(descriptor, 100).split()[1]) / 1e9
            finally:
                os.close(descriptor)
        return 0.0


def _forced_switches() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


never_compile(Effort._around_wait)
