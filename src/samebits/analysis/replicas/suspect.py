"""The tensor at which the ranks parted, with what each cause needs to know about it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...model.sharing import GRADIENT, VALUE, Group, Held, Lines, Moment
from ...model.wording import capitalised, ranks_in_words
from .flips import Flip, single_flip
from .parting import Parting
from .timeline import Replica, Timeline, classes, differ, odd_ranks

Noted = tuple[Lines, str]  # the user's lines, and what happens at the innermost


@dataclass(frozen=True)
class Cause:
    name: str  # one of the contract's
    summary: str
    advice: str
    places: Sequence[Noted] = ()
    ranks: tuple[int, ...] | None = None  # where evidence other than a majority shows them
    op: str | None = None
    origin: str | None = None


@dataclass(frozen=True)
class Suspect:
    timeline: Timeline
    parting: Parting

    @property
    def name(self) -> str:
        return self.parting.share.name

    @property
    def held(self) -> Held:
        return self.parting.share.held

    @property
    def subject(self) -> str:
        return describe(self.name, self.parting.part)

    @property
    def pair(self) -> tuple[int, int]:
        """An odd rank, and one of the largest set of equal ranks."""
        largest, *others = classes(self.parting.values)
        return others[0][0], largest[0]

    @property
    def replicas(self) -> dict[int, Replica]:
        return {rank: self.timeline.replicas[rank] for rank in self.parting.values}

    @property
    def step(self) -> int:
        """The first rank's own number for the step that has the parting."""
        return self.timeline.step_of(self.parting.point, self.parting.values)

    @property
    def has_majority(self) -> bool:
        return odd_ranks(self.parting.values) is not None

    @property
    def framework(self) -> str | None:
        return self.timeline.framework

    def moment(self, rank: int) -> Moment:
        return self.timeline.replicas[rank].points[self.parting.point]

    def passes(self, rank: int) -> list[Moment]:
        return self.timeline.replicas[rank].passes_before(self.parting.point)

    def moment_before(self, rank: int) -> Moment | None:
        """The last at which this part was seen before the parting."""
        replica, serial = self.timeline.replicas[rank], self.moment(rank).serial
        earlier = (moment for moment in reversed(replica.moments) if moment.serial < serial)
        return next((m for m in earlier if replica.fingerprint(m, self.name, self.parting.part) is not None), None)

    def values_before(self) -> dict[int, int | None]:
        moments = {rank: self.moment_before(rank) for rank in self.replicas}
        return {
            rank: self.replicas[rank].fingerprint(moment, self.name, self.parting.part) if moment else None
            for rank, moment in moments.items()
        }

    def changed_alone(self) -> tuple[int, ...] | None:
        """The ranks on which it changed, if it was equal at the moment before and has stayed so on the others."""
        before, now = self.values_before(), self.parting.values
        changed = tuple(rank for rank in now if now[rank] != before[rank])
        return changed if not differ(before) and 0 < len(changed) < len(now) else None

    def flip(self) -> Flip | None:
        ours, theirs = (self.parting.values[rank] for rank in self.pair)
        return None if ours is None or theirs is None else single_flip(ours, theirs, self.held.dtype, self.held.shape)

    def group(self, rank: int) -> Group | None:
        """The parameter group that has it, in the step of the parting."""
        replica = self.timeline.replicas[rank]
        groups = replica.turns[self.parting.point.turn][-1].groups
        return next((group for group in groups if replica.held[self.name].number in group.numbers), None)

    def made(self) -> Noted:
        group = self.group(self.pair[0])
        if self.held.lines or group is None:
            return self.held.lines, f"{self.name} is made here"
        return group.lines, f"the optimizer is given {self.name} here"

    def outer_lines(self) -> Lines:
        """The calls around the whole loop, such as main() or trainer.fit(). They tell the user least."""
        turn = self.timeline.replicas[self.pair[0]].turns[self.parting.point.turn]
        return turn[-1].lines if self.framework in ("lightning", "transformers") else turn[-1].lines[1:]


def describe(name: str, part: str) -> str:
    if part == VALUE:
        return name
    return f"the gradient of {name}" if part == GRADIENT else f"the optimizer's {part} of {name}"


def named_ranks(ranks: Iterable[int]) -> str:
    return ranks_in_words(sorted(ranks), 8)


def sentence(text: str) -> str:
    """Capitalise our own words, and never a tensor's name."""
    return capitalised(text) if text.startswith(("the ", "rank")) else text
