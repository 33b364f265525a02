"""A saved position on its way back into a loader."""

from __future__ import annotations

import dataclasses
from typing import Any

from ....torch_private.iterators import Loader
from . import flaws, loops
from .chance import GLOBAL, States
from .epoch import Context, Epoch, has_stock_sampler, is_stream, saves_dataset
from .loops import Site
from .memory import differences, indices_in
from .passes import digests_of
from .shapes import RANKS, batches_in, same_share, shape_of
from .tape import END, first_states
from .verdict import HELD, STOPPED, Standing, Verdict, decide, risen_counters, skips_the_rest


class Restore:
    def __init__(self, loader: Loader, context: Context, state: dict[str, Any], same_world: bool) -> None:
        self._context = context
        changed = differences(shape_of(loader), state["shape"]).keys() - {RANKS} | (set() if same_world else {RANKS})
        if changed:
            context.warn(flaws.CHANGED.format(what=" and ".join(sorted(changed))))
            state = _adapted(state, loader, same_world)
        if state["flaw"]:
            context.warn(state["flaw"])
        self._state = state
        self.standing = Standing(**state["standing"]) if state["standing"] else None
        at_beginning = state["epoch"]["memory"] if state["epoch"] else {}
        context.memory.recall(indices_in(at_beginning) | state["memory"])  # the sampler's __len__ may need them
        context.chance.search()
        context.chance.set({path: saved for path, saved in state["generators"].items() if path not in GLOBAL})
        self._memory_at_load, self._sampler_epoch = context.memory.read(with_indices=True), context.memory.epoch()
        self._verdict: Verdict | None = None  # stays so if the iterator is older than the restore
        self._retries = set(loops.running_counters())
        self._site: Site | None = None
        self._found: States = {}  # as the program left the generators
        self._set_by_program: dict[str, Any] = {}
        self._has_earlier_epoch = self.is_saved_again = False

    def state(self, generators: States) -> dict[str, Any]:
        return self._state | {"generators": self._state["generators"] | generators}

    def decide(self, site: Site) -> Verdict:
        """At iter(loader)."""
        if self.standing is None:
            return Verdict.NEXT
        now, saved = self._context.memory.epoch() or 0, self._sampler_epoch or 0
        self._site, self._has_earlier_epoch = site, now < saved
        self._verdict = decide(self.standing, site, has_later_sampler_epoch=now > saved, retries=self._retries)
        if self._verdict is not Verdict.NEXT:
            self._undo_seeding(self.standing)
        elif skips_the_rest(self.standing):
            self._context.warn(flaws.SKIPPED_REST.format(delivered=self.standing.delivered))
        return self._verdict

    def _undo_seeding(self, standing: Standing) -> None:
        """A program that seeds generators before each epoch has just done so again."""
        now = digests_of(self._context.chance.states(with_devices=True))
        seeded = (name for name in self._state["generators"] if now.get(name, -1) == standing.beginning.get(name))
        self._context.chance.set({name: self._state["generators"][name] for name in seeded})

    def site_for(self, site: Site, standing: Standing) -> Site:
        """With what the saved epoch knew about the loop."""
        steps = frozenset(standing.step_counters) | risen_counters(standing, site)
        # An iterator that was made before the restore has seen none of the restored counters.
        counters = standing.counters if self._verdict is None else site.counters
        return dataclasses.replace(site, counters=counters, step_counters=steps)

    def go_on(self, loader: Loader) -> tuple[Epoch, Any]:
        """The saved epoch and its iterator. Leaves the generators as it found them."""
        self._take_stock()
        reopened = self._reopen(loader)
        self._put_back(self._found)
        return reopened

    def wants_next_epoch(self) -> bool:
        """When the epoch that was to go on turns out to have no batch left."""
        if self._verdict is Verdict.GO_ON_IF_ANY or loops.expects_a_batch():
            return True
        if self._site is not None and not self._site.has_source and not self._site.counters:
            self._context.warn(flaws.NO_SOURCE)
        return False

    def move_on(self, loader: Loader, exhausted: Epoch, iterator: Any) -> tuple[Epoch | None, Any]:
        if self.standing is not None and self.standing.is_asked_again is False:
            return self._finish(loader)  # the uninterrupted run did not exhaust it
        self._context.memory.write(self._set_by_program)
        return exhausted, iterator

    def finish(self, loader: Loader) -> tuple[Epoch | None, Any]:
        """End the saved epoch as the uninterrupted run did. What the program has set since the restore stays."""
        self._take_stock()
        return self._finish(loader)

    def _finish(self, loader: Loader) -> tuple[Epoch | None, Any]:
        ended: tuple[Epoch | None, Any] = None, None
        if self.standing is not None and "tape" in self._state["epoch"]:
            ended = self._end(loader, self.standing.status in (HELD, STOPPED) and self.standing.is_asked_again)
        else:
            self._put_back(self._state["generators"])
        self._context.chance.set(differences(self._found, self._state["generators"]))
        self._context.memory.write(self._set_by_program)
        return ended

    def _end(self, loader: Loader, is_asked_again: bool | None) -> tuple[Epoch, Any]:
        if is_asked_again is not False or loader.persistent_workers or saves_dataset(loader):
            epoch, iterator = self._reopen(loader)
        else:
            epoch, iterator = Epoch(loader, self._context, self._state["epoch"]), None
            if not is_stream(loader) and not has_stock_sampler(loader):
                epoch.replay_sampler()  # for what it remembers
        self._put_back(self._state["generators"])
        if is_asked_again is False or epoch.next(iterator) is END or is_asked_again:
            return epoch, iterator
        del iterator  # there was a batch left, so the loop was left by break
        return self._end(loader, is_asked_again=False)

    def _take_stock(self) -> None:
        self._set_by_program = differences(self._context.memory.read(with_indices=True), self._memory_at_load)
        self._found = self._state["generators"] | self._context.chance.states(with_devices=True)

    def _reopen(self, loader: Loader) -> tuple[Epoch, Any]:
        saved = self._state["epoch"]
        if "tape" in saved:
            epoch = Epoch(loader, self._context, saved)
            return epoch, epoch.reopen(saved["torchdata"])
        self._context.memory.recall(saved["memory"])
        self._context.chance.set(saved["states"])
        epoch = Epoch(loader, self._context)
        return epoch, epoch.begin_at(saved["delivered"])

    def _put_back(self, states: States) -> None:
        if lost := self._context.chance.set_all(states):
            self._context.warn(flaws.LOST_GENERATORS.format(names=", ".join(lost)))
        numbers = self._context.memory.read(with_indices=False)
        self._context.memory.write({key: value for key, value in self._memory_at_load.items() if key in numbers})

    def check_next_epoch(self, resumed: Epoch, site: Site) -> None:
        """At the iter(loader) after the one that went on with the saved epoch."""
        now, saved = self._context.memory.epoch() or 0, self._sampler_epoch or 0
        if self._has_earlier_epoch and now <= saved:
            self._context.warn(flaws.EPOCH_WENT_BACK.format(saved=saved, now=now))
        if self.standing is not None and self._site is not None and not self.is_saved_again:
            took_one = resumed.delivered == self.standing.delivered + 1 and not resumed.is_exhausted
            if took_one and self._site.place not in (self.standing.place, site.place):
                self._context.warn(flaws.PEEKED)


def _adapted(state: dict[str, Any], loader: Loader, same_world: bool) -> dict[str, Any]:
    """Keeps the number of the epoch and the share of it that is done. Another rank's generators are left out."""

    def epochs_in(memory: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in memory.items() if "epoch" in key and isinstance(value, int)}

    generators = state["generators"] if same_world else {}
    adapted = state | {"shape": shape_of(loader), "generators": generators, "memory": epochs_in(state["memory"])}
    if (epoch := state["epoch"]) is not None:
        states = epoch["states"] if "states" in epoch else first_states(epoch["tape"])
        delivered = same_share(epoch["delivered"], state["standing"]["length"], state["shape"], loader)
        adapted["standing"] = state["standing"] | {
            "delivered": delivered,
            "length": batches_in(loader),
            "previous": None,
        }
        adapted["epoch"] = {
            "delivered": delivered,
            "memory": epochs_in(epoch["memory"]),
            "states": states if same_world else {},
        }
    return adapted
