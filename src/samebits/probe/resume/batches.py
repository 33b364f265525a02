"""Keeps what the uninterrupted run's loaders deliver, and has a resumed run's deliver the same."""

from __future__ import annotations

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

from .loaders import END, Epoch
from .log import Log
from .values import Shelf

_FETCHED_AHEAD = 4  # at most, by a loop or a framework


class Batches:
    """They are numbered from 0 for a loader's first after the rendezvous, and from -1 back for those before."""

    def __init__(self, log: Log, shelf: Callable[[], Shelf], fetched: Callable[[], dict[str, int]]) -> None:
        self._log, self._shelf = log, shelf
        self._fetched = fetched  # how many each loader will have delivered in its epoch by the rendezvous
        self._recent: dict[str, deque[Any]] = {}
        self._numbers: Counter[str] | None = None

    def meet(self, epochs: Iterable[Epoch]) -> None:
        self._numbers = Counter()
        for epoch in epochs:
            for back, boxed in enumerate(reversed(self._recent.pop(epoch.loader, ())), 1):
                self._shelf().keep(f"{epoch.loader} {-back}", boxed)

    def keep(self, epoch: Epoch, batch: Any) -> Any:
        boxed = () if batch is END else (batch,)
        with self._log.guarded():
            if self._numbers is not None:
                self._shelf().keep(self._next_name(self._numbers, epoch), boxed)
            else:
                if epoch.fetched == 1:
                    self._recent[epoch.loader] = deque(maxlen=_FETCHED_AHEAD)
                self._recent[epoch.loader].append(copy.deepcopy(boxed))  # the loop may change it in place
        return batch

    def replace(self, epoch: Epoch, batch: Any) -> Any:
        with self._log.guarded():
            if self._numbers is not None:
                name = self._next_name(self._numbers, epoch)
            elif (back := self._fetched().get(epoch.loader, 0) - epoch.fetched + 1) > 0:
                name = f"{epoch.loader} {-back}"
            else:
                return batch
            if self._shelf().has(name):
                return next(iter(self._shelf().take(name)), END)
        return batch

    @staticmethod
    def _next_name(numbers: Counter[str], epoch: Epoch) -> str:
        numbers[epoch.loader] += 1
        return f"{epoch.loader} {numbers[epoch.loader] - 1}"
