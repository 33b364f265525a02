"""Finds, from the ranks that timed out, the one that they waited for. It is often the one that says nothing."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from ...model.wording import duration, ranks_in_words
from ..naming import MEND_THE_MISMATCH
from .exits import number_in
from .signs import Episode, Sign

_SAME_ON_ALL_RANKS = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_COLLECT = (
    "To find the rank, add the logs of all nodes, their kernel logs, and the flight recorder's dumps: "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_NCCL_TRACE_BUFFER_SIZE=2000 write them."
)
_LOOK = (
    "Look at what it did last: work that it does alone, such as saving or evaluating, may outlast the timeout. "
    "Otherwise add its node's kernel log."
)


@dataclass(frozen=True)
class Wait:
    summary: str
    happened: str
    culprits: tuple[int, ...] | None
    advice: str
    is_mismatch: bool = False


def seconds_waited(timeouts: list[Sign]) -> float:
    return max((number_in(sign.fields, "milliseconds") or 0 for sign in timeouts), default=0) / 1000


def wait_of(episode: Episode, timeouts: list[Sign]) -> Wait:
    waiting, fields = sorted(episode.ranks_of(*timeouts)), timeouts[0].fields
    seconds = seconds_waited(timeouts)
    who = ranks_in_words(waiting) if waiting else "the job"
    happened = f"{who} timed out"
    what = f"{fields['op']} {fields.get('number', '')}".strip() if "op" in fields else "a collective"
    began = f"{happened.capitalize()}{f' after {duration(seconds)}' * bool(seconds)} in {what}"
    if named := next((sign.fields["absent"] for sign in timeouts if "absent" in sign.fields), None):
        culprits = tuple(int(rank[:9]) for rank in named.split(", "))
    else:
        culprits = _silent(episode, set(waiting))
        if episode.is_merged and len(culprits) > 1 and episode.gpus.keys().isdisjoint(culprits):
            unheard = f"Either {ranks_in_words(culprits)} never joined, or their logs are missing."
            return Wait(f"{began}. {unheard}", happened, None, _COLLECT)
    if culprits:
        return Wait(f"{began}, which {ranks_in_words(culprits)} never joined.", happened, culprits, _LOOK)
    if calls := _mismatch(episode, timeouts):
        (most, usual), (fewest, odd) = calls[0], calls[-1]
        summary = f"{began}: {ranks_in_words(fewest)} called {odd}, but {ranks_in_words(most)} called {usual}."
        return Wait(summary, happened, tuple(fewest) if len(fewest) < len(most) else None, MEND_THE_MISMATCH, True)
    return Wait(f"{began}. The logs do not show which rank was waited for.", happened, None, _COLLECT)


def _silent(episode: Episode, waiting: set[int]) -> tuple[int, ...]:
    """If many are silent, their logs are missing, or their launcher ended them before they could speak."""
    told = [end.rank + 1 for end in episode.exits.values() if end.rank is not None]
    started = len(episode.closed | {end.pid for end in episode.exits.values() if end.pid and end.local is not None})
    size = max(episode.size, started, *told, max(episode.ranks, default=-1) + 1)
    if not waiting or (len(waiting) == 1 and 2 not in (episode.size, started)) or size > 4 * len(waiting):
        return ()
    silent = set(range(size)) - waiting
    if len(silent) > max(size // 4, 1):  # some of them may only have lost touch with those that gave up
        silent -= episode.ranks_of(*(s for s in episode.of_role("echo") if s.is_exception))
    return tuple(sorted(silent)) if len(silent) <= max(size // 4, 1) else ()


def _mismatch(episode: Episode, timeouts: list[Sign]) -> list[tuple[list[int], str]]:
    """The calls that ranks made under one number, the commonest first. Only if that is so of all the ranks."""
    if len({sign.fields.get("number") for sign in timeouts}) != 1 or "number" not in timeouts[0].fields:
        return []
    calls = collections.defaultdict[str, set[int]](set)
    for sign in timeouts:
        op, elements = sign.fields["op"], sign.fields.get("elements")
        if op in ("SEND", "RECV", "COALESCED"):
            return []
        calls[f"{op} on {elements} elements" if op in _SAME_ON_ALL_RANKS and elements else op] |= episode.ranks_of(sign)
    found = sorted(((sorted(ranks), call) for call, ranks in calls.items() if ranks), key=lambda pair: -len(pair[0]))
    return found if len(found) > 1 else []
