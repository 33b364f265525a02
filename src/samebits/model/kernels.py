"""What `samebits kernel` found out. These fields are the JSON document's (docs/reference/formats.md)."""

from __future__ import annotations

from dataclasses import dataclass

FORWARD, BACKWARD = "forward", "backward"
QUESTIONS = ("deterministic", "invariant", "right", "honest", "fast")


@dataclass(frozen=True)
class Input:
    """Enough to make the arguments again: `inputs()` under `seed`, then the changes."""

    seed: int
    arguments: tuple[str, ...] = ()  # such as float32[64, 128]
    scale: float = 1.0
    resized: tuple[int, int] | None = None  # every dimension of the first size has the second
    change: str | None = None

    @property
    def summary(self) -> str:
        parts = [f"seed {self.seed}"]
        if self.scale != 1:
            parts.append(f"scaled by {self.scale:.4g}")
        if self.resized:
            parts.append("size {} made {}".format(*self.resized))
        return ", ".join(filter(None, [*parts, self.change]))


@dataclass(frozen=True)
class Mismatch:
    """The worst element of a result. Its values are text, since JSON has no NaN."""

    result: str
    index: tuple[int, ...]
    got: str
    expected: str
    elements: int  # that are off
    elements_compared: int


@dataclass(frozen=True)
class Fault:
    question: str | None  # None if the kernel crashed, hung or raised
    reason: str
    direction: str = FORWARD
    input: Input | None = None
    mismatch: Mismatch | None = None
    candidate: str | None = None


@dataclass(frozen=True)
class Answer:
    question: str
    direction: str
    passed: bool | None  # None if it could not be judged
    summary: str
    binding: bool = True  # whether a failure makes the kernel faulty


@dataclass(frozen=True)
class Trial:
    """A comparison with the reference in float64."""

    input: Input
    direction: str
    passed: bool
    error: float | None  # in multiples of the reference's own; None if it is infinite
    factor: float  # the multiple that is allowed


@dataclass(frozen=True)
class Interval:
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Roofline:
    bytes: int
    flops: int
    bytes_per_second: float
    flops_per_second: float | None
    seconds: float  # the least that the work can take
    bound: str  # "memory" or "compute"
    share: float | None  # None if the reference beats the limit too, as one that reads a part of its input does
    suspect: bool


@dataclass(frozen=True)
class Timing:
    direction: str  # the backward pass is timed together with the forward pass
    rounds: int
    confidence: float
    seconds: Interval
    reference_seconds: Interval | None = None
    speedup: Interval | None = None
    compiled_seconds: Interval | None = None
    speedup_over_compiled: Interval | None = None
    roofline: Roofline | None = None


@dataclass(frozen=True)
class Candidate:
    name: str
    verdict: str
    rank: int | None = None
    answers: tuple[Answer, ...] = ()
    trials: tuple[Trial, ...] = ()
    timings: tuple[Timing, ...] = ()
    weak_problem: bool = False
    platform: str | None = None
    seconds: float = 0.0  # that the judging took
