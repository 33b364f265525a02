"""What the probe notes of a rank's part of each step, to compare world sizes (docs/reference/world-size.md)."""

from __future__ import annotations

from dataclasses import dataclass, field

from .sharing import Lines

Draws = dict[str, int]  # the global generators that were drawn from, each with the fingerprint of its state before


@dataclass(frozen=True)
class Fetch:
    """A batch that a DataLoader has made, in the trainer or in a worker."""

    tensors: tuple[int, ...]
    indices: tuple[int, ...]
    draws: Draws


@dataclass(frozen=True)
class Microbatch:
    """A forward and a backward pass."""

    inputs: tuple[int, ...] = ()  # of the outermost module
    rows: tuple[int, ...] = ()  # one fingerprint for each example among the inputs
    delivered: tuple[int, ...] = ()  # the last batch that came from a loader before it
    draws_before: Draws = field(default_factory=dict)  # between the loader and the model
    draws_within: Draws = field(default_factory=dict)
    loss: int = 0
    lines: Lines = ()
    is_low_precision: bool = False


@dataclass(frozen=True)
class Part:
    """Of a DTensor. Its whole fingerprint is the header plus the sums of the distinct parts."""

    header: int
    offsets: tuple[int, ...]
    keyed_sum: int


@dataclass(frozen=True)
class Work:
    step: int
    microbatches: tuple[Microbatch, ...] = ()
    gradients: tuple[float | None, ...] = ()  # a sample; None where it is not finite
    learning_rates: tuple[str, ...] = ()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the weights, at the first step
    parts: dict[str, Part | None] = field(default_factory=dict)  # by a slot's key; None if it is no plain box
    lines: dict[str, Lines] = field(default_factory=dict)  # by the keys below
    framework: str | None = None
    is_invariant: bool = False  # InvariantDataParallel made the step


DDP, FSDP, ALL_REDUCE = "DistributedDataParallel", "FSDP", "all_reduce"
SAMPLER, LOADER, OPTIMIZER = "sampler", "loader", "optimizer"
