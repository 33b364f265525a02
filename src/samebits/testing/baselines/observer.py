"""Follows a training run in this process, and fingerprints each of its steps."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from ... import torch_private
from ...intercept import callers
from ...model.platforms import Platform
from ...model.records import Kind
from ...probe import state
from ...probe.modules import Census
from .snapshot import LOSS, Moment
from .taking import leaves_of, take_state, take_values
from .trained import Trained

__tracebackhide__ = True

Line = tuple[str, int]


class Observer:
    """A step is an optimizer's update, or a call of `mark`."""

    def __init__(self, trained: Trained, sign: Callable[[list[torch.Tensor]], Platform]) -> None:
        self._trained, self._sign = trained, sign
        self.moments = [take_state(Kind.WEIGHT, trained.census().weights)]
        self.lines: dict[int, Line] = {}  # where the user's code ended each step
        self.platform: Platform | None = None
        self.passes = 0
        self._has_begun = self._has_optimizer = self._updated_since_mark = False
        self._update: FrameType | None = None  # of the outermost Optimizer.step in progress
        self._begin_step()

    def _begin_step(self) -> None:
        self._loss: Moment = {}
        self._gradients: Moment = {}
        self._optimizers: list[Optimizer] = []
        self._has_accumulated = False

    def _begin_run(self, census: Census) -> None:
        """The block may have loaded or initialised the weights since it was entered."""
        if not self._has_begun:
            self._has_begun, self.moments[0] = True, take_state(Kind.WEIGHT, census.weights)

    def before_backward(self, outputs: tuple[Any, ...], accumulates: bool) -> None:
        self.passes += 1
        self._begin_run(self._trained.census())
        losses = [output for output in outputs if isinstance(output, torch.Tensor)]
        if losses and (accumulates or not self._has_accumulated):  # else it is a penalty or a diagnostic
            self._loss = take_state(Kind.LOSS, [(LOSS.name, losses[0] if len(losses) == 1 else losses)])
        self._has_accumulated |= accumulates

    def after_backward(self, returned: list[tuple[torch.Tensor, Any]]) -> None:
        if self._optimizers and self._update is None:  # each ran from its weight's gradient hook
            self._end_step()
        elif not self._has_optimizer:  # a loop that updates by hand clears its gradients before it marks the step
            census = self._trained.census()
            pairs = returned or state.gradients_of(weight for _, weight in census.weights)
            self._gradients |= take_state(Kind.GRADIENT, census.named(pairs))

    def before_update(self, optimizer: Optimizer, has_closure: bool, frame: FrameType) -> None:
        if self._update is not None and self._update in callers.stack(frame):
            return  # super().step(), or an optimizer that wraps another
        if not self._has_optimizer:
            self._gradients = {}
            self._has_begun = len(self.moments) > 1  # only now are all the weights known
        self._update, self._has_optimizer = frame, True
        self._begin_run(self._trained.census(state.weights_of(optimizer)))
        if not has_closure:
            self._read_gradients(optimizer)

    def after_update(self, optimizer: Optimizer, frame: FrameType) -> None:
        if frame is self._update:
            self._update = None
            self._optimizers.append(optimizer)
            if not self._gradients:  # a closure computed them
                self._read_gradients(optimizer)
            if not torch_private.in_backward():
                self._end_step()

    def _read_gradients(self, optimizer: Optimizer) -> None:
        named = self._trained.census().named(state.gradients_of(state.weights_of(optimizer)))
        self._gradients |= take_state(Kind.GRADIENT, named)

    def mark(self, given: object = None, loss: object = None) -> None:
        if not self._updated_since_mark:  # else an optimizer has ended this step already
            self._has_begun = True
            self._end_step()
        self._updated_since_mark = False
        if loss is not None:
            self.moments[-1][LOSS] = next(iter(take_values([(LOSS.name, loss)]).values()))
        if given is not None:
            self.moments[-1] |= take_values(leaves_of({"state": given}, ""))

    def _end_step(self) -> None:
        census = self._trained.census()
        if self.platform is None:  # not sooner: the block may choose the threads, the settings and the device
            self.platform = self._sign([weight for _, weight in census.weights])
        kept = [entry for optimizer in self._optimizers for entry in state.optimizer_state(optimizer, census)]
        moment = self._loss | self._gradients | take_state(Kind.WEIGHT, census.weights)
        moment |= take_state(Kind.BUFFER, census.buffers) | take_state(Kind.OPTIMIZER, kept)
        if lines := callers.users_lines():
            self.lines[len(self.moments)] = lines[0]
        self.moments.append(moment)
        self._updated_since_mark = bool(self._optimizers)
        self._begin_step()
