"""An epoch as the program's loop sees it: where it was begun, and how it stands."""

from __future__ import annotations

import threading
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


class Seat:
    """A loader's place among those that one call begins together, as zip() does."""

    last: ClassVar[Seat | None] = None  # of any loader, unless a batch was fetched since

    def __init__(self, site: Site) -> None:
        self._call = site.call
        last, Seat.last = Seat.last, self
        self.row: list[weakref.ref[Pass] | None] = last.row if last and last._call == site.call else []
        self.index = len(self.row)
        self.row.append(None)


class Pass:
    def __init__(
        self,
        epoch: Epoch,
        facade: Facade,
        site: Site,
        seat: Seat,
        beginning: dict[str, int],
        previous: tuple[int, bool] | None,
    ) -> None:
        self.epoch, self.facade, self.site = epoch, weakref.ref(facade), site
        self._seat, self._beginning, self._previous = seat, beginning, previous
        self._trains = torch.is_grad_enabled()
        self._length = batches_in(epoch.loader)
        self._expects_batches: bool | None = None
        self.thread = threading.get_ident()  # that fetches
        seat.row[seat.index] = weakref.ref(self)

    def next(self, iterator: Any) -> Any:
        """A batch, or END."""
        if self._expects_batches is None:
            self._expects_batches, Seat.last = expects_a_batch(), None
            self.thread = threading.get_ident()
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
            step_counters=site.steps_seen(),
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
        zipped = [other for ref in self._seat.row if ref and (other := ref())]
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
