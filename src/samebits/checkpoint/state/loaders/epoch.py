"""One pass over a loader: running it with a record, and opening it again from that record."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from ....torch_private import iterators
from ....torch_private.iterators import Loader
from . import flaws
from .chance import Chance
from .memory import Memory, is_stock, samplers_in
from .tap import Tap
from .tape import END, Tape
from .workers import Agent, Crew


@dataclass(frozen=True)
class Context:
    """What the epochs of one loader share."""

    chance: Chance
    memory: Memory
    warn: flaws.Warner


def is_stream(loader: Loader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def has_stock_sampler(loader: Loader) -> bool:
    return all(map(is_stock, samplers_in(iterators.index_sampler(loader))))


def saves_dataset(loader: Loader) -> bool:
    """Whether torchdata has a state of the dataset for every batch."""
    return has_stateful_dataset(loader) and (not loader.num_workers or vars(loader)["snapshot_every_n_steps"] == 1)


def has_stateful_dataset(loader: Loader) -> bool:
    return iterators.is_stateful(loader) and hasattr(loader.dataset, "state_dict")


class Epoch:
    """Does not hold torch's iterator, whose workers must end when the program drops it."""

    def __init__(self, loader: Loader, context: Context, saved: Mapping[str, Any] | None = None) -> None:
        self.loader, self._context = loader, context
        self.delivered: int = saved["delivered"] if saved else 0
        self.is_exhausted: bool = saved["is_exhausted"] if saved else False
        self._memory: dict[str, Any] = saved["memory"] if saved else context.memory.changes(with_indices=True)
        self._birth: dict[str, Any] = saved["birth"] if saved else {}  # what the workers were started from
        self._inherits_workers: bool = saved["inherits_workers"] if saved else False
        self._crew = Crew(loader.num_workers, saved["workers"] if saved else ())
        self._tape = Tape(context.chance, saved["tape"] if saved else None)
        self._is_stream, self._saves_dataset = is_stream(loader), saves_dataset(loader)
        self._is_replayed = self._is_stream and not self._saves_dataset  # then the tape holds batches, not indices
        self._watch = None if loader.num_workers else context.chance.states
        tape = None if self._is_stream else self._tape
        self._tap = Tap(iterators.index_sampler(loader), context.chance, tape, saved["iters"] if saved else 0)
        self._has_searched = False

    def state(self, iterator: Any) -> dict[str, Any]:
        return {
            "delivered": self.delivered,
            "is_exhausted": self.is_exhausted,
            "memory": self._memory,
            "birth": self._birth,
            "inherits_workers": self._inherits_workers,
            "workers": self._crew.reports.copy(),
            "tape": self._tape.state(),
            "iters": self._tap.iters,
            "torchdata": iterator.state_dict() if self._saves_dataset and iterator is not None else None,
        }

    def begin(self) -> Any:
        """Returns torch's iterator."""
        if self.loader.num_workers:
            self._tap.after_first_iter = self._note_birth  # the workers' seed is drawn next
        if not self._is_replayed:
            return self._new_iterator(self._tap)
        made: list[Any] = []
        self._tape.record(lambda: made.append(self._new_iterator(self._tap)), self._watch)
        return made.pop()

    def begin_after(self, last: Epoch, iterator: Any) -> None:
        """With the persistent workers of the last epoch."""
        self._birth, self._crew, self._inherits_workers = last._birth, last._crew, True
        if self._is_replayed:
            self._tape.record(lambda: self._restart(iterator), None)
        else:
            self._restart(iterator)

    def next(self, iterator: Any) -> Any:
        """A batch, or END."""
        try:
            if self._is_replayed:
                batch = self._tape.record(functools.partial(_next, iterator), self._watch)
            else:
                batch = _next(iterator)
        except Exception:
            self.delivered += 1  # the program may go on with the next one
            raise
        if batch is END:
            self.is_exhausted = True
            return END
        if self.loader.num_workers and not self._is_replayed:
            self._crew.delivered(iterators.last_worker(iterator) if self._is_stream else self._turn())
        self.delivered += 1
        if not self._has_searched:  # for generators that are made at their first use
            self._has_searched = True
            self._context.chance.search()
        if self._crew.lost:
            self._context.warn(flaws.LOST_GENERATORS.format(names=", ".join(sorted(set(self._crew.lost)))))
        return batch

    def reopen(self, torchdata_state: Any) -> Any:
        """Returns torch's iterator at the saved position. Leaves the generators anywhere."""
        self._context.memory.recall(self._birth.get("memory", self._memory))
        self._context.chance.set(self._birth.get("states", {}))
        if self._is_replayed:
            return self._replay_stream()
        iterator = self._new_iterator([], torchdata_state)
        indices = self.replay_sampler()
        if self.loader.num_workers:
            # torchdata has put its workers in phase if it was given a state.
            turn = self._turn() if torchdata_state is None else 0
            order = iterators.turn_to(iterator, turn, torchdata_state if self._is_stream else None)
            indices = itertools.chain(self._crew.with_states(indices, order), indices)
        iterators.feed(iterator, indices)
        if self._is_stream and self.is_exhausted and self.loader.num_workers:
            _next(iterator)  # their states are as of the last batch
        return iterator

    def replay_sampler(self) -> Any:
        self._context.memory.recall(self._memory)
        return self._tap.skip(self.delivered, functools.partial(self._did_not_repeat, "sampler"))

    def begin_at(self, count: int) -> Any:
        """A new epoch without its first batches."""
        if self._is_stream:
            iterator = self.begin()
            while self.delivered < count and self.next(iterator) is not END:
                pass
            return iterator
        self.delivered = sum(1 for _ in itertools.islice(self._tap, count))
        self._note_birth()
        return self.reopen(None)

    def _replay_stream(self) -> Any:
        made: list[Any] = []

        def step(number: int) -> Any:
            if number:
                return _next(made[0])
            made.append(self._new_iterator([] if self._inherits_workers else self._tap))
            return self._restart(made[0]) if self._inherits_workers else None

        for _ in self._tape.replay(step, functools.partial(self._did_not_repeat, "dataset")):
            pass
        return made.pop()

    def _new_iterator(self, sampler: object, torchdata_state: Any = None) -> Any:
        changes: dict[str, object] = {}
        if self.loader.num_workers:
            agent = Agent(self._crew, self.loader.worker_init_fn, self.loader.collate_fn)
            changes = {"worker_init_fn": agent.start} | ({} if self._is_replayed else {"collate_fn": agent.collate})
        loader = iterators.copy_of(self.loader, sampler, **changes)
        return iterators.new_iterator(iterators.with_state(loader, torchdata_state))

    def _restart(self, iterator: Any) -> None:
        iterators.restart(iterator, self.loader, self._tap, self._crew.roll_call)

    def _turn(self) -> int:
        """The worker of the next batch."""
        return self.delivered % max(self.loader.num_workers, 1)

    def _note_birth(self) -> None:
        self._birth = {"states": self._context.chance.states(), "memory": self._memory}

    def _did_not_repeat(self, what: str) -> None:
        self._context.warn(flaws.NOT_REPEATED.format(what=what))


def _next(iterator: Any) -> Any:
    try:
        return iterators.next_batch(iterator)
    except StopIteration:
        return END
