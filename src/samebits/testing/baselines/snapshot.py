"""What a baseline holds: a run's steps, or a checked value as a single step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...model.platforms import Platform
from ...model.records import Kind, Slot

LOSS = Slot(Kind.LOSS, "loss")


class Taken(NamedTuple):
    """One value at one moment."""

    fingerprint: int
    type: str  # such as "float32[3, 4]"
    samples: tuple[float, ...] = ()


Moment = dict[Slot, Taken]


@dataclass(frozen=True)
class Snapshot:
    platform: Platform
    moments: list[Moment]  # of a run, the initial weights and then each step

    @property
    def steps(self) -> int:
        return len(self.moments) - 1
