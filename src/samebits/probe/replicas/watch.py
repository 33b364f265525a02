"""Notes which tensors the ranks are meant to share, and fingerprints them at each moment of a step.

Several moments, because what comes between two of them tells a missing all-reduce from clipping or a flipped bit.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.optim import Optimizer

from ...intercept.callers import framework, users_lines
from ...model.records import Frame, encode_json
from ...model.sharing import GRADIENT, SETTINGS, VALUE, At, Moment, Reduction, mark_name
from ...model.traces import INITIAL
from ..modules import Census
from ..observing import after_method, follow
from ..recorder import fingerprints_of
from ..state import gradients_of, graph_leaves, weights_of
from ..steps import StepDetector
from .holdings import Holdings, Part, settings_in
from .line_watch import LineWatch
from .traffic import Traffic
from .wrappers import Wrappers

_WATCH_ALL_UP_TO = 1 << 20  # elements, which are read after each line of the user's


def install(detector: StepDetector) -> None:
    sharing = _Sharing(detector)
    follow(detector, "before_backward", sharing.before_backward)
    follow(detector, "after_backward", sharing.after_backward)
    follow(detector, "before_update", sharing.before_update)
    detector.on_step.append(sharing.end_step)


class _Sharing:
    def __init__(self, detector: StepDetector) -> None:
        self._detector, writer, window = detector, detector.writer, detector.plan.window
        self._holdings, self._wrappers, self._traffic = Holdings(writer), Wrappers(writer), Traffic(writer)
        self._serials = itertools.count()
        # A traced run's samples are the name and the part of the tensor at which the ranks parted.
        self._watched_name, self._watched_part = window.samples if window and window.samples else ("", "")
        self._watched_tensors: list[torch.Tensor] = []
        self._line_watch = LineWatch(writer, self._look)
        if self._watched_part == SETTINGS and window and window.first == 0:
            after_method(writer, Optimizer, "__init__", lambda *_: self._line_watch.start())
        self._begin_step()

    def _begin_step(self) -> None:
        self._has_started = self._is_ready = False
        self._optimizer: Optimizer | None = None
        self._leaves: list[torch.Tensor] = []  # of a loop without an optimizer
        self._updated: set[int] = set()

    def before_backward(self, outputs: tuple[Any, ...], _accumulates: bool) -> None:
        if not self._holdings.optimizers:
            self._leaves = graph_leaves(outputs)
        if not self._has_started:
            self._has_started = True
            for leaf in self._leaves:
                self._holdings.number_of(leaf)
            self._note(At.START, self._holdings.values())

    def after_backward(self, _inputs: object, _gradients: object) -> None:
        weights = self._leaves or [w for optimizer in self._holdings.optimizers for w in weights_of(optimizer)]
        self._note(At.PASS, self._gradients(weights), forwards=self._wrappers.take_forwards())
        self._wrappers.await_forward()

    def before_update(self, optimizer: Optimizer, has_closure: bool, _frame: object) -> None:
        if self._optimizer is None:  # else it is an optimizer within another
            self._optimizer, self._is_ready = optimizer, not has_closure
            if self._is_ready:
                self._note(At.READY, [*self._holdings.values(), *self._trained_gradients(weights_of(optimizer))])

    def end_step(self, number: int, census: Census) -> None:
        optimizer = self._optimizer
        weights = weights_of(optimizer) if optimizer else [weight for _, weight in census.weights]
        gradients = [] if self._is_ready else self._trained_gradients(weights)
        if optimizer is None:
            self._updated |= {id(weight) for weight in weights if weight.requires_grad}
        held = self._holdings.describe(census, self._wrappers.wrappings(), self._updated)
        groups = self._holdings.groups_of(optimizer) if optimizer else ()
        self._note(At.DONE, [*self._holdings.values(), *gradients], number, held=held, groups=groups)
        self._begin_step()

    def _gradients(self, weights: Iterable[torch.Tensor]) -> list[Part]:
        number_of = self._holdings.number_of
        return [(number_of(weight), GRADIENT, grad) for weight, grad in gradients_of(weights) if grad is not None]

    def _trained_gradients(self, weights: list[torch.Tensor]) -> list[Part]:
        self._updated |= {id(weight) for weight, grad in gradients_of(weights) if grad is not None}
        return self._gradients(weights)

    def _note(self, at: At, parts: list[Part], step: int | None = None, **details: Any) -> None:
        step = step or self._detector.steps_done + 1
        values = fingerprints_of(value for _, _, value in parts)
        fingerprints = defaultdict(list)
        for (number, part, _), value in zip(parts, values, strict=True):
            fingerprints[part].append((number, value))
        moment = Moment(at, step, next(self._serials), users_lines(), dict(fingerprints), **details)
        if at is At.PASS:
            moment = replace(moment, framework=framework())
        else:
            moment = replace(moment, reductions=self._reductions(parts), exchanges=self._traffic.take_exchanges())
        if self._watched_name:
            moment = self._traced(moment, parts)
        self._detector.writer.write(encode_json(Frame.SHARING, asdict(moment)))

    def _reductions(self, parts: list[Part]) -> tuple[Reduction, ...]:
        found = [
            Reduction(number, part, *reduced)
            for number, part, value in parts
            if part in (VALUE, GRADIENT)
            for reduced in self._traffic.reductions_of(value)
        ]
        self._traffic.forget_reductions()
        return tuple(found)

    # In a traced run

    def _traced(self, moment: Moment, parts: list[Part]) -> Moment:
        """Leave the moment in the trace, as the one kind of mark whose bits are read."""
        if moment.held:
            named = dict(self._holdings.named())
            is_small = sum(math.prod(held.shape) for held in moment.held) <= _WATCH_ALL_UP_TO and moment.step == 1
            self._watched_tensors = [tensor for name, tensor in named.items() if is_small or name == self._watched_name]
        tracer = self._detector.tracer
        if tracer is None or not tracer.active:
            return moment
        tracer.mark(INITIAL, [(mark_name(moment.serial, number, part), value) for number, part, value in parts])
        tracer.flush()
        self._line_watch.start()
        return replace(moment, changes=self._line_watch.take_changes())

    def _look(self) -> int:
        holdings, weights = self._holdings, self._watched_tensors
        if self._watched_part == SETTINGS:
            groups = (group for optimizer in holdings.optimizers for group in optimizer.param_groups)
            return fingerprints_of([[settings_in(group) for group in groups]])[0]
        parts = [
            *((0, VALUE, weight) for weight in weights),
            *self._gradients(weights),
            *(part for optimizer in holdings.optimizers for part in holdings.state_of(optimizer, weights)),
        ]
        return fingerprints_of([[value for _, part, value in parts if part == self._watched_part]])[0]
