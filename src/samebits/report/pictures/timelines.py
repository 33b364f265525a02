"""Lanes along the clock: those of a watched job, and those of the nodes in a diagnosis."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...model.findings import Finding
from ...model.pictures import FAULT, REMARK, REPLAYING, SAVING, STARTING, SYMPTOM, TRAINING, Event, Span
from ...model.wording import count, duration
from ..facts import clock
from .plots import Axis, Dot, Plot, line_through, linear_axis, step_axis

_MOST_LANES, _MOST_TICKS = 24, 4
_CROWDED = 4.0  # percent of the width, within which marks become one
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_INTERVALS = (1, 2, 5, 10, 30, *(n * _MINUTE for n in (1, 2, 5, 10, 30)), *(n * _HOUR for n in (1, 2, 6, 12, 24)))
_GRAVITY = {FAULT: 0, SYMPTOM: 1, REMARK: 2}


@dataclass(frozen=True)
class Block:
    style: str
    left: float
    width: float
    text: str


@dataclass(frozen=True)
class Mark:
    style: str
    left: float
    label: str
    text: str
    target: str


@dataclass(frozen=True)
class Lane:
    name: str
    blocks: Sequence[Block] = ()
    marks: Sequence[Mark] = ()


@dataclass(frozen=True)
class Lanes:
    axis: Axis
    lanes: Sequence[Lane]
    since: str


@dataclass(frozen=True)
class Entry:
    """An event in the list under the lanes."""

    event: Event
    style: str
    when: str
    after: str  # how long after the one before


def job_lanes(spans: Sequence[Span], findings: Sequence[Finding]) -> Lanes:
    axis = _job_axis(spans, findings)
    lanes = [
        Lane(kind, [_block(span, axis) for span in spans if span.kind == kind])
        for kind in (STARTING, TRAINING, REPLAYING, SAVING)
    ]
    marks = [
        Mark(FAULT, axis.at(finding.time), str(number), f"{clock(finding.time)} {finding.summary}", f"finding-{number}")
        for number, finding in enumerate(findings, 1)
        if finding.time
    ]
    lanes.append(Lane("incidents", marks=_uncrowded(marks)))
    return Lanes(axis, [lane for lane in lanes if lane.blocks or lane.marks], clock(axis.low))


def progress_plot(spans: Sequence[Span], findings: Sequence[Finding]) -> Plot | None:
    stretches = [(span, span.steps) for span in spans if span.steps]
    if not any(span.kind == TRAINING for span, _ in stretches):
        return None
    x, y = _job_axis(spans, findings), step_axis(step for _, steps in stretches for step in steps)
    lines = []
    for kind, style in ((TRAINING, "first"), (REPLAYING, "second")):
        ends = [((span.start, a), (span.end, b), None) for span, (a, b) in stretches if span.kind == kind]
        lines += [line_through(kind, style, (point for end in ends for point in end), x, y)] * bool(ends)
    saves = [Dot("a save", "saved", x.at(span.end), y.at(steps[0])) for span, steps in stretches if span.kind == SAVING]
    return Plot("Steps done", "time", x, y, lines, saves)


def span_in_words(span: Span) -> str:
    steps = ""
    if span.steps is not None:
        first, last = span.steps
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    seconds = max(span.end - span.start, 0)
    return f"{span.kind} {steps}".strip() + f", {duration(seconds) if seconds >= 0.1 else 'under 0.1 s'}"


def node_lanes(events: Sequence[Event]) -> Lanes | None:
    timed = [(number, event, event.time) for number, event in enumerate(events, 1) if event.time]
    if not timed:
        return None
    axis, marks = _time_axis([moment for _, _, moment in timed]), defaultdict(list)
    names = list(dict.fromkeys(event.lane for _, event, _ in sorted(timed, key=lambda row: row[1].finding is None)))
    others = set(names[_MOST_LANES - 1 :]) if len(names) > _MOST_LANES else set()
    for number, event, moment in timed:
        text = f"{clock(moment, event.has_year)} {event.summary}"
        lane = count(len(others), "other") if event.lane in others else event.lane
        marks[lane].append(Mark(_style(event), axis.at(moment), str(number), text, f"event-{number}"))
    lanes = [Lane(name, marks=_uncrowded(found)) for name, found in marks.items()]
    return Lanes(axis, lanes, clock(axis.low, timed[0][1].has_year))


def entries(events: Sequence[Event]) -> Iterator[Entry]:
    before = None
    for event in events:
        gap = event.time - before.time if event.time and before and before.time else 0
        after = f"+{duration(gap)}" if gap >= 0.1 and before and before.has_year == event.has_year else ""
        yield Entry(event, _style(event), clock(event.time, event.has_year) if event.time else "no time", after)
        before = event


def _style(event: Event) -> str:
    return event.kind if event.kind in _GRAVITY else REMARK


def _job_axis(spans: Sequence[Span], findings: Sequence[Finding]) -> Axis:
    times = [moment for span in spans for moment in (span.start, span.end)]
    return _time_axis([*times, *(finding.time for finding in findings if finding.time and finding.time >= min(times))])


def _block(span: Span, axis: Axis) -> Block:
    left = axis.at(span.start)
    return Block(span.kind, left, round(max(axis.at(span.end) - left, 0), 2), span_in_words(span))


def _uncrowded(marks: Sequence[Mark]) -> list[Mark]:
    """The gravest of a crowd stands for it."""
    crowds: list[list[Mark]] = []
    for mark in sorted(marks, key=lambda mark: mark.left):
        if crowds and mark.left - crowds[-1][0].left < _CROWDED:
            crowds[-1].append(mark)
        else:
            crowds.append([mark])
    merged = []
    for crowd in crowds:
        mark = min(crowd, key=lambda mark: _GRAVITY[mark.style])
        more = f" And {len(crowd) - 1} more at about this time."
        merged.append(replace(mark, label=f"{mark.label}+", text=mark.text + more) if crowd[1:] else mark)
    return merged


def _time_axis(times: Sequence[float]) -> Axis:
    axis = linear_axis(min(max(moment, 0), 2**33) for moment in times)
    length, zone = axis.high - axis.low, time.localtime(axis.low).tm_gmtoff
    step = next((n for n in _INTERVALS if length / n < _MOST_TICKS), _DAY * (length // (_DAY * _MOST_TICKS) + 1))
    first = axis.low + -(axis.low + zone) % min(step, _DAY)
    ticks = [tick for n in range(_MOST_TICKS + 1) if (tick := first + n * step) <= axis.high] or [axis.low]
    form = "%H:%M:%S" if step < _MINUTE else "%H:%M" if step < _DAY / 2 else "%b %d %Hh" if step < _DAY else "%b %d"
    return replace(axis, ticks=tuple((tick, time.strftime(form, time.localtime(tick))) for tick in ticks))
