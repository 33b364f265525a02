"""An epoch as the program's loop sees it: where it was begun, and how it stands."""

from __future__ import annotations

import weakref
import zlib
from typing import Any, ClassVar

import torch

from ....torch_private import iterators
from ....torch_private.iterators import Facade, Loader
from .chance import States
from .epoch import Epoch
from .loops import Site, expects_a_batch
from .shapes import batches_in
from .verdict import HELD, LEFT, OVER, STOPPED, Standing


class Pass:
    _newest: ClassVar[weakref.ref[Pass] | None] = None  # of any loader

    def __init__(
        self, epoch: Epoch, facade: Facade, site: Site, beginning: dict[str, int], previous: tuple[int, bool] | None
    ) -> None:
        self.epoch, self.facade, self.site = epoch, weakref.ref(facade), site
        self._beginning, self._previous = beginning, previous
        self._trains = torch.is_grad_enabled()
        self._length = batches_in(epoch.loader)
        self._expects_batches: bool | None = None
        self._zipped = [weakref.ref(self)]
        newest = Pass._newest and Pass._newest()
        if newest and newest.site.call == site.call and newest.epoch.loader.sampler is not epoch.loader.sampler:
            self._zipped = newest._zipped
            self._zipped.append(weakref.ref(self))
        Pass._newest = weakref.ref(self)

    def next(self, iterator: Any) -> Any:
        """A batch, or END."""
        if self._expects_batches is None:
            self._expects_batches, Pass._newest = expects_a_batch(), None
        return self.epoch.next(iterator)

    def is_open(self, loader: Loader) -> bool:
        return not self.epoch.is_exhausted and iterators.is_held_by_program(self.facade, loader)

    def standing(self, loader: Loader) -> Standing:
        site = self.site
        return Standing(
            status=self._status(loader),
            delivered=self.epoch.delivered,
            length=self._length,
            is_asked_again=self._is_asked_again(),
            previous=self._previous,
            place=site.place,
            is_for_loop=site.is_for_loop,
            counters=site.counters,
            beginning=self._beginning,
        )

    def _status(self, loader: Loader) -> str:
        if self.is_open(loader):
            return HELD
        if self.epoch.is_exhausted or not self._trains or self._previous == (self.epoch.delivered, False):
            return OVER
        return LEFT if self.site.is_loop_running() else STOPPED

    def _is_at_end(self) -> bool:
        return self._length is not None and self.epoch.delivered >= self._length

    def _is_asked_again(self) -> bool | None:
        zipped = [other for ref in self._zipped if (other := ref())]
        ends = [index for index, other in enumerate(zipped) if other._is_at_end()]
        if len(zipped) > 1 and ends:  # zip asks each in turn, until one has no more
            return zipped.index(self) <= ends[0]
        if self._expects_batches:
            return False
        if self._previous and not self._previous[1] and self._previous[0] - self.epoch.delivered in (0, 1):
            return self._previous[0] > self.epoch.delivered
        return None if self._length is None else self._is_at_end()


def digests_of(states: States) -> dict[str, int]:
    return {name: zlib.crc32(repr(state).encode()) for name, state in states.items()}
