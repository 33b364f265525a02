"""How far apart elements are, in figures and in words."""

from __future__ import annotations

from dataclasses import dataclass

from ...model.findings import Entry


@dataclass(frozen=True)
class Distance:
    elements: int = 0  # whose bits differ
    ulps: int | None = None  # None if no two of them are numbers
    largest: float | None = None  # of the finite gaps
    nans: int = 0  # where one is NaN
    both_nans: int = 0
    infinities: int = 0
    zeros: int = 0  # 0.0 against -0.0

    def __add__(self, other: Distance) -> Distance:
        return Distance(
            self.elements + other.elements,
            max((ulps for ulps in (self.ulps, other.ulps) if ulps is not None), default=None),
            max((gap for gap in (self.largest, other.largest) if gap is not None), default=None),
            self.nans + other.nans,
            self.both_nans + other.both_nans,
            self.infinities + other.infinities,
            self.zeros + other.zeros,
        )


def entry_for(name: str, distance: Distance, total: int, dtype: str, values: str = "") -> Entry:
    """`values` shows both, where there is only one element."""
    parts = [values or f"{distance.elements:,} of {total:,} elements"]
    at_most = "up to " * (distance.elements > 1)
    if distance.ulps and ("float" in dtype or "complex" in dtype):
        gap = "" if distance.largest is None else f" ({distance.largest:.3g})"
        parts += [f"by {at_most}{distance.ulps:,} ULP{'s' * (distance.ulps > 1)}{gap}"]
    elif distance.ulps and dtype != "bool" and not values:
        parts += [f"by {at_most}{distance.ulps:,}"]
    oddities = {
        "NaN on one side": distance.nans,
        "NaN on both sides, with other bits": distance.both_nans,
        "infinite": distance.infinities,
        "0.0 against -0.0": 0 if values else distance.zeros,
    }
    parts += [text if values else f"{number:,} {text}" for text, number in oddities.items() if number]
    return Entry(name, ", ".join(parts), None, distance.elements, total, distance.ulps, distance.largest)
