"""Stands between a sampler and torch's iterator."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .chance import Chance, States
from .memory import is_stock, samplers_in
from .tape import END, Tape


class Tap:
    """A sampler for one epoch, whose every iter() and next() goes onto the tape, if there is one."""

    def __init__(self, sampler: Any, chance: Chance, tape: Tape | None, iters: int = 0) -> None:
        self.iters = iters  # torch calls iter() twice when it starts workers
        self.after_first_iter: Callable[[], None] = lambda: None
        self._sampler, self._chance, self._tape = sampler, chance, tape
        self._indices: Iterator[Any] = iter(())
        self._later_watch = _later_watch(sampler, chance)
        _share_state(sampler, self)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.iters += 1
        self._record(self._begin)
        if self.iters == 1:
            self.after_first_iter()
        return _Indices(self._next, self._indices)

    def skip(self, count: int, on_mismatch: Callable[[], None]) -> Iterator[Any]:
        """Repeat the tape, and give the indices that come after the first `count`."""
        ahead: deque[Any] = deque()  # that the workers had been given
        if self._tape is None:
            self._begin()
        else:
            steps = self._tape.replay(
                lambda number: self._begin() if number < self.iters else self._draw(), on_mismatch
            )
            drawn = (index for index in itertools.islice(steps, self.iters, None) if index is not END)
            ahead.extend(itertools.islice(drawn, count, None))
        return _Indices(lambda: ahead.popleft() if ahead else self._next(), self._indices)

    def _begin(self) -> None:
        self._indices = iter(self._sampler)

    def _draw(self) -> Any:
        return next(self._indices, END)

    def _next(self) -> Any:
        return self._record(self._draw)

    def _record(self, step: Callable[[], Any]) -> Any:
        if self._tape is None:
            return step()
        return self._tape.record(step, self._chance.states if self._tape.steps <= self.iters else self._later_watch)


class _Indices:
    def __init__(self, draw: Callable[[], Any], original: object) -> None:
        self.draw = draw
        _share_state(original, self)

    def __iter__(self) -> _Indices:
        return self

    def __next__(self) -> Any:
        index = self.draw()
        if index is END:
            raise StopIteration
        return index


def _later_watch(sampler: object, chance: Chance) -> Callable[[], States] | None:
    """After their first index, torch's samplers only draw from a generator that they were given."""
    samplers = samplers_in(sampler)
    if not all(map(is_stock, samplers)):
        return chance.states
    paths = chance.paths_of([getattr(part, "generator", None) for part in samplers])
    return functools.partial(chance.states_at, paths) if paths else None


def _share_state(original: object, stand_in: object) -> None:
    """torchdata looks for these methods."""
    for name in ("state_dict", "load_state_dict"):
        if hasattr(original, name):
            setattr(stand_in, name, getattr(original, name))
