"""What a process leaves behind, and its file format (docs/reference/formats.md)."""

from __future__ import annotations

import enum
import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .platforms import Platform

RECORD_FORMAT = 1
RECORD_SUFFIX = ".record"
STACK_SUFFIX = ".stack"
PROBE_FAILED = "samebits: the probe has stopped: "  # in the job's output, for when the record cannot be written
MAGIC = b"samebits"
FILE_HEADER = struct.Struct("<8sI")
FRAME_HEADER = struct.Struct("<cII")  # type, size of the payload, CRC-32 of type and payload
STEP_HEADER = struct.Struct("<IIdd")  # number, threads, time, loss
MAX_FRAME_BYTES = 256 << 20


class Frame(bytes, enum.Enum):
    PROCESS = b"P"  # a Python process has started
    TORCH = b"I"  # it has begun to import torch
    TRAINER = b"R"  # it is about to report its first step
    SLOTS = b"L"  # the meaning of the fingerprints in the steps that follow
    TASK = b"J"  # the task of a thread pool that made the next step
    STEP = b"S"
    TRACE = b"T"
    SAMPLES = b"V"
    SOURCE = b"O"  # something outside torch's ops that can vary
    REPLAY = b"K"  # what came of replaying a captured op
    WEIGHTS = b"W"  # a few values of the weights at a late step, to measure drift
    PLATFORM = b"M"  # the versions, the hardware and the numerical signature
    SHARING = b"G"  # which tensors other ranks are meant to hold too
    WORK = b"D"  # what a rank's part of a step was made of
    FETCH = b"F"  # a batch that a DataLoader has made
    CHECKPOINTING = b"U"  # a save, a load, or something else that bears on a resume
    LAUNCH = b"A"  # which `samebits run` started the process
    CHANNEL = b"C"  # how the steps under one key of a recording are laid out
    RESUMPTION = b"N"  # after how many of a recording's steps a launch took over
    STOP = b"Z"  # the steps that were asked for are done
    EXIT = b"X"  # a trainer is ending by itself
    ERROR = b"E"  # the probe failed, so the evidence is incomplete


class Kind(str, enum.Enum):
    """What a fingerprint is of, in the order in which a step brings them about."""

    BATCH = "batch"
    EARLIER_LOSSES = "earlier-losses"
    LOSS = "loss"
    GRADIENT = "gradient"
    WEIGHT = "weight"
    BUFFER = "buffer"
    OPTIMIZER = "optimizer"
    MARKED = "marked"  # given to samebits.step()
    COMPANION = "companion"  # a weight or buffer of a module that is not being trained, such as an average
    SETTINGS = "settings"
    GENERATOR = "generator"


# "The same bits" means these. The others are evidence.
DECISIVE = frozenset({Kind.LOSS, Kind.GRADIENT, Kind.WEIGHT, Kind.BUFFER, Kind.OPTIMIZER, Kind.MARKED})
BEFORE_UPDATE = frozenset({Kind.LOSS, Kind.GRADIENT})
UNNAMED = "tensor "  # begins the name of a weight that belongs to no module


class Slot(NamedTuple):
    kind: Kind
    name: str

    @property
    def key(self) -> str:
        return f"{self.kind.value}:{self.name}"


Names = tuple[tuple[Kind, tuple[str, ...]], ...]  # slots in runs of one kind, which are quicker to compare


@dataclass(frozen=True)
class Step:
    number: int
    slots: tuple[Slot, ...]
    fingerprints: Sequence[int]
    loss: float = float("nan")
    threads: int = 1
    time: float = 0.0
    task: tuple[str, int] | None = None  # its name, and which of its steps this is

    def by_slot(self) -> dict[Slot, int]:
        return dict(zip(self.slots, self.fingerprints, strict=True))

    def fingerprints_of(self, *kinds: Kind) -> list[int]:
        return [value for slot, value in self.by_slot().items() if slot.kind in kinds]


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    parent: int
    started: float
    python: str


@dataclass(frozen=True)
class Trainer:
    """A process that steps."""

    rank: int | None  # None outside any process group or launcher
    world_size: int | None
    worker: tuple[int, ...]  # its place in the tree of multiprocessing's children
    torch: str
    devices: tuple[str, ...]
    kernel: str  # the instruction set of the C kernel, or "portable"
    steps_from: str  # "optimizer", "backward" or "marker"
    string_hash: int  # these two show whether a variation took effect
    fresh_memory: int | None
    in_pool: bool = False  # a pool gives it tasks, in an order that need not repeat
    threaded: bool = False  # several of its threads step side by side, outside a pool
    delayed: bool = False  # it has threads or workers whose timing was provoked
    tasks_overlap: bool = False  # tasks of a thread pool step side by side


@dataclass(frozen=True)
class Replay:
    results: int = 0  # distinct ones
    replays: int = 0
    kernel: str | None = None
    error: str | None = None


@dataclass
class Record:
    """Everything that one process reported."""

    path: str
    process: Process | None = None
    imports_torch: bool = False
    trainer: Trainer | None = None
    steps: list[Step] = field(default_factory=list)
    exit: str | None = None  # how it failed; "" after a clean end; None if it was cut off
    errors: list[str] = field(default_factory=list)
    replay: Replay | None = None
    platform: Platform | None = None

    @property
    def last_step(self) -> int:
        return self.steps[-1].number if self.steps else 0

    @property
    def rank(self) -> int:
        return (self.trainer.rank or 0) if self.trainer else 0


def world_size_of(records: Iterable[Record]) -> int:
    """As their process group has it. Some of its ranks may have left no record."""
    return max((record.trainer.world_size or 1 for record in records if record.trainer), default=1)


def encode_header() -> bytes:
    return FILE_HEADER.pack(MAGIC, RECORD_FORMAT)


def frame_check(kind: bytes, payload: bytes) -> int:
    return zlib.crc32(payload, zlib.crc32(kind))


def encode_frame(kind: Frame, payload: bytes = b"") -> bytes:
    return FRAME_HEADER.pack(kind.value, len(payload), frame_check(kind.value, payload)) + payload


def encode_json(kind: Frame, value: object) -> bytes:
    return encode_frame(kind, json.dumps(value, separators=(",", ":")).encode())


def encode_step(number: int, fingerprints: Sequence[int], loss: float, threads: int, time: float) -> bytes:
    head = STEP_HEADER.pack(number, threads, time, loss)
    return encode_frame(Frame.STEP, head + struct.pack(f"<{len(fingerprints)}Q", *fingerprints))
