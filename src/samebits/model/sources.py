"""What the probe sees of the sources of variation outside torch's ops (docs/reference/formats.md)."""

from __future__ import annotations

import enum
from dataclasses import dataclass

Place = tuple[str, int]
Span = tuple[int, int, int, int]  # first line, last line, first column, end column


class Source(str, enum.Enum):
    DRAW = "draw"
    SEED = "seed"  # a generator is given a seed
    RESEED = "reseed"  # a generator takes its seed from the system
    ENTROPY = "entropy"  # the program takes bytes from the system
    CLOCK = "clock"
    PROCESS_ID = "process-id"
    SET = "set"
    LISTING = "listing"
    ARRIVAL = "arrival"  # a result is taken from workers, by a call that can be made to wait its turn
    QUEUE = "queue"
    WORKERS = "workers"  # a pool, thread or process is started
    ALLOCATION = "allocation"
    THREAD_COUNT = "thread-count"
    MODULES = "modules"  # no source: its lines are the user's files that are loaded


class Seeding(str, enum.Enum):
    """What a generator's state goes back to, at the moment of a draw."""

    NEVER = "never"
    FORK = "fork"  # Python reseeds its generator in a forked child
    SYSTEM = "system"
    GIVEN = "given"
    PRIVATE = "private"  # not a global generator, so not known


@dataclass(frozen=True)
class Event:
    source: Source
    name: str  # the function; for a set, what it holds
    lines: tuple[Place, ...]  # the user's, innermost first
    direct: bool  # no library stands between the user's line and the call
    call: int  # how many such calls this thread had made there before
    value: int  # a digest of what came out, or of a generator's state before a draw
    span: Span | None = None  # of the expression in the innermost line, from Python 3.11 on
    content: int = 0  # of a set or a listing, whatever its order
    library: str = ""  # whose generator
    generator: int = 0  # tells a process's private generators apart
    seeding: Seeding | None = None
    reseeded_at: tuple[Place, ...] | None = None  # where a private generator took its seed from the system
    worker: tuple[int, ...] = ()  # the process's place in the tree of multiprocessing's children
    thread: str = ""
    step: int = 0
    op: int = 0  # how many ops the trace held at that moment
