"""Finds where each step ends, and what to record there.

A step is an optimizer's update. Where there is none, it is a change of the weights between two backward passes.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import Optimizer

from .. import torch_private
from ..fingerprints import native
from ..intercept import tasks
from ..intercept.callers import stack
from ..model.errors import UnsupportedValueError
from ..model.plan import Plan
from ..model.records import Frame, Kind, encode_json
from ..model.traces import INITIAL
from . import state
from .by_hand import HandUpdates
from .modules import Census, Modules, Named
from .recorder import Reading, Recorder, copy_of_loss
from .tracing.tracer import Tracer
from .writer import Writer

_Method = TypeVar("_Method", bound=Callable[..., None])
_SMALL_ELEMENTS = 1 << 16


def _observing(method: _Method) -> _Method:
    """Our work stays invisible to torch, and an error in it ends the observing, not the training."""

    @functools.wraps(method)
    def guarded(self: StepDetector, *args: Any) -> None:
        if self.finished or self.writer.failed or state.is_capturing_graph():
            return
        try:
            with self.lock, torch_private.unobserved():
                self._enter_loop()
                if not self.finished:  # another thread may have made the last step meanwhile
                    method(self, *args)
            if self.tracer is not None:
                self.tracer.follow(self.steps_done)
        except Exception as error:
            self.writer.fail(error)
        if self.finished:
            torch_private.set_module_call_hook(None)
            self.writer.finish()

    torch_private.never_compile(guarded)
    return guarded  # type: ignore[return-value]


@dataclass
class _Loop:
    """Where one training loop stands."""

    by_hand: HandUpdates
    source: str = "backward"
    steps: int = 0
    step_frame: FrameType | None = None  # of the outermost Optimizer.step in progress
    initial: Reading | None = None
    census: Census = field(default_factory=Census)
    next_batch: Reading | None = None
    updated_since_marker: bool = False
    marked_state: list[Reading] = field(default_factory=list)
    usual_passes: int = 0  # the most backward passes that an optimizer's step has had
    # Of the step in progress:
    passes: int = 0
    has_accumulated: bool = False
    batches: list[Reading] = field(default_factory=list)
    losses: list[Reading] = field(default_factory=list)
    loss_value: torch.Tensor | None = None
    gradients: Reading | None = None
    updates_in_backward: list[Optimizer] = field(default_factory=list)


class StepDetector:
    def __init__(self, plan: Plan, writer: Writer, modules: Modules, tracer: Tracer | None) -> None:
        self.plan, self.writer, self.tracer = plan, writer, tracer
        self._modules = modules
        self.owned: set[int] = set()  # the ids of the weights that optimizers have been given
        # Each is called with a step's number and census just before the step is written, unseen by torch.
        self.on_step: list[Callable[[int, Census], None]] = []
        self.on_first_step: list[Callable[[int, Census], None]] = []  # likewise, before the initial weights are
        self.on_batch: list[Callable[[object], None]] = []
        self.reset()

    def reset(self) -> None:
        """Start from nothing, as a forked child must."""
        self.lock = threading.RLock()
        self.steps_done = 0
        self.finished = False
        self._recorder = Recorder(self.plan, self.writer, self.tracer)
        self._program = self._now = _Loop(HandUpdates(self.owned))
        self._begin_step()

    @property
    def has_loss(self) -> bool:
        """Whether the step in progress has a loss that is one number."""
        return self._now.loss_value is not None

    def _enter_loop(self) -> None:
        """Tasks of a thread pool may train side by side, so each has a loop of its own."""
        task = tasks.current()
        if task is not None and task.state is None:
            task.state = _Loop(HandUpdates(self.owned))
        self._now = self._program if task is None else task.state

    def _begin_step(self) -> None:
        now = self._now
        now.passes, now.has_accumulated, now.loss_value, now.gradients = 0, False, None, None
        now.batches, now.losses, now.updates_in_backward = [], [], []
        if now.next_batch is None:
            torch_private.set_module_call_hook(self.module_call_hook)

    def _take_census(self, trained: list[torch.Tensor] | None) -> Census:
        census = self._modules.census(trained)
        if self.tracer is not None:
            self.tracer.module_names = census.module_names
        return census

    # The batch

    def module_call_hook(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        """Fires once for each backward pass, on the outermost module, so that other calls cost nothing."""
        if not torch.compiler.is_compiling() and not state.is_dry_run(args) and not _is_transform(module):
            torch_private.set_module_call_hook(None)
            if torch.is_grad_enabled():
                self._on_batch((args, torch_private.keywords_of_module_call(sys._getframe(1))))

    @_observing
    def _on_batch(self, batch: object) -> None:
        for callback in self.on_batch:
            callback(batch)
        with contextlib.suppress(UnsupportedValueError):  # it is only evidence
            self._now.next_batch = Reading({Kind.BATCH: [("", [tensor for _, tensor in state.tensors_in(batch)])]})

    # Backward passes

    @_observing
    def before_backward(self, outputs: tuple[Any, ...], accumulates: bool) -> None:
        losses = [output for output in outputs if isinstance(output, torch.Tensor)]
        if any(map(torch_private.is_transform_wrapper, losses)):
            return
        if native.KERNEL is not None:  # not sooner: a pool that we started would hang the user's forks
            native.KERNEL.borrow_pool(torch_private.EXTENSION_PATH)
        is_overdue = self._now.passes >= self._now.usual_passes and not self._is_in_update(sys._getframe())
        if self._now.source == "optimizer" and is_overdue:  # the loop may have gone on to update by hand
            self._now.source = "backward"
        if self._now.source == "backward":
            self._look_for_update(self._now.by_hand.weights_among(state.graph_leaves(outputs)))
        self._now.passes += 1
        if not accumulates and (self._now.has_accumulated or self._now.source == "optimizer"):
            return  # a penalty or a diagnostic: its output is not the loss
        self._now.has_accumulated |= accumulates
        if self._now.next_batch is not None:
            self._now.batches.append(self._now.next_batch)
            self._now.next_batch = None
        self._now.losses.append(self._recorder.read({Kind.LOSS: [("loss", losses[0] if len(losses) == 1 else losses)]}))
        self._now.loss_value = copy_of_loss(losses[0]) if losses else None
        torch_private.set_module_call_hook(self.module_call_hook)

    @_observing
    def after_backward(self, inputs: Any, gradients: Any) -> None:
        if self._now.updates_in_backward:
            self._end_optimizer_step(self._now.updates_in_backward)
        elif self._now.source != "optimizer" and self._now.losses:
            leaves = self._now.by_hand.leaves
            census = self._take_census(leaves)
            returned = gradients and not self._now.has_accumulated
            pairs = zip(inputs, gradients, strict=True) if returned else state.gradients_of(leaves)
            # By the time that the update is noticed, the next forward pass has moved the buffers.
            self._now.gradients = self._recorder.read({Kind.GRADIENT: census.named(pairs), Kind.BUFFER: census.buffers})

    def _look_for_update(self, leaves: list[torch.Tensor], is_certain: bool = False) -> None:
        census = self._take_census(self._now.by_hand.leaves + leaves)
        weights = self._recorder.read(_weights(census))
        now = dict(zip((id(weight) for _, weight in census.weights), weights.fingerprints(), strict=False))
        has_updated = self._now.by_hand.has_updated(leaves, now, self._now.passes)
        if (has_updated or is_certain) and self._now.gradients is not None:
            self._end_step([self._now.gradients, weights], census)
        elif not self.steps_done and leaves:
            self._now.initial = self._recorder.read(_weights(self._take_census(leaves)), INITIAL)

    @_observing
    def at_end_of_task(self) -> None:
        """Without an optimizer, a task that hands back gradients or new weights has made a step too."""
        if self._now.source == "backward" and self._now.gradients is not None:
            self._look_for_update([], is_certain=not self.owned and not self._now.steps)

    @_observing
    def at_exit(self, failure: str) -> None:
        if self._now.source == "backward" and self._now.gradients is not None:
            self._look_for_update([])
        if self.steps_done:
            self._recorder.write_weights()
            self.writer.write(encode_json(Frame.EXIT, failure))

    # Optimizers

    @_observing
    def before_update(self, optimizer: Optimizer, has_closure: bool, frame: FrameType) -> None:
        if self._is_in_update(frame):
            return  # super().step(), or an optimizer that wraps another
        self._now.step_frame = frame
        if self._now.source != "optimizer":
            self._now.source, self._now.by_hand = "optimizer", HandUpdates(self.owned)
            if not self.steps_done:
                self._now.initial = None
        self._now.gradients = None
        if torch_private.in_backward() and self._now.initial is not None:
            return
        weights = state.weights_of(optimizer)
        self._now.census = self._take_census(weights)
        if self._now.initial is None:
            self._now.initial = self._recorder.read(_weights(self._now.census), INITIAL)
        if not has_closure and not torch_private.in_backward():
            self._now.gradients = self._read_gradients(self._now.census, weights)

    @_observing
    def after_update(self, optimizer: Optimizer, frame: FrameType) -> None:
        if frame is not self._now.step_frame:
            return
        self._now.step_frame = None
        if torch_private.in_backward():  # one optimizer for each weight, run from its gradient hook
            self._now.updates_in_backward.append(optimizer)
        else:
            self._end_optimizer_step([optimizer])

    def _is_in_update(self, frame: FrameType | None) -> bool:
        """Counting hooks would go wrong after a step that raised."""
        while self._now.step_frame is not None and frame is not None:
            if frame is self._now.step_frame:
                return True
            frame = frame.f_back
        return False

    def _end_optimizer_step(self, optimizers: list[Optimizer]) -> None:
        gradients, census = self._now.gradients, self._now.census
        if gradients is None:  # they were computed within the step
            weights = [weight for optimizer in optimizers for weight in state.weights_of(optimizer)]
            census = self._take_census(weights)
            gradients = self._read_gradients(census, weights)
        groups = {
            **_weights(census),
            Kind.BUFFER: census.buffers,
            Kind.OPTIMIZER: [entry for optimizer in optimizers for entry in state.optimizer_state(optimizer, census)],
        }
        self._now.updated_since_marker, self._now.census = True, Census()
        self._now.usual_passes = max(self._now.usual_passes, self._now.passes, 1)
        settings = Reading({Kind.SETTINGS: state.settings_of(optimizers[0])})
        self._end_step([gradients, self._recorder.read(groups), settings], census)

    def _read_gradients(self, census: Census, weights: list[torch.Tensor]) -> Reading:
        gradients = census.named(state.gradients_of(weights))
        if not self.writer.needs_all_gradients:
            gradients = [entry for entry in gradients if entry[1].numel() <= _SMALL_ELEMENTS] or gradients[-2:]
        return self._recorder.read({Kind.GRADIENT: gradients})

    # samebits.step()

    @_observing
    def on_marker(self, given: object) -> None:
        if self._now.updated_since_marker:  # the optimizer has ended this step already, so the state joins the next
            self._now.updated_since_marker = False
            self._now.marked_state = [self._recorder.read(_marked(given))]
            return
        self._now.source = "marker"
        census = self._take_census(self._now.by_hand.leaves or None)
        self._now.marked_state = [self._recorder.read(_marked(given))]
        groups = _weights(census)
        if self._now.gradients is None:
            groups[Kind.BUFFER] = census.buffers
        self._end_step([*filter(None, [self._now.gradients]), self._recorder.read(groups)], census)

    def _end_step(self, readings: list[Reading], census: Census) -> None:
        if self.steps_done == 0 and self._now.initial is not None:
            for callback in self.on_first_step:
                callback(0, census)
            self._recorder.write(0, [self._now.initial], self._now.source, 0)
        evidence = {
            Kind.BATCH: [("batch", [batch.fingerprints() for batch in self._now.batches])],
            Kind.EARLIER_LOSSES: [("losses", [loss.fingerprints() for loss in self._now.losses[:-1]])],
            Kind.GENERATOR: state.generator_states(),
        }
        self.steps_done += 1
        self._now.steps += 1
        if self.tracer is not None:
            self.tracer.flush()
        readings = [*self._now.losses[-1:], *readings, *self._now.marked_state, Reading(evidence)]
        self._now.marked_state = []
        for callback in self.on_step:
            callback(self.steps_done, census)
        if self.writer.samples_weights:
            self._recorder.sample_weights(self.steps_done, census.weights)
        self._recorder.write(self.steps_done, readings, self._now.source, self._now.steps, self._now.loss_value)
        self.finished = self.writer.has_enough(self.steps_done)
        self._begin_step()


def _is_transform(module: torch.nn.Module) -> bool:
    """A module that a DataLoader calls, such as one of torchvision's, is given an example and not the batch."""
    if next(module.parameters(), None) is not None:
        return False
    return any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame in stack())


def _weights(census: Census) -> dict[Kind, Named]:
    return {Kind.WEIGHT: census.weights, Kind.COMPANION: census.companions}


def _marked(given: object) -> dict[Kind, Named]:
    """Its tensors by name, and the whole, for whatever else it holds."""
    return {} if given is None else {Kind.MARKED: [*state.tensors_in(given, "state"), ("state as a whole", given)]}
