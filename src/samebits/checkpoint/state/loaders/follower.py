"""Follows one loader from epoch to epoch, and takes it back to a saved position."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from ....torch_private import iterators
from ....torch_private.iterators import Facade, Loader
from . import flaws, loops
from .chance import Chance
from .epoch import Context, Epoch, has_stateful_dataset, is_stream, saves_dataset
from .memory import Memory
from .passes import Pass, Seat, digests_of
from .restoring import Restore
from .shapes import shape_of
from .tape import END
from .verdict import OVER, Verdict


class FollowedIterator(Facade):
    def __init__(self, loader: Loader, follower: Follower) -> None:
        self.follower = follower
        self.current: Pass | None = None
        self.resumed: Restore | None = None  # until the first batch after it
        super().__init__(loader)

    def begin(self, loader: Loader) -> None:
        # As they are now: a wrapper of __iter__ may have changed the settings for the length of this call.
        self.settings, self.site = iterators.copy_of(loader), loops.site()
        self.loader, self.seat = weakref.ref(loader), Seat(self.site)
        self.follower.begin(self)

    def fetch(self) -> Any:
        batch = self.follower.fetch(self)
        if batch is END:
            raise StopIteration
        return batch

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict" and iterators.is_stateful(self.settings):  # the program may ask torchdata too
            self.follower.open(self)
        return super().__getattr__(name)


class Follower:
    def __init__(self, loader: Loader, warn: flaws.Warner) -> None:
        self.warn = warn
        self.positions: set[object] = set()
        sampler = iterators.index_sampler(loader)
        parts = {name: getattr(loader, name) for name in ("generator", "dataset", "collate_fn", "worker_init_fn")}
        remembering = {"sampler": sampler}
        if is_stream(loader) or loader.persistent_workers:
            remembering["dataset"] = loader.dataset
        self._context = Context(Chance(sampler=sampler, **parts), Memory(remembering), warn)
        self._passes: list[Pass] = []  # the one that was used last comes last
        self._newest: weakref.ref[FollowedIterator] | None = None
        self._restore: Restore | None = None  # until it has taken effect
        self._restored: Restore | None = None  # until the epoch after that
        self._missed: str | None = None  # why the epoch under way is not followed
        if has_stateful_dataset(loader) and not saves_dataset(loader) and not is_stream(loader):
            warn(flaws.RARE_SNAPSHOTS)

    def miss(self, flaw: str) -> None:
        self._missed, self._passes, self._restore = flaw, [], None
        self.warn(flaw)

    def state(self, loader: Loader) -> dict[str, Any]:
        generators = self._context.chance.states(with_devices=True)
        if self._restore is not None:
            return self._restore.state(generators)
        if self._restored is not None:
            self._restored.is_saved_again = True
        current = self._current(loader)
        facade = current.facade() if current else None
        is_open = current is not None and current.is_open(loader)
        if current and is_open and current.thread != threading.get_ident():
            self.warn(flaws.OTHER_THREAD)
        return {
            "shape": shape_of(loader),
            "flaw": self._missed,
            "generators": generators,
            "memory": self._context.memory.changes(with_indices=is_stream(loader) and not is_open),
            "standing": current and vars(current.standing(loader)),
            "epoch": current and current.epoch.state(None if facade is None else facade.inner),
        }

    def _current(self, loader: Loader) -> Pass | None:
        """The last one used, unless that was a pass within the loop of another, such as an evaluation."""
        for candidate in reversed(self._passes):
            if (candidate is self._passes[-1] or candidate.site.is_for_loop) and candidate.is_open(loader):
                return candidate
        return self._passes[-1] if self._passes else None

    def load(self, loader: Loader, state: dict[str, Any], same_world: bool) -> None:
        self._restore, self._restored = Restore(loader, self._context, state, same_world), None
        for facade in (self._newest and self._newest(), *(earlier.facade() for earlier in self._passes)):
            if isinstance(facade, FollowedIterator):
                facade.inner = facade.current = None
        self._passes = []
        iterators.drop_unfollowed_iterator(loader)

    def begin(self, facade: FollowedIterator) -> None:
        """At iter(loader)."""
        self._newest, self._missed = weakref.ref(facade), None
        if facade.site.is_cycled:
            self.warn(flaws.CYCLE)
        if facade.settings.num_workers and not facade.settings.in_order:
            self.warn(flaws.UNORDERED)
        self._context.chance.search()
        if self._restore is None:
            if self._restored is not None and self._passes:
                self._restored.check_next_epoch(self._passes[-1].epoch, facade.site)
            self._restored = None
            self._begin_epoch(facade, self._passes[-1].epoch if self._passes else None)
        elif self._restore.decide(facade.site) is Verdict.NEXT:
            restore, self._restore = self._restore, None
            last, facade.inner = restore.finish(facade.settings)
            self._begin_epoch(facade, last)

    def _begin_epoch(self, facade: FollowedIterator, last: Epoch | None) -> Pass:
        beginning = digests_of(self._context.chance.states(with_devices=True))
        epoch = Epoch(facade.settings, self._context)
        if facade.inner is not None and last is not None and facade.settings.persistent_workers:
            epoch.begin_after(last, facade.inner)
        else:
            facade.inner = epoch.begin()
        previous = (last.delivered, last.is_exhausted) if last else None
        return self._add(facade, Pass(epoch, facade, facade.site, facade.seat, beginning, previous))

    def _add(self, facade: FollowedIterator, begun: Pass, resumed: Restore | None = None) -> Pass:
        others = (other for other in self._passes if other.facade() is not None and other.facade() is not facade)
        self._passes = [*others, begun]
        facade.current, facade.resumed = begun, resumed
        return begun

    def fetch(self, facade: FollowedIterator) -> Any:
        """A batch, or END."""
        current = self.open(facade)
        if self._passes and current is not self._passes[-1]:
            self._switch_to(current, facade.loader())
        restore, facade.resumed = facade.resumed, None
        batch = current.next(facade.inner)
        if batch is not END or restore is None or not restore.wants_next_epoch():
            return batch
        last, facade.inner = restore.move_on(facade.settings, current.epoch, facade.inner)
        return self._begin_epoch(facade, last).next(facade.inner)

    def _switch_to(self, current: Pass, loader: Loader | None) -> None:
        if loader is not None and self._passes[-1].is_open(loader) and not current.epoch.is_exhausted:
            self.warn(flaws.TWO_ITERATORS)
        self._passes = [*(other for other in self._passes if other is not current), current]

    def open(self, facade: FollowedIterator) -> Pass:
        """A restore takes effect only now, as it may have come before or after iter(loader)."""
        if facade.current is not None:
            return facade.current
        restore, self._restore = self._restore, None
        if restore is None or restore.standing is None or restore.standing.status == OVER:
            last, facade.inner = restore.finish(facade.settings) if restore else (None, None)
            return self._begin_epoch(facade, last)
        self._restored = restore
        epoch, facade.inner = restore.go_on(facade.settings)
        site, standing = restore.site_for(facade.site, restore.standing), restore.standing
        resumed = Pass(epoch, facade, site, facade.seat, standing.beginning, standing.previous)
        return self._add(facade, resumed, restore)
