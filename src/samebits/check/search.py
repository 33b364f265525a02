"""Finds the smallest set of pins that makes the runs agree. Evidence proposes; runs decide."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Protocol

from ..analysis.suspects import Suspect
from ..model.pins import PINS
from .halving import fewest

_PAIR = 2
_FURTHER_TRACES = 2
_ONE_BY_ONE_UP_TO = 4


class Outcome(str, enum.Enum):
    AGREED = "agreed"
    DIFFERED = "differed"
    FAILED = "failed"  # the job did not run through, so nothing was learnt


class Experiments(Protocol):
    def attempt(self, pins: Sequence[str], runs: int) -> Outcome:
        """Run until so many runs with these pins agree, or one does not. What has been run is not run again."""

    def is_needed(self, pin: str, others: Sequence[str]) -> bool:
        """Whether runs with only the other pins differ."""

    def runs_needed(self, pins: Sequence[str]) -> int: ...

    def suspects(self, pins: Sequence[str]) -> list[Suspect]:
        """For the difference that is left with these pins."""

    def could_help(self) -> list[str]:
        """Every pin that can have an effect on this job."""


def find_cure(lab: Experiments) -> list[str] | None:
    chosen: list[str] = []
    harmful: set[str] = set()
    for proposed in _proposals(lab, chosen):
        new = [pin for pin in dict.fromkeys(proposed) if pin not in chosen and pin not in harmful]
        while new and lab.attempt([*chosen, *new], _PAIR) is Outcome.FAILED:
            harmful.add(_breaker(lab, chosen, sorted(new, key=_is_blunt)))
            new = [pin for pin in new if pin not in harmful]
        chosen += new
        if new and (cure := _settle(lab, sorted(chosen, key=_is_blunt))):
            return cure
    return None


def _breaker(lab: Experiments, kept: list[str], pins: list[str]) -> str:
    """The first of `pins` that makes the job fail, by halving."""
    front, back = pins[: len(pins) // 2], pins[len(pins) // 2 :]
    if not front:
        return back[0]
    if lab.attempt([*kept, *front], 1) is Outcome.FAILED:
        return _breaker(lab, kept, front)
    return _breaker(lab, [*kept, *front], back)


def _is_blunt(pin: str) -> bool:
    return PINS[pin].caution is not None


def _proposals(lab: Experiments, chosen: Sequence[str]) -> Iterator[list[str]]:
    """Pins to add to those chosen so far: the likeliest alone, then others with evidence, then all that is left."""
    suspects = lab.suspects(())
    linked = [suspect.pin for suspect in suspects if suspect.is_linked]
    yield linked[:1]
    yield [pin for pin in linked if not _is_blunt(pin)]
    for _ in range(_FURTHER_TRACES):
        left = lab.suspects(chosen)
        suspects = [*left, *suspects]
        linked = [suspect.pin for suspect in left if suspect.is_linked and suspect.pin not in chosen]
        if not linked:
            break
        yield [pin for pin in linked if not _is_blunt(pin)] or linked[:1]
    possible = [*(suspect.pin for suspect in suspects), *lab.could_help()]
    yield [pin for pin in possible if not _is_blunt(pin)]
    yield possible


def _settle(lab: Experiments, pins: list[str]) -> list[str] | None:
    """A pair may agree by luck, so a set that then fails its proof sends us back to a larger one."""

    def cures(some: Sequence[str]) -> bool:
        return lab.attempt(some, _PAIR) is Outcome.AGREED

    failed: list[list[str]] = []
    while cures(pins):
        cure = fewest(pins, cures) if len(pins) > _ONE_BY_ONE_UP_TO else list(pins)
        for pin in reversed(cure[:]):
            if not lab.is_needed(pin, [other for other in cure if other != pin]):
                cure.remove(pin)
        cure = pins if cure in failed else cure
        if lab.attempt(cure, lab.runs_needed(cure)) is Outcome.AGREED:
            return cure
        failed.append(cure)
    return None
