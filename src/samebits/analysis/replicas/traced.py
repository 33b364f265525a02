"""The causes that take a second, traced launch to tell, and what can be said when that launch shows nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...model.sharing import GRADIENT, At, Change, Lines, mark_name, marked_by
from ...model.sources import Event, Source
from ...model.traces import Op, Role
from ..origin import How
from .advice import advice_on
from .noted import never_reduced, other_settings
from .suspect import Cause, Noted, Suspect, describe, named_ranks, sentence
from .timeline import Timeline, odd_ranks
from .writes import Root, Story, Trace, Way, story_of

_GENERATORS = {"torch": "torch's generator", "numpy": "NumPy's generator", "python": "Python's generator"}
_SHOWN_CHARACTERS = 48


@dataclass(frozen=True)
class Traced:
    """What the suspect's pair of ranks left in the traced launch."""

    traces: Sequence[Trace]
    events: Sequence[Sequence[Event]]


def repeated(suspect: Suspect, timeline: Timeline) -> Suspect | None:
    """The same suspect in another launch, if the same two ranks part at the same moment there."""
    parting, values = suspect.parting, {}
    for rank in parting.values:
        replica = timeline.replicas.get(rank)
        if replica is None or suspect.name not in replica.held or parting.point not in replica.points:
            return None
        values[rank] = replica.parts[suspect.name].get(parting.part, {}).get(parting.point)
    again = Suspect(timeline, replace(parting, values=values))
    return again if len(set(values.values())) > 1 and again.pair == suspect.pair else None


def traced_cause(suspect: Suspect, traced: Traced) -> Cause | None:
    """`suspect` is that of the traced launch."""
    if other_settings(suspect) or None in suspect.parting.values.values():
        return untraced_cause(suspect, "")
    marks, limits = [], []
    for rank, trace in zip(suspect.pair, traced.traces, strict=True):
        marks.append(
            mark_name(
                suspect.moment(rank).serial, suspect.replicas[rank].held[suspect.name].number, suspect.parting.part
            )
        )
        limits.append(trace.position_of(_serial_before(suspect, rank)))
    story = story_of(traced.traces, marks, limits)
    return _from_story(suspect, story, traced.events) if story else None


def _serial_before(suspect: Suspect, rank: int) -> int:
    """The moment from which on the trace is of interest."""
    before = None if suspect.parting.is_initial else suspect.moment_before(rank)
    was_local = len(set(suspect.values_before().values())) > 1
    if before is not None and before.at is At.PASS and was_local:  # it may have been reduced within that pass
        return before.serial - 1
    return -1 if before is None else before.serial


def _from_story(suspect: Suspect, story: Story, events: Sequence[Sequence[Event]]) -> Cause | None:
    root, writer = story.root, story.writer
    if root.way is Way.OUTSIDE:
        return _corruption(suspect, suspect.pair[root.side], root)
    if root.way is Way.DELIVERED and root.op and (writer is None or writer.operator.name == "aten.copy_"):
        if root.is_one_bit:
            return _corruption(suspect, None, replace(root, op=None, last_seen=root.op))
        summary = f"{suspect.subject} differs after {root.op.operator.name}, which should have made it equal."
        # An all-reduce that served most ranks well may have been followed by a write behind torch's back.
        name = "unknown" if suspect.has_majority and "allreduce" in root.op.operator.name else "collective"
        return _cause(suspect, name, "delivered", summary, root.op, How.RECEIVED)
    if story.differed_before and suspect.parting.part == GRADIENT:
        return never_reduced(suspect)
    if writer is None or root.way is Way.UNTRACED:
        return None
    if story.only_on is not None:
        return _one_rank(suspect, writer, suspect.pair[story.only_on])
    if writer.site.module is not None and root.op is not writer:  # in a forward pass, whose data may well be random
        return _other_result(suspect, writer, Root(Way.LOCAL))
    if drawn := _draw_behind(root, events):
        return _drawn(suspect, writer, *drawn)
    return _other_result(suspect, writer, root)


def _cause(suspect: Suspect, name: str, fault: str, summary: str, op: Op, how: How | None, *more: Noted) -> Cause:
    advice = advice_on(fault, suspect.framework, suspect.name)
    places = [(_lines_of(op), f"{op.operator.name} runs here"), *more]
    return Cause(name, sentence(summary), advice, places, op=op.operator.name, origin=how and how.value)


