"""The states of workers' generators, which travel with the messages that torch sends anyway.

A `_Parcel` is pickled as a call, so whoever unpickles it makes that call and gets the bare message. Neither torch
nor the program ever sees one.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from .chance import Chance
from .memory import Memory, differences

Report = dict[str, Any]  # the states of a worker's generators, and these two:
_MEMORY, _LOST = "memory", "lost"

_numbers = itertools.count()
_crews: weakref.WeakValueDictionary[int, Crew] = weakref.WeakValueDictionary()
_agent: Agent  # in a worker


class _Parcel:
    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Crew:
    """In the main process: each worker's states as of the last of its batches that was delivered."""

    def __init__(self, size: int, saved: Sequence[Report] = ()) -> None:
        self.number = next(_numbers)
        self.reports: list[Report] = [dict(report) for report in saved] or [{} for _ in range(size)]
        self.lost: list[str] = []
        self._unsent = {worker: report for worker, report in enumerate(saved) if report}
        self._arrived: list[deque[Report]] = [deque() for _ in range(size)]
        _crews[self.number] = self

    def delivered(self, worker: int) -> None:
        if self._arrived[worker]:
            self.reports[worker] = self.reports[worker] | self._arrived[worker].popleft()

    def with_states(self, indices: Iterator[Any], order: Sequence[int]) -> Iterator[Any]:
        """Send each worker its saved states with its first indices."""
        for worker, index in zip(order, indices, strict=False):
            yield _Parcel(_restore, self._unsent.pop(worker, {}), index)

    def roll_call(self, worker: int, message: object) -> object:
        """Between two epochs. The worker has then done all that it was given, delivered or not."""
        return _Parcel(_answer, self._unsent.pop(worker, {}), message)

    def receive(self, worker: int, report: Report, is_whole: bool) -> None:
        self.lost += report.pop(_LOST, [])
        if is_whole:
            self._arrived[worker].clear()
            self.reports[worker] = report
        else:
            self._arrived[worker].append(report)


class Agent:
    """In a worker: stands in for the loader's worker_init_fn and collate_fn."""

    def __init__(
        self, crew: Crew, worker_init_fn: Callable[[int], None] | None, collate_fn: Callable[..., Any]
    ) -> None:
        self._crew, self._init, self._collate = crew.number, worker_init_fn, collate_fn
        self._sent: Report = {}
        self._lost: list[str] = []
        self._has_loaded = False

    def start(self, worker: int) -> None:
        global _agent
        _agent, self._worker = self, worker
        if self._init is not None:
            self._init(worker)
        info = get_worker_info()
        assert info is not None
        self._dataset = info.dataset
        self._memory = Memory({"dataset": info.dataset})

    @functools.cached_property
    def _chance(self) -> Chance:
        return Chance(dataset=self._dataset, collate_fn=self._collate, worker_init_fn=self._init)

    def collate(self, samples: Any) -> object:
        batch = self._collate(samples)
        if not self._has_loaded and "_chance" in vars(self):
            self._chance.search()
        self._has_loaded = True
        return self.parcel(batch, is_whole=False)

    def parcel(self, message: object, is_whole: bool) -> object:
        with_indices = is_whole and isinstance(self._dataset, IterableDataset)
        report = self._chance.states() | {_MEMORY: self._memory.changes(with_indices), _LOST: self._lost}
        news, self._sent = report if is_whole else differences(report, self._sent), report
        return _Parcel(_receive, self._crew, self._worker, news, is_whole, message)

    def restore(self, report: Report) -> None:
        if report:
            self._memory.recall(report[_MEMORY])
            self._lost = self._chance.set_all({name: state for name, state in report.items() if name != _MEMORY})


def _restore(report: Report, message: object) -> object:
    _agent.restore(report)
    return message


def _answer(report: Report, message: object) -> object:
    _agent.restore(report)
    vars(message)["answer"] = _agent.parcel(None, is_whole=True)  # the message is echoed
    return message


def _receive(crew: int, worker: int, report: Report, is_whole: bool, message: object) -> object:
    if (receiver := _crews.get(crew)) is not None:
        receiver.receive(worker, report, is_whole)
    return message
