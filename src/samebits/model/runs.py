"""One execution of the user's command, as the host saw it."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from .plan import Plan
from .records import Record


class Ending(enum.Enum):
    EXITED = enum.auto()  # by itself, with any status
    STOPPED = enum.auto()  # by us, having done the steps that were wanted
    IDLE = enum.auto()  # by us: nothing was running
    TIMED_OUT = enum.auto()  # by us: busy, but no step came
    UNPROBED = enum.auto()  # by us: torch was loaded in a process without the probe
    PROBE_FAILED = enum.auto()
    INTERRUPTED = enum.auto()
    OUT_OF_TIME = enum.auto()  # by us: the whole check's time is up


@dataclass(frozen=True)
class Run:
    name: str
    plan: Plan
    ending: Ending
    status: int | None  # the command's; negative for a signal
    records: tuple[Record, ...]
    output: tuple[str, ...] = ()  # its last lines
    cut_short: frozenset[str] = frozenset()  # the records of trainers that were still on their way when stopped
    waited: float = 0.0  # seconds since the last step
    stack: tuple[tuple[str, int], ...] = ()  # where it was stuck, innermost first
    refused: tuple[tuple[str, str], ...] = ()  # writes, each with the reason
    disk_full: bool = False

    @property
    def trainers(self) -> list[Record]:
        return [record for record in self.records if record.trainer is not None and record.steps]

    @property
    def lead(self) -> Record:
        """The trainer of the lowest rank."""
        return min(self.trainers, key=lambda record: record.rank)
