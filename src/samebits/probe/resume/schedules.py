"""Notes where schedulers and scalers stand: a resume can lose that, and the bits show it only much later."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...intercept.callers import lines_that_build
from ...intercept.patching import wrap_method
from ...model.resume import Schedule
from ...model.sources import Place

_schedulers = torch.optim.lr_scheduler
KINDS = (_schedulers.LRScheduler, _schedulers.ReduceLROnPlateau, _schedulers.SequentialLR, torch.amp.GradScaler)
_COUNTERS = ("last_epoch", "num_bad_epochs", "best", "scale", "_growth_tracker")


class Schedules:
    def __init__(self) -> None:
        self._live: weakref.WeakKeyDictionary[Any, tuple[Place, ...]] = weakref.WeakKeyDictionary()
        for kind in KINDS:
            wrap_method(kind, "__init__", self._build)

    def _build(self, original: Callable[..., None], built: Any, /, *args: Any, **kwargs: Any) -> None:
        original(built, *args, **kwargs)
        if type(built).__hash__ is not None:
            self._live[built] = lines_that_build(built)

    def standing(self) -> tuple[Schedule, ...]:
        found = []
        for holder, lines in list(self._live.items()):
            state = holder.state_dict() if isinstance(holder, torch.amp.GradScaler) else vars(holder)
            counters = tuple((key, repr(state[key])) for key in _COUNTERS if isinstance(state.get(key), int | float))
            found.append(Schedule(type(holder).__name__, lines[:1], counters))
        return tuple(found)
