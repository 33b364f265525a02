"""Puts a cause and its fix into a finding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..model.findings import Finding, Fix, Location
from ..model.pins import PINS
from .figures import Price
from .links import LATER
from .locations import distinct_locations, relative_to
from .suspects import Suspect


def with_cause(located: Finding, suspect: Suspect, base: str) -> Finding:
    """`located` says where the difference entered the trace; the suspect, where it came from."""
    is_sure = suspect.doubt < LATER
    own = [Location(relative_to(file, base), line, note) for (file, line), note in suspect.places]
    entered = [dataclasses.replace(place, note=place.note or _entry_note(located)) for place in located.locations[:1]]
    rivals = [Location(relative_to(file, base), line, f"or: {note}") for (file, line), note in suspect.rivals]
    if is_sure:
        places = [*own[:1], *rivals[:1], *entered, *own[1:], *rivals[1:], *located.locations[1:]]
    else:
        maybe = [dataclasses.replace(place, note=f"perhaps: {place.note}") for place in own]
        places = [*entered, *maybe, *located.locations[1:]]
    if is_sure and suspect.story:
        here = " or ".join(f"{place.file}:{place.line}" for place in (*places[:1], *rivals))
        summary = suspect.story.replace("{here}", f" at {here}" if here else "")
    else:
        removes = PINS[suspect.pin].removes.replace("`", "")
        summary = f"The difference comes from {removes}; the line at fault is not certain. {located.summary}"
    return dataclasses.replace(
        located,
        cause=suspect.cause,
        summary=summary,
        locations=distinct_locations(iter(places)),
        advice=f"To fix it for good: {lasting_fix(suspect)}",
    )


def lasting_fix(suspect: Suspect) -> str:
    return (suspect.lasting_fix if suspect.doubt < LATER else None) or PINS[suspect.pin].lasting_fix


def _entry_note(located: Finding) -> str:
    return "the difference enters the trace here" + (f", at {located.op}" if located.op else "")


def proved_fix(suspect: Suspect, cure: Sequence[str], runs: int, without: tuple[int, int], price: Price | None) -> Fix:
    """`without` is how many runs were made without this pin, and how many results they gave."""
    pins = ",".join(cure)
    summary = f"With --pin {pins}, {runs} runs of {runs} agree. "
    summary += f"Without {'it' if len(cure) == 1 else suspect.pin}, {without[0]} runs gave {without[1]} results."
    if caution := PINS[suspect.pin].caution:
        summary += f" Take care with this pin in a real job: {caution}."
    cost, within_noise = price or (None, None)
    return Fix(summary, (suspect.pin,), True, cost, within_noise, runs, lasting_fix(suspect))


def unproved_fix(suspect: Suspect, why: str, pins: Sequence[str] = ()) -> Fix:
    return Fix(f"Not proved: {why}.", tuple(pins), lasting=lasting_fix(suspect))
