"""What is not as it was after a resume, although the bits agree so far."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.resume import Approach, Gauge, Part
from ..locations import relative_to

_WORDS = {
    Part.SCHEDULER: (
        "The {name}{where} is not restored ({changes}). That has not changed the bits within these steps, but is "
        "likely to later. Save its state_dict(), or raise --steps to see."
    ),
    Part.POSITION: (
        "The loop{where} goes on from another place ({changes}). If it counts the epochs or steps of the whole job, "
        "a resumed job ends at another step. Raise --steps beyond the job's end to see."
    ),
    Part.WEIGHTS: (
        "`{name}` is shaped like the weights, as a moving average is, and is not restored. It does not reach the "
        "training within these steps. If you use it, save it."
    ),
}


def moved_gauges(ours: Approach, theirs: Approach) -> Iterator[tuple[Gauge, str]]:
    """Those of the uninterrupted run that stand elsewhere in the resumed run, each with how."""
    for gauge in ours.gauges:
        twins = [other.values for other in theirs.gauges if (other.part, other.name) == (gauge.part, gauge.name)]
        if twins and gauge.values not in twins:
            now = dict(twins[-1])
            changes = (f"{key} is {now.get(key)}, not {value}" for key, value in gauge.values if now.get(key) != value)
            yield gauge, ", ".join(changes)


def doubts(ours: Approach, theirs: Approach, base: str) -> list[str]:
    notes = []
    for gauge, changes in moved_gauges(ours, theirs):
        where = "".join(f" at {relative_to(file, base)}:{line}" for file, line in gauge.place)
        notes.append(_WORDS[gauge.part].format(name=gauge.name, where=where, changes=changes))
    return notes
