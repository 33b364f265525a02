"""One candidate with its problem: what all the questions share."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from ...model.kernels import FORWARD
from ..kernels.request import Request
from .cases import Case
from .channel import Channel
from .oracle import Oracle
from .problems import Problem
from .subjects import CallError, Subject
from .values import Results


@dataclass
class Bench:
    request: Request
    channel: Channel
    problem: Problem
    cases: list[Case]  # the problem's own, under several seeds
    first: Results = field(default_factory=dict)  # what the candidate's first call gave
    usual: Results = field(default_factory=dict)  # and a later one
    has_state: bool = False  # which that first call changed
    is_erratic: bool = False  # so equal or unequal bits explain nothing
    is_random: bool = False  # it draws other numbers than the reference, so they cannot be compared
    _unseen: int = 0

    @property
    def candidate(self) -> Subject:
        return self.problem.candidate

    @property
    def reference(self) -> Subject | None:
        return self.problem.reference

    def oracle(self, case: Case, direction: str = FORWARD) -> Oracle:
        assert self.reference is not None
        return Oracle(self.reference, case, direction, self.request.factor)

    def oracle_if_allowed(self, case: Case, direction: str = FORWARD) -> Oracle | None:
        with contextlib.suppress(CallError):
            return self.oracle(case, direction) if self.reference else None
        return None

    def unseen_case(self) -> Case:
        self._unseen += 1
        return self.problem.make(self.request.seed + len(self.cases) + self._unseen)

    def other_than(self, case: Case) -> Case:
        return self.cases[case is self.cases[0]]
