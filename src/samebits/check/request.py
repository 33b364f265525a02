"""What the user asks of a check."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..runs.launch import Limits
from ..runs.supervision import Patience

LAUNCHES_FOR_THE_CAUSE = 30


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    steps: int
    runs: int
    patience: Patience = field(default_factory=Patience)
    keep: Sequence[str] = ()
    pins: Sequence[str] = ()
    max_launches: int | None = None
    max_seconds: float | None = None
    guarantee: str = "rerun"
    resume_with: Sequence[str] = ()  # arguments that are added to the command of a resumed run
    local: Sequence[str] = ()  # patterns of the tensors that each rank has its own of
    against: str = ""  # a record's path
    update: bool = False
    versus: Sequence[str] = ()  # the command that counts as the old one
    revisions: str = ""
    vary: Sequence[str] = ()
    nproc: Sequence[int] = ()  # the numbers of workers to compare

    @property
    def limits(self) -> Limits:
        return Limits(self.max_launches or self.runs + LAUNCHES_FOR_THE_CAUSE, self.max_seconds or math.inf)
