"""Lines up the moments of a run's ranks, so that a tensor can be read across ranks and over time."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...model.sharing import At, Held, Moment

_ORDER = tuple(At)
_FEW_ELEMENTS = 8


class Point(NamedTuple):
    """A moment that the ranks have in common. `turn` counts, from 0, the steps that are not one rank's own."""

    turn: int
    order: int

    @property
    def at(self) -> At:
        return _ORDER[self.order]


def point_of(turn: int, at: At) -> Point:
    return Point(turn, _ORDER.index(at))


Values = dict[int, int]  # fingerprints, by rank
Series = dict[Point, Values]  # in order of time


@dataclass
class Replica:
    """What one rank noted."""

    moments: Sequence[Moment]
    held: dict[str, Held]
    turns: list[list[Moment]] = field(default_factory=list)
    points: dict[Point, Moment] = field(default_factory=dict)
    parts: dict[str, dict[str, dict[Point, int]]] = field(default_factory=dict)  # by name, then by part

    def fingerprint(self, moment: Moment, name: str, part: str) -> int | None:
        return dict(moment.fingerprints.get(part, ())).get(self.held[name].number)

    def passes_before(self, point: Point) -> list[Moment]:
        """The latest step's backward passes. A second optimizer's step may have none of its own."""
        passes = ([moment for moment in turn if moment.at is At.PASS] for turn in self.turns[point.turn :: -1])
        return next(filter(None, passes), [])


@dataclass(frozen=True)
class Timeline:
    replicas: Mapping[int, Replica]  # by rank

    @property
    def turns(self) -> int:
        return min(len(replica.turns) for replica in self.replicas.values())

    @property
    def moments(self) -> Iterable[Moment]:
        return (moment for replica in self.replicas.values() for moment in replica.moments)

    @property
    def framework(self) -> str | None:
        return next((moment.framework for moment in self.moments if moment.framework), None)

    def step_of(self, point: Point, ranks: Iterable[int]) -> int:
        return min(self.replicas[rank].turns[point.turn][-1].step for rank in ranks)

    def series(self, name: str, part: str, ranks: Iterable[int]) -> Series:
        """At the points where two or more of these ranks had it."""
        found: Series = defaultdict(dict)
        for rank in ranks:
            for point, value in self.replicas[rank].parts.get(name, {}).get(part, {}).items():
                found[point][rank] = value
        return {point: found[point] for point in sorted(found) if len(found[point]) > 1}


def timeline_of(moments: Mapping[int, Sequence[Moment]]) -> Timeline:
    replicas = {rank: Replica(own, _held_in(own)) for rank, own in sorted(moments.items())}
    holders = Counter(name for replica in replicas.values() for name in replica.held)
    for replica in replicas.values():
        _divide(
            replica, {held.number for name, held in replica.held.items() if holders[name] > 1 or len(replicas) == 1}
        )
        _index(replica)
    return Timeline(replicas)


def _held_in(moments: Sequence[Moment]) -> dict[str, Held]:
    latest = {held.number: held for moment in moments for held in moment.held}
    return {held.name: held for held in latest.values()}


def _divide(replica: Replica, common: Collection[int]) -> None:
    """A step that updates nothing which another rank holds, such as a probe's on rank 0, takes no turn."""
    carried: list[Moment] = []
    for _, group in itertools.groupby(replica.moments, key=lambda moment: moment.step):
        own = list(group)
        updated = [number for parameters in own[-1].groups for number in parameters.numbers]
        passes = [moment for moment in own if moment.at in (At.START, At.PASS)]
        if own[-1].at is not At.DONE:
            continue  # what came after its last step
        if updated and not any(number in common for number in updated):
            carried = passes
        else:
            replica.turns.append(own if passes else [*carried, *own])
            carried = []


def _index(replica: Replica) -> None:
    names = {held.number: name for name, held in replica.held.items()}
    for turn, moments in enumerate(replica.turns):
        for moment in (moment for moment in moments if moment.at is not At.PASS):
            point = point_of(turn, moment.at)
            replica.points[point] = moment
            for part, fingerprints in moment.fingerprints.items():
                for number, value in fingerprints:
                    if number in names:
                        replica.parts.setdefault(names[number], {}).setdefault(part, {})[point] = value


def differ(values: Mapping[int, object]) -> bool:
    return len(set(values.values())) > 1


def classes(values: Mapping[int, object]) -> list[tuple[int, ...]]:
    """The ranks that agree with each other, the largest set first."""
    found: dict[object, list[int]] = defaultdict(list)
    for rank, value in sorted(values.items()):
        found[value].append(rank)
    return sorted(map(tuple, found.values()), key=len, reverse=True)


def odd_ranks(values: Mapping[int, object]) -> tuple[int, ...] | None:
    """Those outside the majority; None if there is none."""
    largest = classes(values)[0]
    return tuple(sorted(set(values) - set(largest))) if 2 * len(largest) > len(values) else None


def agreeing(series: Series) -> list[tuple[int, ...]]:
    """Sets of ranks that were equal in two or more values. In one value, such as zero, any ranks may be."""
    seen: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for values in series.values():
        for ranks in classes(values):
            seen[ranks].add(values[ranks[0]])
    return [ranks for ranks, distinct in seen.items() if len(ranks) > 1 and len(distinct) > 1]


def agrees_by_chance(held: Held) -> bool:
    """An update that follows the gradient's sign, as Adam's first does, may move so few elements alike."""
    return math.prod(held.shape) <= _FEW_ELEMENTS


def rejoinings(series: Series, held: Held) -> list[tuple[Point, tuple[int, ...]]]:
    """Where ranks that differed became equal again."""
    return [
        (point, ranks)
        for before, (point, values) in zip(series.values(), list(series.items())[1:], strict=False)
        if not (point.at is At.DONE and agrees_by_chance(held))
        for ranks in classes(values)
        if differ({rank: before[rank] for rank in ranks if rank in before})
    ]