def _lines_of(op: Op | None) -> Lines:
    return tuple((line.file, line.number) for line in op.site.lines if not line.in_library) if op else ()


def _one_rank(suspect: Suspect, writer: Op, rank: int) -> Cause:
    other = sum(suspect.pair) - rank
    summary = f"{writer.operator.name} changes {suspect.subject} on rank {rank}, and does not run on rank {other}."
    cause = _cause(suspect, "collective", "one-rank", summary, writer, How.ONLY_ONE)
    return replace(cause, ranks=suspect.changed_alone() or ((rank,) if len(suspect.replicas) == 2 else None))


def _other_result(suspect: Suspect, writer: Op, root: Root) -> Cause:
    op, (odd, usual) = root.op or writer, suspect.pair
    writes = f"{writer.operator.name} writes {suspect.subject}"
    source = _lines_of(op), f"{op.operator.name} differs first"
    if root.way is Way.NUMBER and root.partner is not None:
        ours, theirs = (side.scalars[1:-1][:_SHOWN_CHARACTERS] for side in (op, root.partner))
        summary = f"{writes} from a Python value that is {ours} on rank {odd} and {theirs} on rank {usual}."
        return _cause(suspect, "collective", "value", summary, writer, How.NUMBER, source)
    if root.way is Way.KERNEL:
        summary = f"{op.operator.name} gave the ranks different outputs for the same inputs."
        return _cause(suspect, "kernel", "kernel", summary, op, How.KERNEL)
    if root.way is Way.UNWRITTEN:
        summary = f"{suspect.subject} holds memory from {op.operator.name} that was never written."
        cause = _cause(suspect, "uninitialized-memory", "value", summary, op, How.UNWRITTEN)
        return replace(cause, advice="Initialise every element of it, or allocate it with torch.zeros.")
    summary = f"{writes} from data that differs between the ranks."
    fault = _start_fault(suspect) if suspect.parting.is_initial and writer.site.module is None else "value"
    return _cause(suspect, "collective", fault, summary, writer, None, source)


def _draw_behind(root: Root, events: Sequence[Sequence[Event]]) -> tuple[str, Lines, Lines] | None:
    """The generator whose draws differed, the lines of the draw, and those that seeded it."""
    op, partner = root.op, root.partner
    if op is None or partner is None or root.way not in (Way.RANDOM, Way.ENTERED, Way.NUMBER):
        return None
    library, lines = "torch", _lines_of(op)
    if root.way is not Way.RANDOM:
        ours, theirs = (_draw_before(own, side) for own, side in zip(events, (op, partner), strict=True))
        if ours is None or theirs is None or ours.lines != theirs.lines or ours.value == theirs.value:
            return None
        library, lines = ours.library, ours.lines
    seeds = [e for e in events[0] if e.source is Source.SEED and e.library == library and e.op <= op.index and e.lines]
    return library, lines, seeds[-1].lines if seeds else ()


def _draw_before(events: Sequence[Event], op: Op) -> Event | None:
    """A draw outside torch with no other op between it and this one."""
    draws = (e for e in reversed(events) if e.source is Source.DRAW and e.library != "torch" and e.op == op.index)
    return next(draws, None)


def _drawn(suspect: Suspect, writer: Op, library: str, draw: Lines, seed: Lines) -> Cause:
    generator = _GENERATORS.get(library, "a generator")
    if suspect.parting.is_initial:
        summary = f"The replicas never started equal: {generator} draws another {suspect.name} on each rank"
        summary += ", and no broadcast follows."
    else:
        summary = f"{writer.operator.name} writes {suspect.subject} from draws of {generator}, which differ by rank."
    fault = _start_fault(suspect) if suspect.parting.is_initial else "draw"
    cause = _cause(suspect, f"rng-{library}", fault, summary, writer, How.RANDOM)
    return replace(cause, places=[(draw, "drawn here"), (seed[:1], "last seeded here"), *cause.places])


def _start_fault(suspect: Suspect) -> str:
    return f"start-{suspect.held.wrapping.by.lower()}" if suspect.held.wrapping else "start"


