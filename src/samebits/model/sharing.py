"""What the probe notes so that ranks can be compared with each other (docs/reference/replicas.md)."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from .sources import Place

Lines = tuple[Place, ...]  # the user's, innermost first

# The parts of a tensor that are fingerprinted. Any other part is a key of an optimizer's state.
VALUE, GRADIENT = "(value)", "(gradient)"
SETTINGS = "(settings)"  # no tensor: what a traced run watches when the optimizer's settings differ
MARK = "@"  # begins the names that a moment gives tensors in a trace


class At(str, enum.Enum):
    """The moments of a step, in their order."""

    START = "start"  # the first backward pass begins
    PASS = "pass"  # a backward pass has ended
    READY = "ready"  # the optimizer is about to update; not seen if it is given a closure
    DONE = "done"


class Use(str, enum.Enum):
    TRAINED = "trained"
    FROZEN = "frozen"
    BUFFER = "buffer"
    COMPANION = "companion"  # of a module that is not being trained


class Standing(str, enum.Enum):
    """What a wrapper does about a tensor inside it."""

    MANAGED = "managed"
    IGNORED = "ignored"  # at the user's wish
    LATE = "late"  # added or unfrozen after wrapping, so that its gradient is not reduced
    BROADCAST = "broadcast"  # a buffer that is overwritten from one rank before each forward pass
    AVERAGED = "averaged"  # for local SGD, gradients stay local after a warm-up


class Route(str, enum.Enum):
    """How a forward pass went through DistributedDataParallel."""

    SYNCED = "synced"
    NO_SYNC = "no-sync"
    BYPASSED = "bypassed"


@dataclass(frozen=True)
class Wrapping:
    by: str  # "DDP", "DTensor" or "FSDP"
    ranks: tuple[int, ...]  # those that hold the same tensor or shard, this one included
    standing: Standing = Standing.MANAGED
    lines: Lines = ()
    wrapper: int = 0  # which of the rank's DDP wrappers


@dataclass(frozen=True)
class Held:
    """A tensor that a rank holds. A later description of the same number replaces an earlier one."""

    number: int
    name: str
    use: Use
    dtype: str
    shape: tuple[int, ...]
    is_uniform: bool = False  # when first seen, all its elements were equal, so any rank would have made the same
    optimizer: int | None = None
    wrapping: Wrapping | None = None
    lines: Lines = ()  # where it was made


@dataclass(frozen=True)
class Forward:
    wrapper: int
    route: Route
    lines: Lines
    no_sync_lines: Lines = ()


@dataclass(frozen=True)
class Reduction:
    """The program has all-reduced a tensor itself."""

    number: int
    part: str
    ranks: tuple[int, ...]
    lines: Lines


@dataclass(frozen=True, order=True)
class Exchange:
    """The program has passed activations within a group, as tensor, expert and pipeline parallelism do."""

    ranks: tuple[int, ...]
    is_point_to_point: bool


@dataclass(frozen=True)
class Change:
    """In a traced run, the watched value got this fingerprint while these lines ran."""

    lines: Lines
    fingerprint: int


@dataclass(frozen=True)
class Group:
    """One of an optimizer's parameter groups."""

    numbers: tuple[int, ...]
    settings: dict[str, str]
    lines: Lines  # where the optimizer was made
    scheduler_lines: Lines = ()


@dataclass(frozen=True)
class Moment:
    """A rank's fingerprints at one moment, and what it has done since the last."""

    at: At
    step: int
    serial: int  # also names its mark in a trace
    lines: Lines = ()
    fingerprints: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # by part, then by tensor's number
    held: tuple[Held, ...] = ()
    forwards: tuple[Forward, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    exchanges: tuple[Exchange, ...] = ()
    groups: tuple[Group, ...] = ()  # of the optimizer that has just stepped
    changes: tuple[Change, ...] = ()
    framework: str | None = None


def mark_name(serial: int, number: int, part: str) -> str:
    return f"{MARK}{serial}:{number}:{part}"


def marked_by(name: str) -> tuple[int, str]:
    """The tensor's number and the part."""
    _, number, part = name.split(":", 2)
    return int(number), part
