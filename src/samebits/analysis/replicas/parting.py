"""Finds the first moment at which ranks differ in something that they share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...model.sharing import GRADIENT, VALUE, At, Standing, Use
from .holders import Ranks, Share
from .timeline import Point, Series, Timeline, agreeing, agrees_by_chance, differ, point_of, rejoinings


@dataclass(frozen=True)
class Parting:
    share: Share
    part: str
    point: Point
    values: Mapping[int, int | None]  # by rank; None for a gradient that is missing
    is_initial: bool = False  # they differed when first seen


@dataclass(frozen=True)
class Comparison:
    partings: Sequence[Parting]  # those of the earliest moment, the most telling first
    compared: Mapping[Share, Sequence[str]]  # the parts of each
    averaged_at: Sequence[Point]  # where weights that train apart were compared, as in local SGD
    unaveraged: Sequence[Share]  # they are to be averaged, but were not within the run


def compare(timeline: Timeline, shares: Sequence[Share]) -> Comparison:
    weights = {share: timeline.series(share.name, VALUE, share.ranks) for share in shares}
    averaged = _averaging_points(timeline, weights)
    partings: list[Parting] = []
    compared: dict[Share, list[str]] = {}
    unaveraged = []
    for share, series in weights.items():
        wrapping = share.held.wrapping
        if share in averaged:
            apart = [point for point in averaged[share] if differ(series.get(point, {}))]
            partings += [Parting(share, VALUE, point, series[point]) for point in apart[:1]]
            compared[share] = [VALUE]
        elif wrapping and wrapping.standing is Standing.AVERAGED and _trains_apart(timeline, share, series):
            unaveraged.append(share)
        else:
            found = dict(_partings_in(timeline, share, series))
            partings += filter(None, found.values())
            compared[share] = list(found)
    first = min((parting.point for parting in partings), default=None)
    earliest = sorted((p for p in partings if p.point == first), key=lambda p: (p.part != GRADIENT, p.part != VALUE))
    return Comparison(earliest, compared, sorted({p for points in averaged.values() for p in points}), unaveraged)


def _partings_in(timeline: Timeline, share: Share, weight: Series) -> Iterator[tuple[str, Parting | None]]:
    """For each part that these ranks share, where it parts."""
    end = _lasting_difference(weight)
    yield VALUE, end and Parting(share, VALUE, end, weight[end], end == next(iter(weight)))
    parts = dict.fromkeys(part for rank in share.ranks for part in timeline.replicas[rank].parts[share.name])
    for part in (part for part in parts if part != VALUE):
        series = timeline.series(share.name, part, share.ranks)
        apart = [point for point, values in series.items() if differ(values)]
        # An optimizer may communicate in its step, or keep some state to itself. Then only the weights must agree.
        if series and (not apart or share.ranks in agreeing(series)):
            yield part, Parting(share, part, apart[0], series[apart[0]]) if apart else None
        elif cause := next((point for point in apart if end and _leads_to(share, weight, point, end)), None):
            yield part, Parting(share, part, cause, series[cause])
    if end and end.at is At.DONE and (missing := _missing_gradient(timeline, share, end)):
        yield GRADIENT, missing


def _lasting_difference(weight: Series) -> Point | None:
    """One that is gone by the next forward pass, as between a sharded update and its broadcast, does not count."""
    began, is_habit = None, False
    for point, values in weight.items():
        if differ(values):
            began = began or point
            if point.at is At.START:
                return point if is_habit else began
        elif began is not None:
            began, is_habit = None, True
    return None if is_habit else began


def _leads_to(share: Share, weight: Series, cause: Point, end: Point) -> bool:
    """The weight has hardly moved in between, as under a learning rate that warms up from zero."""
    between = {value for point, values in weight.items() if cause <= point < end for value in values.values()}
    return cause <= end and (len(between) <= 2 or agrees_by_chance(share.held))


def _missing_gradient(timeline: Timeline, share: Share, end: Point) -> Parting | None:
    for point in (point_of(end.turn, At.READY), end):
        parts = {rank: timeline.replicas[rank].parts[share.name] for rank in share.ranks}
        values = {rank: own.get(GRADIENT, {}).get(point) for rank, own in parts.items()}
        if None in values.values() and differ(values):
            return Parting(share, GRADIENT, point, values)
    return None


def _trains_apart(timeline: Timeline, share: Share, weight: Series) -> bool:
    """From when the weights first differ, the gradients are mostly local: nothing tries to keep them equal."""
    since = next((point for point, values in weight.items() if differ(values)), None)
    gradients = timeline.series(share.name, GRADIENT, share.ranks)
    local = [differ(values) for point, values in gradients.items() if since and point.turn >= since.turn]
    return 2 * sum(local) > len(local)


def _averaging_points(timeline: Timeline, weights: Mapping[Share, Series]) -> dict[Share, list[Point]]:
    """For weights that train apart and are averaged now and then, the points at which they must be equal."""
    reduced = {
        (reduction.ranks, rank, reduction.number, point)
        for rank, replica in timeline.replicas.items()
        for point, moment in replica.points.items()
        for reduction in moment.reductions
        if reduction.part == VALUE
    }
    own: dict[Share, set[Point]] = {}
    votes: dict[Ranks, Counter[Point]] = defaultdict(Counter)
    for share, series in weights.items():
        if share.held.use is Use.TRAINED and _trains_apart(timeline, share, series):
            first = share.ranks[0]
            number = timeline.replicas[first].held[share.name].number
            met = [point for point, ranks in rejoinings(series, share.held) if ranks == share.ranks]
            met += [point for point in series if (share.ranks, first, number, point) in reduced]
            if met:
                starts = [point for point in series if point.at is At.START]
                own[share] = {next((start for start in starts if start >= point), point) for point in met}
                votes[share.ranks].update(own[share])
    sizes = Counter(share.ranks for share in own)
    return {
        share: sorted(
            points | {p for p, count in votes[share.ranks].items() if 2 * count >= sizes[share.ranks] > 1 and count > 1}
        )
        for share, points in own.items()
    }