def _corruption(suspect: Suspect, rank: int | None, root: Root) -> Cause:
    where = "" if rank is None else f" on rank {rank}"
    reader = None if root.op is None or root.op.operator.role is Role.MARK else root.op
    summary = f"{_changed_tensor(suspect, root)} changed{where}, and no op wrote to it."
    places = [
        (_line_of_change(suspect), "the bits changed while this line ran"),
        (_lines_of(root.op), f"first read here afterwards{f', by {reader.operator.name}' if reader else ''}"),
        (_lines_of(root.last_seen), "the last op before that" if root.way is Way.DELIVERED else "still right here"),
    ]
    advice = advice_on("corruption", suspect.framework, suspect.name)
    ranks = None if rank is None else suspect.changed_alone() or (rank,)
    return Cause("corruption", sentence(summary), advice, places, ranks, origin=How.OVERWRITTEN.value)


def _changed_tensor(suspect: Suspect, root: Root) -> str:
    """It may be another than the first to differ, since clipping spreads one gradient's fault to all."""
    if root.mark is None:
        is_itself = suspect.flip() or root.way is Way.DELIVERED
        return suspect.subject if is_itself else f"the memory that {suspect.subject} is computed from"
    number, part = marked_by(root.mark)
    held = suspect.replicas[suspect.pair[root.side]].held
    return describe(next((name for name in held if held[name].number == number), suspect.name), part)


def _changes(suspect: Suspect, rank: int, since: int = -1) -> list[Change]:
    moments = (m for m in suspect.replicas[rank].moments if since < m.serial <= suspect.moment(rank).serial)
    return [change for moment in moments for change in moment.changes]


def _line_of_change(suspect: Suspect) -> Lines:
    """A line during which the suspect changed on one of the pair, and not on the other."""
    ours, theirs = (
        [change.lines for change in _changes(suspect, rank, _serial_before(suspect, rank))] for rank in suspect.pair
    )
    return next((lines for lines in (*ours, *theirs) if ours.count(lines) != theirs.count(lines)), ())


def untraced_cause(suspect: Suspect, reason: str) -> Cause:
    """What is known without the ops. `reason` says why they were of no help, as a clause."""
    odd, usual = suspect.pair
    update = suspect.moment(odd).lines, "the update"
    if settings := other_settings(suspect):
        summary = "The optimizer's {} is {} on rank {odd} and {} on rank {usual}.".format(
            *settings, odd=odd, usual=usual
        )
        advice = advice_on("settings", suspect.framework, suspect.name)
        return Cause("collective", summary, advice, [*_places_of_settings(suspect), update])
    if missing := tuple(rank for rank, value in suspect.parting.values.items() if value is None):
        summary = f"{named_ranks(missing)} had no gradient for {suspect.name} at this update, and the others had one."
        places = [(_line_of_change(suspect), "the gradient changed here on some ranks only"), update]
        return Cause("collective", sentence(summary), advice_on("skipped", suspect.framework, suspect.name), places)
    before = suspect.moment_before(odd)
    places = [
        (suspect.moment(odd).lines, "it differed here"),
        (before.lines if before else (), "last seen here before that"),
    ]
    if suspect.parting.is_initial:
        summary = f"The replicas never started equal. The cause was not found, because {reason}."
        return Cause(
            "unknown", summary, advice_on(_start_fault(suspect), suspect.framework, suspect.name), [suspect.made()]
        )
    summary = f"The first to differ is {suspect.subject}. The cause was not found, because {reason}."
    places.insert(0, (_line_of_change(suspect), "it changed here on some ranks only"))
    return Cause("unknown", summary, advice_on("unknown", None, suspect.name), places, suspect.changed_alone())


def passing_corruption(suspect: Suspect) -> Cause | None:
    """For a fault that the traced launch did not repeat. One flipped bit is the mark of no program's doing."""
    ranks = suspect.changed_alone() or odd_ranks(suspect.parting.values)
    if ranks is None or suspect.flip() is None:
        return None
    summary = f"One bit of {suspect.subject} changed on {named_ranks(ranks)} alone, and in a second launch it did not."
    places = untraced_cause(suspect, "").places
    return Cause("corruption", summary, advice_on("corruption", suspect.framework, suspect.name), places, ranks)


def _places_of_settings(suspect: Suspect) -> list[Noted]:
    pairs = itertools.zip_longest(*(_changes(suspect, rank) for rank in suspect.pair))
    parted = next(((a or b).lines for a, b in pairs if a is None or b is None or a.fingerprint != b.fingerprint), ())
    group = suspect.group(suspect.pair[0])
    made = (
        [(group.scheduler_lines, "the scheduler is made here"), (group.lines, "the optimizer is made here")]
        if group
        else []
    )
    return [(parted, "the settings differ from this line on"), *made]
