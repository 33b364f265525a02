"""Finds where two recordings part. Only steps whose checks differ are decoded, and `analysis.compare` judges those."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..analysis.compare import Difference, first_difference, pair_within_rank, rank_numbering, tasks_overlap
from ..model.records import Kind
from ..runs.streams import Stream

StreamPair = tuple[Stream, Stream]

_STRIDE = 1024  # checks that are compared at once


def pair_streams(first: Sequence[Stream], second: Sequence[Stream]) -> list[StreamPair]:
    """By rank."""
    ranks: dict[int, tuple[list[Stream], list[Stream]]] = defaultdict(lambda: ([], []))
    for side, streams in enumerate((first, second)):
        for stream in streams:
            ranks[stream.record.rank][side].append(stream)
    return [pair for sides in ranks.values() for pair in pair_within_rank(*sides, lambda a, b: a.checks == b.checks)]


def earliest_differences(pairs: Sequence[StreamPair]) -> list[Difference]:
    """Those of the first step at which any trainer differs, by rank."""
    rank_of = rank_numbering([ours.record for ours, _ in pairs])
    found: list[Difference] = []
    for pair in pairs:
        if difference := _first_difference(pair, rank_of(pair[0].record), found[0].step if found else sys.maxsize):
            found = [*found, difference] if found and found[0].step == difference.step else [difference]
    return sorted(found, key=lambda difference: difference.rank)


def _first_difference(pair: StreamPair, rank: int, limit: int) -> Difference | None:
    def judge(first: int, last: int) -> Difference | None:
        records = pair[0].with_steps(first, last), pair[1].with_steps(first, last)
        difference = first_difference(records, rank, edited=True)
        return difference if difference and difference.step <= limit else None

    if tasks_overlap([stream.record for stream in pair]):  # their steps are matched by task, not by number
        return judge(0, sys.maxsize)
    last = min(limit, *(stream.last_step for stream in pair))
    renamings = set()
    for number in _doubtful_steps(pair, last):
        (our_seed, ours), (their_seed, theirs) = (stream.compared(number) for stream in pair)
        if ours == theirs and (our_seed == their_seed or (our_seed, their_seed) in renamings):
            continue
        if difference := judge(number, number):
            return difference
        if ours == theirs:
            renamings.add((our_seed, their_seed))
        elif _companions_differ(pair, number):  # whether that counts depends on their history
            return judge(0, last)
    return None


def _doubtful_steps(pair: StreamPair, last: int) -> Iterator[int]:
    """Those whose 32-bit checks differ; and the last, which a difference that they missed would have reached."""
    first = max(stream.first_step for stream in pair)
    for start in range(first, last, _STRIDE):
        ours, theirs = (s.checks[start - s.first_step : min(start + _STRIDE, last) - s.first_step] for s in pair)
        if ours != theirs:
            yield from (number for number, (a, b) in enumerate(zip(ours, theirs, strict=True), start) if a != b)
    if first <= last:
        yield last


def _companions_differ(pair: StreamPair, number: int) -> bool:
    ours, theirs = (stream.step(number).by_slot() for stream in pair)
    return any(slot.kind is Kind.COMPANION and theirs.get(slot, value) != value for slot, value in ours.items())
