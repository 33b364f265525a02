"""Causes the faults that `--inject` asks for."""

from __future__ import annotations

import os
import signal
import time
from typing import Any

import torch

from ... import torch_private
from ...model.pulses import Drill, Drilled
from ..pausing import pause
from ..state import graph_leaves
from .line import Line

_PATIENCE_SECONDS = 10


class Drills:
    def __init__(self, line: Line) -> None:
        self._line = line
        self._waiting = list(line.read().drills)
        self._offset = 0 if line.control.attempt == 1 else None
        self._slowness = self._added = self._due = 0.0

    def on_restore(self, label: int) -> None:
        self._offset = label

    def before_restore(self) -> None:
        if self._line.control.attempt > 1:
            self._cause("restore", 0)

    def on_storing(self, step: int) -> None:
        self._cause("save", step)

    def before_backward(self, outputs: tuple[Any, ...], step: int) -> None:
        self._cause("step", step, outputs)
        if self._due:
            self._added, self._due = self._due, 0.0
            pause(self._added)

    def after_step(self, work: float) -> None:
        self._due, self._added = self._slowness * max(work - self._added, 0), 0.0
        if self._waiting and self._offset is None:
            self._line.wait_for(lambda control: control.offset is not None, _PATIENCE_SECONDS)
            self._offset = self._line.control.offset or 0

    def _cause(self, during: str, step: int, outputs: tuple[Any, ...] = ()) -> None:
        if not self._waiting or self._line.identity is None:
            return
        rank, reached = self._line.identity.rank, 0 if self._offset is None else self._offset + step
        for drill in [d for d in self._waiting if (d.rank, d.during) == (rank, during) and d.step <= reached]:
            self._waiting.remove(drill)
            self._line.send(Drilled(time.time(), drill))
            self._do(drill, outputs)

    def _do(self, drill: Drill, outputs: tuple[Any, ...]) -> None:
        if drill.fault == "slow":
            self._slowness = drill.by
        elif drill.fault == "flip":
            _flip_a_bit(max(graph_leaves(outputs), key=torch.Tensor.numel))
        elif drill.fault == "hang":
            while True:
                pause(60)
        else:
            os.kill(os.getpid(), signal.SIGKILL if drill.fault == "kill" else signal.SIGSTOP)


def _flip_a_bit(weight: torch.Tensor) -> None:
    """One of the mantissa, high enough that the next update cannot round it away."""
    values = torch_private.local_part(weight.data)
    element = values[(0,) * values.dim()].reshape(1).view(torch.uint8)
    element[max(len(element) - 2, 0)] ^= 0x10
