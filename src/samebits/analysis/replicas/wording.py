"""Puts a comparison of replicas into the words of a report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...model.findings import Entry, Finding, Location
from ...model.sharing import GRADIENT, VALUE, At, Lines, Use
from ...model.wording import as_facts, count, first_few
from ..locations import distinct_locations, relative_to
from .holders import Basis, LeftOut, Reason, Share
from .parting import Comparison, Parting
from .suspect import Cause, Noted, Suspect, describe, named_ranks, sentence
from .timeline import Point, Timeline, odd_ranks

Facts = tuple[tuple[str, str], ...]

_NAMES = 3
_MOST_ENTRIES = 100
_WHEN = {At.START: "before the backward pass", At.READY: "before the update", At.DONE: "after the update"}
_BASES = {Basis.SYNCHRONISED: "synchronised by the program", Basis.BEGAN_EQUAL: "equal from the start"}
_NOUNS = {Use.TRAINED: "weight", Use.FROZEN: "frozen weight", Use.BUFFER: "buffer", Use.COMPANION: "other tensor"}


def culprits(partings: Sequence[Parting], cause: Cause) -> tuple[int, ...] | None:
    """By majority; failing that, by whatever else the cause has shown."""
    odd = [odd_ranks(parting.values) for parting in partings]
    return tuple(sorted({rank for ranks in odd for rank in ranks or ()})) if odd[0] else cause.ranks


def headline(suspect: Suspect, ranks: tuple[int, ...] | None) -> str:
    when = "from the initial weights on" if suspect.parting.is_initial else f"at step {suspect.step}"
    if ranks and suspect.has_majority:
        return f"{sentence(named_ranks(ranks))} {'differs' if len(ranks) == 1 else 'differ'} from the majority {when}."
    return f"{sentence(named_ranks(suspect.parting.values))} differ {when}, and there is no majority."


def finding_of(suspect: Suspect, partings: Sequence[Parting], cause: Cause, base: str) -> Finding:
    parting, ranks, flip = suspect.parting, culprits(partings, cause), suspect.flip()
    facts = [("tensor", suspect.subject + ("" if parting.is_initial else f", {_WHEN[parting.point.at]}"))]
    if flip is not None:
        facts.append(("size", f"one bit: bit {flip.bit} of element {flip.element}"))
    if not suspect.has_majority:
        told = "the rank is known from what it did" if ranks else "so the odd one cannot be named"
        facts.append(("majority", f"none among {len(parting.values)} ranks; {told}"))
    entries = [_entry(other) for other in partings[:_MOST_ENTRIES]] if len(partings) > 1 else []
    return Finding(
        cause.name,
        cause.summary,
        0 if parting.is_initial else suspect.step,
        ranks,
        cause.op,
        suspect.name.rpartition(".")[0] or None,
        locations_of(cause.places, base, suspect.outer_lines()),
        origin=cause.origin,
        advice=cause.advice,
        entries=tuple(entries),
        facts=tuple(facts),
    )


def _entry(parting: Parting) -> Entry:
    odd = odd_ranks(parting.values)
    summary = f"on {named_ranks(odd)}" if odd else f"between {named_ranks(parting.values)}"
    return Entry(describe(parting.share.name, parting.part), summary, odd)


def locations_of(places: Sequence[Noted], base: str, least: Lines = ()) -> tuple[Location, ...]:
    """The first place, its caller, the other places, then further callers. The lines in `least` come last."""
    known = [(lines, note) for lines, note in places if lines]
    innermost = [(lines[0], note) for lines, note in known]
    callers = [(line, "called from here") for lines, _ in known[:1] for line in lines[1:]]
    ordered = sorted([*innermost[:1], *callers[:1], *innermost[1:], *callers[1:]], key=lambda entry: entry[0] in least)
    return distinct_locations(Location(relative_to(file, base), line, note) for (file, line), note in ordered)


def compared_facts(timeline: Timeline, comparison: Comparison, left_out: Sequence[LeftOut]) -> Facts:
    steps = sorted({timeline.step_of(p, _ranks_at(timeline, p)) - (p.at is At.START) for p in comparison.averaged_at})
    after = ", ".join(map(str, steps[:8])) + ", ..." * (len(steps) > 8)
    own = ["the loss and the batches, which are each rank's own", *_own_parts(timeline, comparison)]
    facts = {
        "compared": "; ".join(_compared(comparison)),
        "averaged": after and f"weights that train apart were compared only once averaged, after step {after}",
        "left out": "; ".join([*own, *left_out_texts(left_out)]),
    }
    return as_facts(facts)


def _ranks_at(timeline: Timeline, point: Point) -> list[int]:
    return [rank for rank, replica in timeline.replicas.items() if point in replica.points]


def _own_parts(timeline: Timeline, comparison: Comparison) -> list[str]:
    """Of shared weights, as under ZeRO or local SGD."""
    parts = {
        "gradients" if part == GRADIENT else "optimizer state"
        for share, compared in comparison.compared.items()
        for rank in share.ranks
        for part in timeline.replicas[rank].parts.get(share.name, ())
        if part not in compared
    }
    return [f"{' and '.join(sorted(parts))} that the ranks shard or keep for themselves"] if parts else []


def _compared(comparison: Comparison) -> Iterator[str]:
    groups: dict[str, list[Share]] = defaultdict(list)
    for share in comparison.compared:
        wrapping = share.held.wrapping
        groups[f"shared by {wrapping.by}" if wrapping and share.basis is Basis.WRAPPER else _BASES[share.basis]].append(
            share
        )
    for basis, shares in groups.items():
        names = {use: {share.name for share in shares if share.held.use is use} for use in Use}
        parts = [part for share in shares for part in comparison.compared[share] if part != VALUE]
        counted = [count(len(found), _NOUNS[use]) for use, found in names.items() if found]
        counted += ["gradients"] * (GRADIENT in parts) + ["optimizer state"] * any(part != GRADIENT for part in parts)
        sets = sorted({share.ranks for share in shares})
        among = ", and ".join(map(named_ranks, sets[:4])) + (
            f", and {len(sets) - 4} more sets" if len(sets) > 4 else ""
        )
        yield f"{', '.join(counted)} on {among} ({basis})"


def left_out_texts(left_out: Sequence[LeftOut]) -> list[str]:
    return [f"{some_names(names)} ({reason.value})" for reason in Reason if (names := names_of(left_out, reason))]


def names_of(left_out: Sequence[LeftOut], reason: Reason) -> list[str]:
    return list(dict.fromkeys(entry.name for entry in left_out if entry.reason is reason))


def some_names(names: Sequence[str]) -> str:
    return first_few(names, _NAMES)
