"""What a report's pictures are drawn from. These fields are the JSON document's, and all are bounded in size."""

from __future__ import annotations

from dataclasses import dataclass

# The cells of a map. Of a layer, PARTLY means some of its tensors; of a rank, other tensors than its loss.
SAME, PARTLY, WHOLLY, UNCOMPARED = "=", "+", "#", "."

STARTING, TRAINING, REPLAYING, SAVING = "starting", "training", "replaying", "saving"
FAULT, SYMPTOM, REMARK = "fault", "symptom", "remark"


@dataclass(frozen=True)
class MapRow:
    name: str
    cells: str  # one for each of the map's steps


@dataclass(frozen=True)
class Divergence:
    """Where two runs parted, and how that spread. The losses and the layers are those of one rank."""

    step: int
    runs: tuple[str, str]
    rank: int | None = None  # None if there is only one
    losses: tuple[tuple[int, float | None, float | None], ...] = ()  # by step; None where there is no finite one
    losses_must_match: bool = True  # not those of ranks that have other data
    steps: tuple[int, ...] = ()  # the maps' columns
    layers: tuple[MapRow, ...] = ()
    ranks: tuple[MapRow, ...] = ()


@dataclass(frozen=True)
class TracedOp:
    name: str
    place: str | None  # the user's file and line
    module: str | None
    backward: bool
    arguments: str  # those that are no tensors
    result: str  # its dtype and shape
    bits: str | None  # a short fingerprint of its results


@dataclass(frozen=True)
class TraceRow:
    ops: tuple[TracedOp | None, TracedOp | None]
    differs: bool | None  # None if the results were not compared
    is_culprit: bool = False


@dataclass(frozen=True)
class TraceExcerpt:
    """The ops of two runs around the one at which they part."""

    runs: tuple[str, str]
    rows: tuple[TraceRow, ...]


@dataclass(frozen=True)
class Span:
    """A stretch of a watched job's time, in seconds since 1970."""

    kind: str
    start: float
    end: float
    steps: tuple[int, int] | None = None  # the first and the last


@dataclass(frozen=True)
class Event:
    """Something that a source of `diagnose` tells of."""

    kind: str
    lane: str  # a node; or a file, where none is named
    summary: str
    time: float | None = None
    has_year: bool = True  # else the time is kept in 2000
    place: str | None = None  # the file and the line
    text: str | None = None
    finding: int | None = None  # which of the report's findings cites it, from 0


@dataclass(frozen=True)
class Pictures:
    divergence: Divergence | None = None
    spans: tuple[Span, ...] = ()
    events: tuple[Event, ...] = ()
    left_out: int = 0  # spans or events, for their number
