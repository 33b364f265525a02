"""How a difference between ranks spread, for a report's pictures."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...model.pictures import Pictures
from ...model.records import Kind, Record, Slot, Step
from ...model.sharing import GRADIENT, VALUE
from ..divergence import RecordedTrainers, divergence_of, with_losses_apart
from .parting import Comparison
from .suspect import Suspect
from .timeline import Point, Values, classes, differ

_Slots = dict[Slot, Values]


def pictures_of_replicas(suspect: Suspect, comparison: Comparison, records: Sequence[Record]) -> Pictures:
    """Each rank is held against one of the majority."""
    (odd, usual), first = suspect.pair, suspect.parting.point.turn
    if suspect.step != first + 1 or first >= suspect.timeline.turns:  # the ranks count their steps differently
        return Pictures()
    steps: list[_Slots] = [{} for _ in range(suspect.timeline.turns + 1)]
    for slot, point, values in _shared_values(suspect, comparison):
        is_initial = suspect.parting.is_initial and point == suspect.parting.point
        for slots in steps[0 if is_initial else point.turn + 1 :][:1]:
            if not differ(slots.get(slot, {})):
                slots[slot] = values
    if comparison.averaged_at or not all(steps[1:]):  # weights that train apart are compared only now and then
        return Pictures()
    trainers = [RecordedTrainers(_pair(steps, rank, usual), rank) for rank in suspect.timeline.replicas]
    divergence = divergence_of(trainers, 0 if suspect.parting.is_initial else suspect.step, ("", ""))
    odd = odd if divergence.rank in (None, usual) else divergence.rank or 0
    losses = {record.rank: {step.number: step.loss for step in record.steps} for record in records}
    divergence = replace(divergence, runs=(f"rank {usual}", f"rank {odd}"))
    return Pictures(with_losses_apart(divergence, losses[usual], losses[odd]))


def _shared_values(suspect: Suspect, comparison: Comparison) -> Iterator[tuple[Slot, Point, Values]]:
    """Without the moments of a step at which a tensor differed before the parting, as it then does by design."""
    for share, parts in comparison.compared.items():
        for part in parts:
            kind = {VALUE: Kind.WEIGHT, GRADIENT: Kind.GRADIENT}.get(part, Kind.OPTIMIZER)
            slot = Slot(kind, f"{share.name}/{part}" if kind is Kind.OPTIMIZER else share.name)
            series = suspect.timeline.series(share.name, part, share.ranks)
            by_design = {p.order for p, values in series.items() if p < suspect.parting.point and differ(values)}
            yield from ((slot, point, values) for point, values in series.items() if point.order not in by_design)


def _pair(steps: Sequence[_Slots], rank: int, usual: int) -> tuple[Record, Record]:
    pair = Record(""), Record("")
    for number, slots in list(enumerate(steps))[not steps[0] :]:
        own = {slot: values for slot, values in slots.items() if rank in values}
        others = [values[usual if usual in values else classes(values)[0][0]] for values in own.values()]
        for record, fingerprints in zip(pair, (others, [values[rank] for values in own.values()]), strict=True):
            record.steps.append(Step(number, tuple(own), fingerprints, math.nan))
    return pair
