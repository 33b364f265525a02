"""Ranks whose weights fall behind with no step to compare: they skip the last update, or every one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...model.findings import Finding
from ...model.sharing import VALUE, At, Moment, Route
from .advice import advice_on
from .holders import Ranks
from .suspect import named_ranks, sentence
from .timeline import Replica, Timeline
from .wording import locations_of


def skipped_last_step(timeline: Timeline, groups: Iterable[Ranks], base: str) -> Finding | None:
    """Of ranks that have ended. One that merely ran out of data has made fewer backward passes too."""
    for ranks in groups:
        replicas = {rank: timeline.replicas[rank] for rank in ranks}
        lead = max(replicas.values(), key=lambda replica: len(replica.turns))
        behind = (rank for rank, replica in replicas.items() if len(replica.turns) < len(lead.turns))
        if late := tuple(rank for rank in behind if len(_passes(replicas[rank].moments)) >= len(_passes(lead.moments))):
            summary = f"{named_ranks(late)} skipped an update that the others made, and then ended."
            return _finding(summary, late, lead.turns[len(replicas[late[0]].turns)][-1], timeline.framework, base)
    return None


def never_updated(timeline: Timeline, stepless: Sequence[Sequence[Moment]], base: str) -> Finding | None:
    """`stepless` holds the moments of processes that made no step. Those that train through DDP are its other ranks."""
    lead = next(iter(timeline.replicas.values()))
    wrappings = (held.wrapping for held in lead.held.values() if held.wrapping and held.wrapping.by == "DDP")
    missing = tuple(sorted({rank for wrapping in wrappings for rank in wrapping.ranks} - set(timeline.replicas)))
    if not missing or (turn := _first_change(lead)) is None:
        return None
    passes = sum(len(_passes(moments)) for moments in lead.turns[: turn + 1])
    later = [_passes(moments)[passes:] for moments in stepless]
    if sum(any(f.route is Route.SYNCED for m in moments for f in m.forwards) for moments in later) != len(missing):
        return None
    summary = f"{named_ranks(missing)} trained through DDP, but never made an update."
    return _finding(summary, missing, lead.turns[turn][-1], timeline.framework, base)


def _passes(moments: Iterable[Moment]) -> list[Moment]:
    return [moment for moment in moments if moment.at is At.PASS]


def _first_change(replica: Replica) -> int | None:
    """The turn in which a weight inside a wrapper first changed."""
    weights = [parts.get(VALUE, {}) for name, parts in replica.parts.items() if replica.held[name].wrapping]
    changed = (point.turn for own in weights for point, value in own.items() if value != next(iter(own.values())))
    return min(changed, default=None)


def _finding(summary: str, ranks: Ranks, update: Moment, framework: str | None, base: str) -> Finding:
    locations = locations_of([(update.lines, "the update that was skipped")], base)
    advice = advice_on("skipped", framework, "")
    return Finding("collective", sentence(summary), update.step, ranks, locations=locations, advice=advice)
