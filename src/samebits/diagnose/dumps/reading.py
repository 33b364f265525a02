"""Reads a dump down to the little that shows a hang. No object is ever imported or called."""

from __future__ import annotations

import concurrent.futures
import contextlib
import faulthandler
import gc
import io
import json
import multiprocessing
import pickle
import re
import resource
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...model.errors import SamebitsError
from ...model.platforms import usable_cores
from ..text.sources import open_source
from .progress import Entry, group_of, number_of, unfinished

MAX_BYTES = 64 << 20
_ROOM_BYTES, _SECONDS, _MOST_WORKERS = 1 << 30, 20, 4  # a short pickle can ask for any amount of either
_KEPT_CALLS = 64  # of a group
_PICKLE = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?[}\]c(\x8c]", re.DOTALL)
_KEYS = re.compile(rb"pg_config|pg_status|profiling_name")
_OPENING = re.compile(rb'"(?:entries|nccl_comm_state|pg_config)"')  # JSON has no "entries" if there are none
_NOT_THE_USERS = re.compile(r"-packages/|/lib/python\d|^<|/torch/distributed/|^\?\?|\.(?:cpp|h|c|cc)$")


class Call(NamedTuple):
    group: str
    number: int  # in the group
    op: str
    shape: str
    is_done: bool
    peer: int | None  # its place in the group, for a send or a receive
    time: float
    frames: tuple[tuple[str, int], ...]  # in the user's code, the innermost first


@dataclass(frozen=True)
class Dump:
    file: str
    calls: tuple[Call, ...]  # those that are not done, and the last of each group
    members: dict[str, str]  # the ranks of each group, as written
    titles: dict[str, str]
    ids: dict[str, str]  # under which this rank keeps the counts of a group
    counts: dict[str, tuple[int, int]]  # enqueued and completed, by id
    is_gloo: bool


def is_dump(head: bytes) -> bool:
    is_json = head.lstrip().startswith(b"{") and _OPENING.search(head, 0, 4096) is not None
    return (is_json or _PICKLE.match(head) is not None) and _KEYS.search(head) is not None


def is_pickle(head: bytes) -> bool:
    return _PICKLE.match(head) is not None


class _PlainUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(data), 1 << 17))  # without peek(), it calls read() for each item

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for the object {module}.{name}, and a dump holds only plain data")


def read_dumps(sources: Sequence[tuple[str, bytes | None]]) -> Iterator[Dump | str]:
    """Each is a path, or a name with its content. Gives a dump, or why there is none."""
    done, workers = 0, min(usable_cores(), _MOST_WORKERS, 1 + len(sources) // 16)
    while done < len(sources):
        context = multiprocessing.get_context("fork")
        with concurrent.futures.ProcessPoolExecutor(workers, context, _confine) as pool:
            try:
                for result in pool.map(_read, sources[done:], chunksize=8 if workers > 1 else 1):
                    done += 1
                    yield result
            except concurrent.futures.BrokenExecutor:
                if workers == 1:
                    yield f"{sources[done][0]} is no dump that can be read: it takes too much time or memory."
                    done += 1
                workers = 1


def _confine() -> None:
    gc.disable()
    faulthandler.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + _ROOM_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _read(source: tuple[str, bytes | None]) -> Dump | str:
    name, data = source
    signal.alarm(_SECONDS)
    try:
        if data is None:
            with open_source(name) as opened:
                data = opened.whole(MAX_BYTES)
        if data is None:
            return f"{name} is a dump of over {MAX_BYTES >> 20} MiB, which is too large to read."
        return _condensed(name, _PlainUnpickler(data).load() if is_pickle(data) else json.loads(data))
    except SamebitsError as error:
        return f"{error}."
    except MemoryError:
        return f"{name} is no dump that can be read: it takes too much memory."
    except Exception as error:  # damaged bytes can make the unpickler raise nearly anything
        return f"{name} is a dump that is cut off or damaged: {str(error)[:200] or type(error).__name__}."
    finally:
        signal.alarm(0)


def _condensed(name: str, dump: dict[str, Any]) -> Dump:
    counts = {
        str(key): (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for key, status in (dump.get("pg_status") or {}).items()
    }
    every = dump.get("entries") or ()
    last = {(group_of(entry), bool(entry.get("is_p2p"))): entry for entry in every}
    pending: dict[Any, list[Entry]] = {}
    for entry in unfinished(every, counts):
        pending.setdefault(group_of(entry), []).append(entry)
    are_pending = {id(entry) for entries in pending.values() for entry in entries}
    kept = {id(entry): (group, entry) for group, entries in pending.items() for entry in entries[:_KEPT_CALLS]}
    kept |= {id(entry): (group, entry) for (group, _), entry in last.items()}
    ordered = sorted(kept.values(), key=lambda pair: pair[1].get("record_id", 0))
    configs = {str(key): config for key, config in (dump.get("pg_config") or {}).items()}
    return Dump(
        name,
        tuple(_call(str(group), entry, id(entry) not in are_pending) for group, entry in ordered),
        {key: str(config.get("ranks", "")) for key, config in configs.items()},
        {key: str(config.get("desc", ""))[:100] for key, config in configs.items()},
        {str(group): str(entry.get("pg_id")) for group, entry in ordered},
        counts,
        any(str(entry.get("profiling_name")).startswith("gloo") for _, entry in ordered),
    )


def _call(group: str, entry: Entry, is_done: bool) -> Call:
    op = str(entry.get("profiling_name", "a collective")).rpartition(":")[2][:100]
    is_between_two = bool(entry.get("is_p2p")) or op.startswith(("send", "recv"))
    peer = re.search(r"(?:->|<-)(\d{1,7})$", op)
    places = ((str(f.get("filename", "")), int(f.get("line", 0))) for f in (entry.get("frames") or ())[:200])
    return Call(
        group,
        number_of(entry, is_between_two),
        op,
        f"{entry.get('input_sizes')} of {', '.join(dict.fromkeys(map(str, entry.get('input_dtypes') or ())))}"[:200],
        is_done,
        (int(peer[1]) if peer else -1) if is_between_two else None,
        int(entry.get("time_created_ns") or 0) / 1e9,
        tuple(place for place in places if not _NOT_THE_USERS.search(place[0]))[:3],
    )
