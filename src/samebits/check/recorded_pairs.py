"""The pictures of two recordings. They may be of thousands of ranks, so few of their steps are decoded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..analysis.compare import Difference, decisive_slots, rank_numbering, tasks_overlap
from ..analysis.divergence import divergence_of
from ..model.errors import FormatError
from ..model.pictures import Pictures
from ..model.records import Step
from .parting import StreamPair


@dataclass(frozen=True)
class _StreamedTrainers:
    pair: StreamPair
    rank: int

    @cached_property
    def common(self) -> range:
        return range(max(s.first_step for s in self.pair), min(s.last_step for s in self.pair) + 1)

    def steps(self, number: int) -> tuple[Step, Step]:
        return self.pair[0].step(number), self.pair[1].step(number)

    def losses(self, number: int) -> tuple[float, float]:
        return self.pair[0].loss(number), self.pair[1].loss(number)

    def differs(self, number: int) -> bool:
        first, second = self.pair
        if first.checks[number - first.first_step] == second.checks[number - second.first_step]:
            return False
        (our_seed, ours), (their_seed, theirs) = first.compared(number), second.compared(number)
        # Under other names, the same tensors may stand in another order.
        return ours != theirs and (our_seed == their_seed or bool(decisive_slots(*self.steps(number), edited=True)))


def pictures_of_recordings(pairs: Sequence[StreamPair], found: Difference, names: tuple[str, str]) -> Pictures:
    if tasks_overlap([stream.record for pair in pairs for stream in pair]):
        return Pictures()
    rank_of = rank_numbering([ours.record for ours, _ in pairs])
    trainers = [_StreamedTrainers(pair, rank_of(pair[0].record)) for pair in pairs]
    try:
        return Pictures(divergence_of(trainers, found.step, names, edited=True))
    except FormatError:  # damage after the first difference does not touch the verdict
        return Pictures()
