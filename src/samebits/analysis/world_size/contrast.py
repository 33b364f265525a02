"""What differs between the work of two jobs in one step. These are observations; `findings` draws the conclusions."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from ...model.records import Kind
from ...model.work import Draws, Microbatch
from .jobs import Job

_ROUNDING, _LOW_PRECISION_ROUNDING = 1e-4, 3e-2  # of the gradients' size


class Data(enum.Enum):
    UNSEEN = enum.auto()  # no module was called, or noise hides which examples they are
    SAME_MICROBATCHES = enum.auto()
    SAME_EXAMPLES = enum.auto()  # but cut into other microbatches
    MORE_EXAMPLES = enum.auto()
    OTHER_EXAMPLES = enum.auto()


class Place(enum.Enum):
    MODEL = "the forward pass"
    DATASET = "the dataset or its collate function"
    LOOP = "the loop, before it calls the model,"


@dataclass(frozen=True)
class Contrast:
    data: Data
    examples: tuple[int, int]
    has_same_inputs: bool  # example by example
    has_draws: bool
    generators: dict[str, Place]  # those whose numbers differ
    distance: float | None  # between sampled gradients, relative to their size
    is_rounding: bool
    factor: float | None  # if the second job's gradients are a multiple of the first's
    unsynchronised: Job | None  # one whose ranks have gradients of their own


def contrast(first: Job, second: Job, step: int) -> Contrast:
    jobs = first, second
    batches = [job.microbatches(step) for job in jobs]
    rows = [Counter(row for batch in own for row in batch.rows) for own in batches]
    is_seen = all(own and all(batch.inputs for batch in own) for own in batches)
    is_same = is_seen and _alike([Counter(batch.inputs for batch in own) for own in batches])
    has_same_inputs = is_same or (is_seen and all(rows) and _alike(rows))
    indices = [_indices(job, own) for job, own in zip(jobs, batches, strict=True)]
    limit = _LOW_PRECISION_ROUNDING if any(batch.is_low_precision for batch in batches[0]) else _ROUNDING
    distance, factor = _distance(first.lead(step).gradients, second.lead(step).gradients, limit)

    generators: dict[str, Place] = {}
    has_draws = False
    for place in Place:
        # What is drawn before the very first pass cannot be told from what made the model, so look one step further.
        pairs = [_draws(job, (step, step + 1) if place is Place.LOOP else (step,), place, is_same) for job in jobs]
        has_draws |= any(pairs)
        if (place is Place.MODEL or not has_same_inputs) and not (distance is not None and distance <= _ROUNDING):
            generators = {name: place for name, *_ in sorted(pairs[0] ^ pairs[1])} | generators

    examples = [Counter(i for group in own for i in group) for own in indices] if all(indices) else rows
    sizes = examples[0].total(), examples[1].total()
    if is_same or (all(indices) and _alike([Counter(own) for own in indices])):
        data = Data.SAME_MICROBATCHES
    elif not (is_seen and all(examples)):
        data = Data.UNSEEN
    elif has_same_inputs or _alike(examples):
        data = Data.SAME_EXAMPLES
    elif all(indices):
        data = Data.OTHER_EXAMPLES if sizes[0] == sizes[1] else Data.MORE_EXAMPLES
    elif distance is not None and distance <= limit:  # padding, or a first dimension that is not the batch
        data = Data.UNSEEN
    elif sizes[0] != sizes[1]:
        data = Data.MORE_EXAMPLES
    else:
        data = Data.UNSEEN if Place.LOOP in generators.values() else Data.OTHER_EXAMPLES

    apart = (job for job in jobs if any(s.kind is Kind.GRADIENT and len(v) > 1 for s, v in job.values[step].items()))
    is_rounding = distance is not None and distance <= limit
    return Contrast(
        data, sizes, has_same_inputs, has_draws, generators, distance, is_rounding, factor, next(apart, None)
    )


def _alike(counts: Sequence[Counter[Hashable]] | Sequence[Counter[int]] | Sequence[Counter[tuple[int, ...]]]) -> bool:
    """In proportion, since ranks that all do the same work have the mean of one."""
    first, second = counts
    ours, theirs = first.total(), second.total()
    return {key: n * theirs for key, n in first.items()} == {key: n * ours for key, n in second.items()}


def _indices(job: Job, batches: Sequence[Microbatch]) -> list[tuple[int, ...]]:
    """Empty unless all are known."""
    found = [fetch.indices if (fetch := job.fetch_of(batch)) else () for batch in batches]
    return found if all(found) else []


def _draws(job: Job, steps: Sequence[int], place: Place, by_inputs: bool) -> set[tuple[str, int, object, int]]:
    """Each generator's states: with their microbatches if both jobs have the same, or else with their frequency."""
    read: Callable[[Microbatch], Draws] = {
        Place.MODEL: lambda batch: batch.draws_within,
        Place.LOOP: lambda batch: batch.draws_before,
        Place.DATASET: lambda batch: fetch.draws if (fetch := job.fetch_of(batch)) else {},
    }[place]
    found: Counter[tuple[str, int, tuple[int, ...]]] = Counter()
    for batch in (batch for step in steps for batch in job.microbatches(step)):
        # The same state gives other numbers to an example that stands elsewhere in a batch of another size.
        use = batch.inputs if by_inputs else (len(batch.rows),)
        found.update((name.partition(".")[0], state, use) for name, state in read(batch).items())
    return {(*key, 1 if by_inputs else times) for key, times in found.items()}


def _distance(
    first: Sequence[float | None], second: Sequence[float | None], limit: float
) -> tuple[float | None, float | None]:
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if a is not None and b is not None]
    ours, theirs = [a for a, _ in pairs], [b for _, b in pairs]
    sizes = math.hypot(*ours), math.hypot(*theirs)
    if len(first) != len(second) or not all(sizes):
        return None, None
    distance, factor = math.dist(ours, theirs) / max(sizes), sizes[1] / sizes[0]
    is_multiple = distance > limit >= math.dist([a * factor for a in ours], theirs) / sizes[1]
    return distance, factor if is_multiple else None
