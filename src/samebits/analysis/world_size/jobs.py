"""A run's ranks, taken together as one job."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...fingerprints.definition import MASK
from ...model.findings import Finding
from ...model.records import DECISIVE, Kind, Record, Slot, Step
from ...model.runs import Run
from ...model.wording import count
from ...model.work import Fetch, Microbatch, Part, Work

_COMPARED = DECISIVE - {Kind.LOSS} | {Kind.COMPANION}  # a rank's loss is that of its share


@dataclass(frozen=True)
class Job:
    run: Run
    works: Mapping[int, Mapping[int, Work]]  # by step, then by rank
    fetches: Sequence[Fetch]

    @property
    def ranks(self) -> int:
        return len(self.run.trainers)

    @property
    def name(self) -> str:
        return count(self.ranks, "rank")

    @property
    def threads(self) -> set[int]:
        return {step.threads for record in self.run.trainers for step in record.steps}

    def lead(self, step: int) -> Work:
        return self.works[step][min(self.works[step])]

    def microbatches(self, step: int) -> list[Microbatch]:
        return [batch for _, work in sorted(self.works.get(step, {}).items()) for batch in work.microbatches]

    def fetch_of(self, batch: Microbatch) -> Fetch | None:
        """The one that the model was given; if the loop has changed it on the way, the one that came last."""
        given = (fetch for fetch in self.fetches if batch.inputs and batch.inputs[0] in fetch.tensors)
        last = (fetch for fetch in self.fetches if batch.delivered and fetch.tensors == batch.delivered)
        return next(given, None) or next(last, None)

    @cached_property
    def values(self) -> dict[int, dict[Slot, set[int]]]:
        """By step, what any rank has in each slot. A DTensor counts as the whole."""
        values: dict[int, dict[Slot, set[int]]] = defaultdict(lambda: defaultdict(set))
        for step in (step for record in self.run.trainers for step in record.steps):
            for slot, value in step.by_slot().items():
                if slot.kind in _COMPARED:
                    values[step.number][slot].add(value)
        for number, slots in values.items():
            works = self.works.get(max(number, 1), {}).values()
            for slot in list(slots):
                parts = {part for work in works if (part := work.parts.get(slot.key))}
                if parts and number:
                    slots[slot] = {_whole(parts)}
                elif parts:  # only the parts of later steps are noted
                    del slots[slot]
            if number and any(work.is_invariant for work in works):
                slots[Slot(Kind.LOSS, "loss")] = {batch.loss for batch in self.microbatches(number)}
        return values

    def record(self, beside: Job) -> Record:
        """As if one process had made it, without what only one of the two jobs can tell."""
        steps = []
        for number, slots in sorted(self.values.items()):
            theirs = beside.values.get(number, {})
            kept = [slot for slot in slots if slot in theirs or (number and slot.kind is not Kind.LOSS)]
            kept.sort(key=lambda slot: list(Kind).index(slot.kind))
            steps.append(Step(number, tuple(kept), [sum(slots[slot]) & MASK for slot in kept], math.nan))
        return replace(self.run.lead, steps=steps)


def _whole(parts: set[Part]) -> int:
    return (next(iter(parts)).header + sum(part.keyed_sum for part in parts)) & MASK


def obstacle(first: Job, second: Job) -> Finding | None:
    """Why their fingerprints cannot be held against each other."""
    for job in (first, second):
        if len({record.rank for record in job.run.trainers}) != job.ranks:
            summary = f"{job.ranks} processes trained, but they are not the ranks of one job."
            return Finding("unknown", summary, advice="Check a command that starts one job with a process group.")
    if first.ranks == second.ranks:
        summary = f"Two values of --nproc both gave {first.name}."
        return Finding("unknown", summary, advice="Put {nproc} where the command sets the number of ranks.")
    works = [work for job in (first, second) for work in job.works.get(1, {}).values()]
    is_boxed = all(part for work in works for part in work.parts.values())
    shapes = [
        {item for work in job.works.get(1, {}).values() for item in work.shapes.items()} for job in (first, second)
    ]
    if shapes[0] != shapes[1] or not is_boxed:
        summary = (
            f"The weights have other names or shapes with {first.name} than with {second.name}, so they are split in a "
            "way that cannot be put together."
        )
        advice = "Whole replicas and plainly sharded DTensors can be compared. Else, compare two full checkpoints."
        return Finding("unknown", summary, advice=advice)
    return None
