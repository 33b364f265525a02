"""A tensor as several ranks hold it, and what may be decided about it: shared by some ranks, or left out."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...model.sharing import VALUE, Held, Standing, Use
from .timeline import Series, Timeline, classes

Ranks = tuple[int, ...]


class Basis(enum.Enum):
    """Why ranks are taken to share a tensor."""

    WRAPPER = enum.auto()
    SYNCHRONISED = enum.auto()  # the program reduces its gradient or averages it
    BEGAN_EQUAL = enum.auto()


class Reason(str, enum.Enum):
    """Why a tensor is left out, in the words of the report."""

    TOLD = "named by --local"
    SHARDED = "sharded, so that no two ranks hold the same part"
    ALONE = "held or trained by one rank only"
    IGNORED = "ignored by DDP"
    OWN = "different from the start and never synchronised"
    MAYBE_SHARDS = "taken for shards, since the ranks pass activations"
    BROADCAST = "buffers that DDP overwrites before each forward pass"
    LOCAL_BUFFER = "buffers that each rank keeps for itself"
    ONE_KEEPS = "kept up by the first rank alone, or a snapshot"
    DOUBTFUL = "equal at the start, but never synchronised"


@dataclass(frozen=True)
class Share:
    name: str
    ranks: Ranks
    basis: Basis
    held: Held  # as the first of those ranks describes it


@dataclass(frozen=True)
class LeftOut:
    name: str
    reason: Reason
    held: Held


Outcome = list[Share | LeftOut]


@dataclass(frozen=True)
class Tensor:
    """What has one name, shape and type on several ranks."""

    name: str
    held: dict[int, Held]
    values: Series

    @property
    def first(self) -> Held:
        """A rank that trains it knows most about it."""
        return min(self.held.values(), key=lambda held: list(Use).index(held.use))

    @property
    def standing(self) -> Standing | None:
        return self.first.wrapping.standing if self.first.wrapping else None

    def shared(self, groups: Iterable[Ranks], basis: Basis) -> Outcome:
        return [Share(self.name, ranks, basis, self.first) for ranks in groups]

    def left_out(self, reason: Reason) -> Outcome:
        return [LeftOut(self.name, reason, self.first)]

    def began_equal(self) -> list[Ranks]:
        return [ranks for ranks in classes(next(iter(self.values.values()), {})) if len(ranks) > 1]

    def among(self, ranks: Ranks) -> Series:
        return {point: {r: values[r] for r in ranks if r in values} for point, values in self.values.items()}


def tensors_of(timeline: Timeline) -> Iterator[Tensor]:
    alike: dict[tuple[str, str, tuple[int, ...]], dict[int, Held]] = defaultdict(dict)
    for rank, replica in timeline.replicas.items():
        for name, held in replica.held.items():
            alike[name, held.dtype, held.shape][rank] = held
    return (Tensor(name, held, timeline.series(name, VALUE, held)) for (name, *_), held in alike.items())


def wrapped_groups(tensor: Tensor) -> list[Ranks]:
    declared = (held.wrapping for held in tensor.held.values())
    return within(tensor, (w.ranks for w in declared if w is not None and w.standing is not Standing.IGNORED))


def within(tensor: Tensor, groups: Iterable[Ranks]) -> list[Ranks]:
    return merged(tuple(rank for rank in ranks if rank in tensor.held) for ranks in set(groups))


def merged(groups: Iterable[Ranks]) -> list[Ranks]:
    """Groups that overlap become one. Single ranks are dropped."""
    found: list[set[int]] = []
    for ranks in map(set, groups):
        overlapping = [other for other in found if other & ranks]
        found = [*(other for other in found if not other & ranks), ranks.union(*overlapping)]
    return sorted(tuple(sorted(ranks)) for ranks in found if len(ranks) > 1)
