"""A report is a verdict and its findings. These fields are the JSON document's."""

from __future__ import annotations

import enum
import json
from dataclasses import asdict, dataclass

from .kernels import Candidate, Fault
from .pictures import Pictures, TraceExcerpt
from .survey import SurveyedOp

REPORT_FORMAT = 1
EVENTS_FORMAT = 1  # those of a watch, which hold findings


class Verdict(str, enum.Enum):
    SAME = "same"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"
    HEALTHY = "healthy"
    FAULTY = "faulty"

    @property
    def exit_status(self) -> int:
        return {"same": 0, "healthy": 0, "different": 1, "faulty": 1, "inconclusive": 3}[self.value]


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    note: str | None = None
    source: tuple[tuple[int, str], ...] = ()  # the line among its neighbours, as it was during the run
    is_evidence: bool = False  # it is of a log or a dump, and not of the user's code


@dataclass(frozen=True)
class Fix:
    summary: str
    pins: tuple[str, ...] = ()
    proved: bool = False
    cost: float | None = None  # the step time with the pins, over that without
    cost_within_noise: bool | None = None
    runs: int | None = None  # that agreed with the pins
    lasting: str | None = None  # how to fix it in the code
    change: tuple[str, ...] = ()  # lines of code, each led by "+", "-" or a space


@dataclass(frozen=True)
class Kernel:
    """What came of replaying an op on its captured inputs."""

    name: str | None
    replays: int
    results: int  # distinct ones
    reproducer: str


@dataclass(frozen=True)
class Drift:
    """How far apart two runs were at the end."""

    summary: str
    step: int
    losses: tuple[float | None, float | None]  # None where it is not a finite number
    weights: float | None  # the distance between sampled weights, relative to their size


@dataclass(frozen=True)
class Experiment:
    pins: tuple[str, ...]
    runs: int
    outcome: str  # "agreed", "differed" or "failed"


@dataclass(frozen=True)
class Size:
    """How far apart two runs were when they first differed."""

    summary: str
    tensors: int  # how many differ
    tensors_compared: int
    measured: str | None = None  # the tensor that the following figures are of
    elements: int | None = None
    elements_compared: int | None = None
    largest: float | None = None
    relative: float | None = None


@dataclass(frozen=True)
class Entry:
    """A tensor or other value that differs between two records or checkpoints; or a damaged value or file."""

    name: str
    summary: str
    ranks: tuple[int, ...] | None = None
    elements: int | None = None
    elements_compared: int | None = None
    ulps: int | None = None  # the largest distance, in representable values
    largest: float | None = None


@dataclass(frozen=True)
class LostState:
    """What a resume did not restore."""

    object: str
    keys: tuple[str, ...]
    checkpoint: int  # the step after which it was saved


@dataclass(frozen=True)
class Stack:
    """Where some ranks were when a job hung."""

    ranks: tuple[int, ...]
    state: str
    frames: tuple[str, ...]  # the innermost first


@dataclass(frozen=True)
class Replayed:
    """What came of the steps that a restart did again."""

    summary: str
    first: int | None = None
    last: int | None = None
    matched: bool | None = None  # None if there was nothing to compare


@dataclass(frozen=True)
class Device:
    node: str | None
    index: int | None
    pci: str | None


@dataclass(frozen=True)
class Finding:
    cause: str
    summary: str
    step: int | None = None
    ranks: tuple[int, ...] | None = None
    op: str | None = None
    module: str | None = None
    locations: tuple[Location, ...] = ()
    fix: Fix | None = None
    origin: str | None = None  # how the difference entered the trace
    size: Size | None = None
    advice: str | None = None
    output: tuple[str, ...] = ()  # the end of the job's own output, where that helps
    kernel: Kernel | None = None
    ruled_out: tuple[str, ...] = ()  # pins with which the runs still differed
    entries: tuple[Entry, ...] = ()
    state: LostState | None = None
    facts: tuple[tuple[str, str], ...] = ()  # further rows, each with its label
    action: str | None = None
    time: float | None = None  # when it was noticed, in seconds since 1970
    node: str | None = None
    lost: float | None = None  # seconds
    replayed: Replayed | None = None
    stacks: tuple[Stack, ...] = ()
    xids: tuple[int, ...] = ()
    gpus: tuple[Device, ...] = ()
    gpu_hours: float | None = None  # that were lost
    fault: Fault | None = None  # of a judged kernel
    traces: TraceExcerpt | None = None


@dataclass(frozen=True)
class Tally:
    """Over many jobs or nodes."""

    causes: dict[str, int]
    nodes: dict[str, int]  # those that recur
    mean_seconds_between: float | None
    median_seconds_between: float | None


@dataclass(frozen=True)
class Job:
    """How a watched job went, over all its attempts and requeues."""

    status: int  # with which `watch` exits
    restarts: int
    seconds: float
    productive: float | None  # the share of that time which went into steps that stand
    excluded: tuple[str, ...] = ()


@dataclass(frozen=True)
class Coverage:
    """What a verdict rests on."""

    runs: int
    ranks: int
    threads: tuple[int, ...]
    tensors: int
    devices: tuple[str, ...]
    steps_from: tuple[str, ...]
    provoked: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Report:
    format: int = REPORT_FORMAT
    guarantee: str | None
    verdict: Verdict
    summary: str
    steps: int = 0
    launches: int = 0
    findings: tuple[Finding, ...] = ()
    coverage: Coverage | None = None
    notes: tuple[str, ...] = ()
    id: str | None = None
    folder: str | None = None
    pins: tuple[str, ...] = ()  # those that the user gave
    drift: Drift | None = None
    experiments: tuple[Experiment, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()  # what a `same` rests on, beyond the coverage
    caveat: str | None = None  # what a `same` leaves open
    job: Job | None = None
    tally: Tally | None = None
    candidates: tuple[Candidate, ...] = ()
    ops: tuple[SurveyedOp, ...] = ()
    command: str | None = None  # ours, with its tokens and passwords masked
    pictures: Pictures = Pictures()  # noqa: RUF009 (it is frozen)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)
