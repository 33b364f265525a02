"""The order of sets, of directory listings, and of the results of workers."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...intercept.callers import LIBRARY, USER, is_called_by, kinds, users_call
from ...intercept.imports import when_imported
from ...intercept.listings import Entries, wrap_listing
from ...intercept.patching import set_on_class, wrap_function, wrap_method
from ...model.sources import Source
from .digests import digest
from .log import EventLog, calling_lines

_WHOLE_SET_UP_TO = 2048
_POOLS = {
    "concurrent.futures.thread": ("ThreadPoolExecutor", "__init__"),
    "concurrent.futures.process": ("ProcessPoolExecutor", "__init__"),
    "multiprocessing.pool": ("Pool", "__init__"),
    "multiprocessing.process": ("BaseProcess", "start"),
    "threading": ("Thread", "start"),
}


def watch_sets(log: EventLog) -> None:
    for kind in (set, frozenset):
        set_on_class(kind, "__iter__", _observed_iteration(log, kind.__iter__))


def _observed_iteration(log: EventLog, iterate: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    # Sets are still iterated while Python shuts down, when this module's globals are gone.
    frame_above, is_ending, kind_of, first_kind = sys._getframe, sys.is_finalizing, kinds, LIBRARY

    def __iter__(members: Any) -> Iterator[Any]:
        caller = frame_above().f_back
        if caller is not None and not is_ending() and kind_of[caller.f_code.co_filename] >= first_kind:
            head = list(itertools.islice(iterate(members), 8))
            if len(head) > 1 and (holds := _salted_by(head)):
                log.note(
                    Source.SET, holds, lambda: _order_of(list(itertools.islice(iterate(members), _WHOLE_SET_UP_TO + 1)))
                )
        return iterate(members)

    return __iter__


def _order_of(members: list[Any]) -> dict[str, int]:
    digests = [digest(member) for member in members]
    return {"value": hash(tuple(digests)), "content": sum(digests) if len(digests) <= _WHOLE_SET_UP_TO else 0}


def _salted_by(members: list[Any]) -> str | None:
    """What makes the order of a set of these vary: `strings`, `objects` that can be pinned, or other `addresses`."""
    flat = [part for member in members for part in (member if type(member) is tuple else (member,))]
    kind: Any = next((type(part) for part in flat if not issubclass(type(part), int | float)), None)
    if kind is None:
        return None
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "compile") and issubclass(kind, torch.Tensor | torch.nn.Module):
        return "tensors" if issubclass(kind, torch.Tensor) else "modules"
    if kind.__hash__ is not object.__hash__:
        return "strings"  # or things that hash a string, such as paths and enums
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return "objects" if file and kinds[file] == USER else "addresses"


def watch_listings(log: EventLog) -> None:
    def note(names: list[Any]) -> None:
        def order() -> dict[str, int]:  # not the names, which may hold a job's id
            return {"value": hash(tuple(sorted(range(len(names)), key=names.__getitem__))), "content": len(names)}

        if len(names) > 1 and not is_called_by("shutil"):
            log.note(Source.LISTING, "listing", order)

    def list_names(original: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        names = original(*args, **kwargs)
        note(names)
        return names

    def scan(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Entries:
        with original(*args, **kwargs) as found:
            entries = list(found)
        note([entry.name for entry in entries])
        return Entries(entries)

    wrap_listing("listdir", list_names)
    wrap_listing("scandir", scan)


def watch_workers(log: EventLog) -> None:
    def start(name: str, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if users_call("multiprocessing.context", "multiprocessing.dummy", "multiprocessing.pool"):
            log.note(Source.WORKERS, name)
        original(*args, **kwargs)

    def take(source: Source, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        item = original(*args, **kwargs)
        if source is Source.ARRIVAL or users_call():
            log.note(source, name, lambda: {"value": digest(item)})
        return item

    def as_completed(original: Callable[..., Iterator[Any]], fs: Any, timeout: float | None = None) -> Iterator[Any]:
        turns = {future: turn for turn, future in enumerate(fs)}
        for future in original(turns, timeout):
            log.note(Source.ARRIVAL, "as_completed", functools.partial(dict, value=turns[future]))
            yield future

    def watch(module: str, owner: str, method: str, around: Callable[..., Any]) -> None:
        when_imported(module, lambda loaded: wrap_method(getattr(loaded, owner), method, around))

    for module, (owner, method) in _POOLS.items():
        watch(module, owner, method, functools.partial(start, owner.removeprefix("Base")))
    for module in ("queue", "multiprocessing.queues"):
        watch(module, "Queue", "get", functools.partial(take, Source.QUEUE, "Queue.get"))
    unordered = functools.partial(take, Source.ARRIVAL, "imap_unordered")
    watch("multiprocessing.pool", "IMapUnorderedIterator", "__next__", unordered)
    when_imported("concurrent.futures", lambda futures: wrap_function(futures, "as_completed", as_completed))
    when_imported("torch", functools.partial(_watch_loaders, log))


def _watch_loaders(log: EventLog, torch: Any) -> None:
    from ... import torch_private

    made_at: dict[int, Any] = {}  # by the id of a loader's dataset, which its iterators know

    def make(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if not getattr(loader, "in_order", True):
            made_at[id(loader.dataset)] = calling_lines()[:1]

    def arrive(dataset: object, turn: int) -> None:
        lines = (*made_at.get(id(dataset), ()), *calling_lines()[:1])
        log.note(Source.ARRIVAL, "a DataLoader with in_order=False", lambda: {"value": turn}, lines)

    wrap_method(torch.utils.data.DataLoader, "__init__", make)
    torch_private.on_unordered_batch(arrive)
