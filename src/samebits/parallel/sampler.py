"""The examples of each microbatch, and their way through a DataLoader."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

from ..model.errors import UsageError
from ..model.numbers import whole_number
from .keys import key_generators
from .permutation import Permutation
from .schedule import Schedule

_Place = tuple[int, int]  # a step, and the index of a microbatch


class InvariantSampler(Sampler[list[int]]):
    """An endless `batch_sampler`, made by `InvariantDataParallel.sampler()`. Epochs follow each other without a gap."""

    def __init__(self, schedule: Schedule, dataset: Sized, batch_size: int, shuffle: bool) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise UsageError("the sampler needs a dataset with a length and examples by index, to seek in it")
        if not len(dataset):
            raise UsageError("the dataset is empty")
        self.schedule, self._size, self._shuffles = schedule, len(dataset), shuffle
        self._batch_size = whole_number(batch_size, "batch_size", least=1)
        self._start: tuple[int, int | None] = 0, None

    def examples(self, step: int, index: int) -> list[int]:
        """The indices of one microbatch's examples, on any rank."""
        first = (step * self.schedule.microbatches + index) * self._batch_size
        places = (divmod(position, self._size) for position in range(first, first + self._batch_size))
        seed, size = self.schedule.seed, self._size
        return [_order(size, seed, epoch)[place] if self._shuffles else place for epoch, place in places]

    def seek(self, step: int, index: int | None = None) -> None:
        """Where iterating begins. `InvariantDataParallel.batches()` calls this by itself."""
        self._start = whole_number(step, "the step"), index

    def places(self) -> Iterator[_Place]:
        """What this rank will compute, from where it has sought to."""
        (first, index), schedule = self._start, self.schedule
        indices = schedule.indices(first)
        if index is not None:
            indices = indices[indices.index(index) :] if index in indices else [index]
        steps = itertools.count(first + 1) if schedule.share or schedule.audit_every else iter(())
        later = ((step, index) for step in steps for index in schedule.indices(step))
        return itertools.chain([(first, index) for index in indices], later)

    def __iter__(self) -> Iterator[list[int]]:
        return (_Examples(self.examples(*place), (self.schedule.seed, *place)) for place in self.places())


@functools.lru_cache(16)
def _order(size: int, seed: int, epoch: int) -> Permutation:
    return Permutation(size, seed, "epoch", epoch)


class _Examples(list[int]):
    """A worker unpickles these just before it loads them. That keys its generators, with no wrapper on the dataset."""

    def __init__(self, indices: list[int], key: tuple[int, ...]) -> None:
        super().__init__(indices)
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(self), self._key)


def _arrive(indices: list[int], key: tuple[int, ...]) -> list[int]:
    if get_worker_info() is not None:
        key_generators(*key, "data")
    return indices


class Feed:
    """Keeps a loader at the microbatch that is wanted."""

    def __init__(self, schedule: Schedule, loader: DataLoader[Any]) -> None:
        sampler = getattr(loader, "batch_sampler", None)
        if not isinstance(sampler, InvariantSampler) or sampler.schedule != schedule:
            raise UsageError("batches() needs DataLoader(dataset, batch_sampler=parallel.sampler(dataset, batch_size))")
        if not loader.in_order:
            raise UsageError("with in_order=False, a loader would give microbatches each other's examples")
        self._sampler = sampler
        self._coming: Iterator[_Place] = iter(())
        self._batches: Iterator[Any] = iter(())

    def fetch(self, loader: DataLoader[Any], step: int, index: int) -> Any:
        coming, self._coming = self._coming, iter(())  # after an error, where the loader stands is not known
        if next(coming, None) != (step, index):
            self._sampler.seek(step, index)
            coming, self._batches = itertools.islice(self._sampler.places(), 1, None), iter(loader)
        key_generators(self._sampler.schedule.seed, step, index, "data")  # for a loader without workers
        batch = next(self._batches)
        self._coming = coming
        return batch
