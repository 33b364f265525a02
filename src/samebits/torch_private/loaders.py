"""Calls back from within a DataLoader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

BatchFetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter


def on_worker_start(callback: Callable[[], None]) -> None:
    """Call back in each of a DataLoader's workers, once torch has set its signal handlers."""
    handling: Any = torch.utils.data._utils.signal_handling
    set_handlers = handling._set_worker_signal_handlers

    def set_and_call_back() -> None:
        set_handlers()
        callback()

    handling._set_worker_signal_handlers = set_and_call_back


def on_worker_batch(callback: Callable[[object], None]) -> None:
    """Call back with each batch that a DataLoader's workers deliver."""
    iterator: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    next_data = iterator._next_data

    def observed_next_data(self: object) -> object:
        batch = next_data(self)
        callback(batch)
        return batch

    iterator._next_data = observed_next_data


def on_unordered_batch(callback: Callable[[object, int], None]) -> None:
    """Call back with a loader's dataset and the number of each batch that it takes from its workers out of turn."""
    iterator: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    get_data = iterator._get_data

    def observed_get_data(self: Any) -> Any:
        arrival = get_data(self)
        if not self._in_order and isinstance(arrival[0], int):
            callback(self._dataset, arrival[0])
        return arrival

    iterator._get_data = observed_get_data
