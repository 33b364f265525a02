"""The private parts of DataLoader and its iterators, and of torchdata's subclass, that saving a position needs."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.worker import _ResumeIteration

from .loaders import LoaderIterator

Loader = DataLoader[Any]
_intercepted: set[type] = set()


class Facade(LoaderIterator):
    """What the program holds in place of torch's iterator, which can then be exchanged beneath it."""

    _finished = False  # torchdata would begin another epoch otherwise

    def __init__(self, loader: Loader) -> None:
        self.inner: Any = None
        self._profile_name = "enumerate(DataLoader)#Facade.__next__"
        self._sampler_iter = iter(())
        self._dataset_kind = loader._dataset_kind
        self._index_sampler = loader._index_sampler
        self._reset(loader)

    def begin(self, loader: Loader) -> None:
        raise NotImplementedError

    def fetch(self) -> Any:
        raise NotImplementedError

    def _reset(self, loader: Loader, first_iter: bool = False) -> None:
        self._num_yielded = 0
        self._IterableDataset_len_called = loader._IterableDataset_len_called
        self.begin(loader)

    def _next_data(self) -> Any:
        return self.fetch()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)


# Loaders


def intercept_iterators(loader: Loader, replace: Callable[[Loader], Facade | None]) -> None:
    """Ask `replace` first whenever a loader of this class makes an iterator: beneath any wrapper of __iter__."""
    owner: Any = _definer(loader, "_get_iterator")
    if owner in _intercepted:
        return
    _intercepted.add(owner)
    original = owner._get_iterator

    @functools.wraps(original)
    def get_iterator(self: Loader) -> Any:
        facade = replace(self)
        return original(self) if facade is None else facade

    owner._get_iterator = get_iterator


def has_own_iter(loader: Loader) -> bool:
    return not _is_stock(_definer(loader, "__iter__"))


def has_own_iterators(loader: Loader) -> bool:
    return not _is_stock(_definer(loader, "_get_iterator"))


def _definer(loader: Loader, method: str) -> type:
    return next((kind for kind in type(loader).__mro__ if method in vars(kind)), type(loader))


def _is_stock(kind: type) -> bool:
    return kind is DataLoader or kind.__module__.startswith("torchdata.")


def index_sampler(loader: Loader) -> Any:
    return loader._index_sampler


def copy_of(loader: Loader, sampler: object = None, **changes: object) -> Loader:
    """With the same settings but for these, and without an iterator."""
    copy: Loader = object.__new__(_definer(loader, "_get_iterator"))
    vars(copy).update(vars(loader), _iterator=None, **changes)
    if sampler is not None:
        vars(copy)["batch_sampler" if loader._auto_collation else "sampler"] = sampler
    return copy


def new_iterator(loader: Loader) -> Any:
    return loader._get_iterator()


def is_held_by_program(facade_of: Callable[[], Facade | None], loader: Loader) -> bool:
    """A loader with persistent workers holds its iterator too, so being alive does not tell."""
    if facade_of() is None:
        return False
    return loader._iterator is not facade_of() or sys.getrefcount(loader._iterator) > 2


def has_unfollowed_iterator(loader: Loader) -> bool:
    """One that has batches left, or whose workers will serve the next epoch. Looks through the whole heap."""
    kinds = LoaderIterator.__subclasses__()
    kinds += [kind for base in kinds for kind in base.__subclasses__()]
    return any(
        type(found) in kinds
        and not isinstance(found, Facade)
        and vars(found).get("_index_sampler") is loader._index_sampler
        and (loader.persistent_workers or not _is_spent(found))
        for found in gc.get_referrers(*kinds)
    )


def _is_spent(iterator: Any) -> bool:
    if getattr(iterator, "_finished", False) or getattr(iterator, "_shutdown", False):
        return True
    return iterator._num_workers == 0 and getattr(iterator._sampler_iter, "gi_frame", True) is None


def drop_unfollowed_iterator(loader: Loader) -> None:
    if not isinstance(loader._iterator, Facade):
        loader._iterator = None
    if is_being_loaded(loader):
        vars(loader)["next_iter_state"] = None
    if "_initial_iter_for_state_dict" in vars(loader):
        vars(loader)["_initial_iter_for_state_dict"] = False


# Iterators


def next_batch(iterator: Any) -> Any:
    """Like next(), but past the wrappers of __next__, which the facade has been through."""
    try:
        batch = iterator._next_data()
    except StopIteration:
        iterator._finished = True
        raise
    iterator._num_yielded += 1
    return batch


def turn_to(iterator: Any, turns: int, stream_state: Any) -> list[int]:
    """Pass over the turns of some workers. Returns the order in which those that are at work come next."""
    if stream_state is not None:  # torchdata would ask those that had ended again
        for key, worker in stream_state["_snapshot"]["_worker_snapshots"].items():
            if worker["fetcher_state"]["fetcher_ended"]:
                _retire(iterator, int(key.removeprefix("worker_")))
    order = [next(iterator._worker_queue_idx_cycle) for _ in range(turns + iterator._num_workers)][turns:]
    return [worker for worker in order if iterator._workers_status[worker]]


def _retire(iterator: Any, worker: int) -> None:
    iterator._workers_status[worker] = False
    iterator._persistent_workers = True  # else it would not be told to end with the others


def feed(iterator: Any, indices: Iterator[Any]) -> None:
    """Give indices to an iterator whose sampler had none."""
    iterator._sampler_iter = indices
    if iterator._num_workers:
        for _ in range(iterator._prefetch_factor * iterator._num_workers):
            iterator._try_put_index()


def restart(iterator: Any, loader: Loader, sampler: object, wrap: Callable[[int, Any], Any]) -> None:
    """Begin the next epoch of persistent workers. Each is sent a message, which it echoes before this returns."""

    def put(worker: int, message: Any) -> None:
        queues[worker].put(wrap(worker, message) if isinstance(message, _ResumeIteration) else message)

    queues, iterator._index_sampler = iterator._index_queues, sampler
    iterator._index_queues = [types.SimpleNamespace(put=functools.partial(put, w)) for w in range(len(queues))]
    try:
        iterator._reset(loader)
    finally:
        iterator._index_queues = queues


# torchdata


def is_stateful(loader: Loader) -> bool:
    return "next_iter_state" in vars(loader)


def is_being_loaded(loader: Loader) -> bool:
    """Whether the program has called the loader's own load_state_dict."""
    return vars(loader).get("next_iter_state") is not None


def with_state(loader: Loader, state: object) -> Loader:
    return loader if state is None else copy_of(loader, next_iter_state=state)


def last_worker(iterator: Any) -> int:
    worker: int = iterator._last_yielded_worker_id
    return worker
