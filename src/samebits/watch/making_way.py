"""Answers a signal: a job with a Checkpointer saves at one step on all ranks, and any other gets the signal."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..model.findings import Finding
from ..model.statuses import signal_name
from ..model.wording import duration, ranks_in_words
from .incidents import Incident, Kind
from .roster import Roster
from .storing import Storing

_NEXT_STEP_SECONDS = 2  # to wait for one step more, with which the resumed job can be compared


@dataclass
class MakingWay:
    signal: int
    since: float
    grace: float
    ranks: set[int] = field(default_factory=set)  # that were signalled, as long as no watch was
    is_for_the_job: bool = False
    is_saving: bool = False
    is_passed_on: bool = False
    has_reached_ranks: bool = False
    limits: dict[int, int] = field(default_factory=dict)  # by rank
    target: int | None = None
    _durable_since: float | None = None
    _is_overdue: bool = False

    def choose_target(self, roster: Roster) -> None:
        """The first step that no rank has passed."""
        stepping = [process.rank for process in roster.live if process.stepped is not None] or list(roster.ranks)
        if self.target is None and self.limits and all(rank in self.limits for rank in stepping):
            self.target = max(self.limits.values())

    def saved_step(self, storing: Storing) -> int | None:
        durable = storing.durable
        return durable if durable is not None and self.target is not None and durable >= self.target else None

    def is_done(self, storing: Storing, agreed: int, now: float) -> bool:
        if not self.is_saving or storing.is_checkpointer_busy:
            return False
        if (saved := self.saved_step(storing)) is None:
            self._is_overdue = now - self.since > self.grace
            return self._is_overdue
        self._durable_since = self._durable_since or now
        return agreed > saved or now - self._durable_since > _NEXT_STEP_SECONDS

    def incident(self, storing: Storing, offset: int | None, reached: int) -> Incident:
        name, saved = signal_name(self.signal), self.saved_step(storing)
        if saved is not None:
            what = f"and it saved step {(offset or 0) + saved}"
        elif self._is_overdue:
            what = f"and it came to no save within the {duration(self.grace)} of --grace"
        elif self.is_saving and not self.is_passed_on:
            what = "and it ended before it could save"
        else:
            what = "which was passed on to the command"
        step = (offset or 0) + saved if saved is not None else reached or None
        if self.is_for_the_job:
            return Incident(Kind.PREEMPTION, Finding("cancelled", f"The job got {name}, {what}.", step))
        ranks = tuple(sorted(self.ranks))
        summary = f"{ranks_in_words(ranks).capitalize()} got {name}, {what.replace(' it ', ' the job ', 1)}."
        return Incident(Kind.FAILURE, Finding("killed", summary, step, ranks), True, name)
