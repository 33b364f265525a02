"""Notes state that a resume can lose although the bits show it only much later, or never."""

from __future__ import annotations

import contextlib
import dis
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ... import torch_private
from ...intercept.callers import lines_that_build, users_frames
from ...intercept.patching import wrap_method
from ...model.resume import Gauge, Part
from ...model.sources import Place
from ..state import tensors_in
from .holders import pieces_of
from .values import fingerprint_of
from .walk import owned_by, roots_at, walk

_schedulers = torch.optim.lr_scheduler
KINDS = (_schedulers.LRScheduler, _schedulers.ReduceLROnPlateau, _schedulers.SequentialLR, torch.amp.GradScaler)
_COUNTERS = ("last_epoch", "num_bad_epochs", "best", "scale", "_growth_tracker")


class Gauges:
    def __init__(self) -> None:
        self._schedules: weakref.WeakKeyDictionary[Any, tuple[Place, ...]] = weakref.WeakKeyDictionary()
        for kind in KINDS:
            wrap_method(kind, "__init__", self._build)

    def _build(self, original: Callable[..., None], built: Any, /, *args: Any, **kwargs: Any) -> None:
        original(built, *args, **kwargs)
        if type(built).__hash__ is not None:
            self._schedules[built] = lines_that_build(built)

    def read(self) -> tuple[Gauge, ...]:
        found: list[Gauge] = []
        with contextlib.suppress(Exception), torch_private.unobserved():  # they are no reason to lose the verdict
            found += self._of_schedules()
            found += _of_loops(sys._getframe())
            found += _of_copies(sys._getframe())
        return tuple(found)

    def _of_schedules(self) -> Iterator[Gauge]:
        for holder, lines in list(self._schedules.items()):
            state = holder.state_dict() if isinstance(holder, torch.amp.GradScaler) else vars(holder)
            counters = tuple((key, repr(state[key])) for key in _COUNTERS if isinstance(state.get(key), int | float))
            yield Gauge(Part.SCHEDULER, type(holder).__name__, counters, lines[:1])


def _of_loops(start: FrameType) -> Iterator[Gauge]:
    """The counters of the user's `for` loops that are under way."""
    for frame in users_frames(start):
        starts, line = dict(dis.findlinestarts(frame.f_code)), 0
        for head, store in itertools.pairwise(dis.get_instructions(frame.f_code)):
            line = starts.get(head.offset) or line
            if head.opname == "FOR_ITER" and head.offset < frame.f_lasti < head.argval and "STORE" in store.opname:
                name = store.argval[0] if isinstance(store.argval, tuple) else store.argval
                if type(value := frame.f_locals.get(name)) is int and name != "_":
                    yield Gauge(Part.POSITION, name, ((name, repr(value)),), ((frame.f_code.co_filename, line),))


def _of_copies(frame: FrameType) -> Iterator[Gauge]:
    """Containers of tensors that are shaped like a model's weights, as a moving average is."""
    found = walk(roots_at(frame))
    owned = owned_by(entry.holder for entry in found)
    models = (entry.holder for entry in found if isinstance(entry.holder, torch.nn.Module))
    shapes = [{weight.shape for weight in model.parameters()} for model in models]
    for entry in (entry for entry in found if not entry.in_library and not isinstance(entry.holder, dict | list)):
        for piece in pieces_of(entry.holder, owned):
            if piece.part in (Part.VARIABLE, Part.ATTRIBUTE) and isinstance(piece.value, dict | list | tuple):
                held = {tensor.shape for _, tensor in tensors_in(piece.value)}
                if any(wanted and wanted <= held for wanted in shapes):
                    name = f"{entry.label}.{piece.key}".lstrip(".")
                    yield Gauge(Part.WEIGHTS, name, (("", str(fingerprint_of(piece.value))),))
