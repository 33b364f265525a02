"""Reads what a candidate's process has said so far."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ...model.findings import Finding
from ...model.kernels import Answer, Input, Timing, Trial
from .request import JUDGE, LOADING

Line = tuple[str, int]


@dataclass(frozen=True)
class Activity:
    actor: str = JUDGE
    doing: str = LOADING
    input: Input | None = None


@dataclass(frozen=True)
class Raised(Activity):
    kind: str = ""
    message: str = ""
    lines: tuple[Line, ...] = ()
    wants_gpu: bool = False  # and there is none


class Event(msgspec.Struct, frozen=True):
    """One field is set."""

    activity: Activity | None = None
    finding: Finding | None = None
    answer: Answer | None = None
    trial: Trial | None = None
    timing: Timing | None = None
    note: str | None = None
    doubt: str | None = None  # why the verdict cannot be healthy
    misuse: str | None = None
    error: Raised | None = None
    platform: str | None = None
    candidate_line: Line | None = None
    weak_problem: bool = False
    judged: bool = False  # what follows can no longer fail it by crashing
    done: bool = False


@dataclass
class Account:
    path: Path
    events: list[Event] = field(default_factory=list)  # but for the activities
    activity: Activity = field(default_factory=Activity)
    activities: int = 0
    _read: int = 0

    def catch_up(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._read)
            *lines, rest = file.read().split(b"\n")
            self._read = file.tell() - len(rest)
            for line in lines:
                with contextlib.suppress(ValueError, RecursionError, msgspec.ValidationError):  # a wild kernel wrote it
                    self._add(msgspec.convert(json.loads(line), Event))

    def _add(self, event: Event) -> None:
        if event.activity is None:
            self.events.append(event)
        else:
            self.activity, self.activities = event.activity, self.activities + 1
