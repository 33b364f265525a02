"""Tells which of a recording's streams make up the job, when it has failed and was started again."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ..model.errors import FormatError
from ..model.records import Record
from .scanning import Scan
from .streams import Stream

_WATCHED = "watched"  # in place of the launches of one watched job


def trainers_in(path: str, scan: Scan) -> tuple[list[Stream], list[Stream], bool]:
    """The streams that count, those that resumed from other weights, and whether the job started afresh."""
    streams = [stream for stream in scan.streams.values() if stream.checks and _is_described(stream.record)]
    if scan.damage is not None and _may_hold_restarts(scan, streams):
        # A rank's first attempt may be what was lost, and a later one counts its steps from 1 again.
        anchored = {_place(stream) for stream in streams if stream.offsets[0] < scan.damage}
        streams = [stream for stream in streams if _place(stream) in anchored]
    return _attempts(path, _joined(streams, scan.resumptions))


def _may_hold_restarts(scan: Scan, whole: list[Stream]) -> bool:
    begun = [s for s in scan.streams.values() if s.channels or s.record.process or s.record.trainer]
    return any(scan.resumptions.values()) or len(begun) > len(set(map(_place, whole)))


def _joined(streams: list[Stream], resumptions: dict[str, int]) -> list[Stream]:
    """By rank, with the attempts of a watched job made into the one run that they add up to."""
    joined: list[Stream] = []
    for _, group in itertools.groupby(sorted(streams, key=_place), _place):
        own, unused = list[Stream](), dict(resumptions)
        for stream in group:
            after = unused.pop(stream.launch, None)
            if after == 0 and own:
                own = []
            elif after is not None and own and _can_continue(own[-1], stream, after):
                stream = own.pop().continued_by(stream, after)
            own.append(replace(stream, launch=_WATCHED) if resumptions else stream)
        joined += own
    return joined


def _can_continue(earlier: Stream, later: Stream, after: int) -> bool:
    sizes = {stream.record.trainer and stream.record.trainer.world_size for stream in (earlier, later)}
    return len(sizes) == 1 and earlier.first_step <= after <= earlier.last_step


def _is_described(record: Record) -> bool:
    return record.trainer is not None and record.process is not None


def _place(stream: Stream) -> tuple[int, tuple[int, ...]]:
    return stream.record.rank, stream.record.trainer.worker if stream.record.trainer else ()


def _attempts(path: str, streams: list[Stream]) -> tuple[list[Stream], list[Stream], bool]:
    """A trainer that begins after another has failed in its place is a restart, and counts its steps from 1 again."""
    kept: list[Stream] = []
    resumed: list[Stream] = []
    started_over = False
    for (rank, _), group in itertools.groupby(streams, _place):
        first, *later = group
        kept.append(first)
        for previous, stream in itertools.pairwise([first, *later]):
            if stream.launch != first.launch:
                raise FormatError(f"{path} holds rank {rank} of several runs; give each run a file of its own")
            has_failed = previous.record.exit != "" and not previous.is_stopped
            if not has_failed or previous.offsets[-1] > stream.offsets[0]:
                (resumed if previous in resumed else kept).append(stream)
            elif stream.checks[:2] == kept[-1].checks[:2]:
                kept[-1], started_over = stream, True
            else:
                resumed.append(stream)
    return kept, resumed, started_over
