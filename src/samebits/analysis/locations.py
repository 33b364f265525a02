"""Turns the places of a trace into the locations of a finding."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..model.findings import Location
from ..model.traces import Op

_MAX_LOCATIONS = 6


def lines_of(op: Op, base: str, note: str | None) -> list[Location]:
    """The user's innermost line, its callers, and last the library's line that made the call."""
    return [
        Location(
            relative_to(line.file, base),
            line.number,
            note if rank == 0 else "the call inside the library" if line.in_library else "called from here",
        )
        for rank, line in enumerate(sorted(op.site.lines, key=lambda line: line.in_library))
    ]


def distinct_locations(locations: Iterable[Location]) -> tuple[Location, ...]:
    seen: dict[tuple[str, int], Location] = {}
    for location in locations:
        seen.setdefault((location.file, location.line), location)
    return tuple(seen.values())[:_MAX_LOCATIONS]


def relative_to(path: str, base: str) -> str:
    return path.removeprefix(base.rstrip(os.sep) + os.sep)
