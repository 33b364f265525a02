"""Compares two runs, trainer by trainer and step by step."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..model.records import DECISIVE, UNNAMED, Kind, Record, Slot, Step

Pair = tuple[Record, Record]
_Item = TypeVar("_Item")

_AUXILIARY = (Kind.BUFFER, Kind.OPTIMIZER)  # these matter only through what they do to the loss and the weights


@dataclass(frozen=True)
class Difference:
    """The first step at which one trainer's bits differ between two runs."""

    pair: Pair
    rank: int
    steps: tuple[Step, Step]
    slots: tuple[Slot, ...]
    evidence: tuple[Slot, ...]  # what else differs at that step, such as the batch

    @property
    def step(self) -> int:
        return self.steps[0].number

    def differs_in(self, kind: Kind) -> bool:
        """Whether evidence of this kind differs too."""
        return any(slot.kind is kind for slot in self.evidence)


def pair_trainers(first: Sequence[Record], second: Sequence[Record]) -> list[Pair]:
    """Match trainers by rank."""
    others = _by_rank(second)
    pairs: list[Pair] = []
    for rank, ours in sorted(_by_rank(first).items()):
        theirs = others[rank]
        pairs += pair_within_rank(ours, theirs, _are_twins) if len(ours) > 1 else zip(ours, theirs, strict=False)
    return pairs


def pair_within_rank(
    ours: Sequence[_Item], theirs: Sequence[_Item], are_twins: Callable[[_Item, _Item], bool]
) -> list[tuple[_Item, _Item]]:
    """Equal ones match first, whichever was started first. The rest match in order."""
    pairs, unmatched, left = [], [], list(theirs)
    for item in ours:
        if twin := next((other for other in left if are_twins(item, other)), None):
            left.remove(twin)
            pairs.append((item, twin))
        else:
            unmatched.append(item)
    return [*pairs, *zip(unmatched, left, strict=False)]


def _are_twins(first: Record, second: Record) -> bool:
    return len(first.steps) == len(second.steps) and first_difference((first, second)) is None


def _by_rank(records: Sequence[Record]) -> dict[int, list[Record]]:
    groups: dict[int, list[Record]] = defaultdict(list)
    trainers = [(r.trainer.worker, r.process.pid, r) for r in records if r.trainer and r.process and r.steps]
    for *_, record in sorted(trainers, key=lambda entry: entry[:2]):
        groups[record.rank].append(record)
    return groups


def differences(first: Sequence[Record], second: Sequence[Record], *, edited: bool = False) -> list[Difference]:
    """Each trainer's first difference within the steps that both runs did, earliest first.

    If the program may have been `edited` between the runs, its tensors may have other names.
    """
    rank_of = rank_numbering(first)
    found = []
    for pair in pair_trainers(first, second):
        if difference := first_difference(pair, rank_of(pair[0]), edited=edited):
            found.append(difference)
    return sorted(found, key=lambda difference: (difference.step, difference.rank))


def rank_numbering(records: Sequence[Record]) -> Callable[[Record], int]:
    """Spawned workers without a process group are numbered in the order of their start."""
    workers = sorted({r.trainer.worker for r in records if r.trainer and r.trainer.rank is None})
    return lambda r: workers.index(r.trainer.worker) if r.trainer and r.trainer.rank is None else r.rank


def first_difference(pair: Pair, rank: int = 0, *, edited: bool = False) -> Difference | None:
    companions = _Companions()
    for steps in _common_steps(pair):
        drifted = [] if tasks_overlap(pair) else companions.drifted(*steps)  # then other tasks' models are in flux
        if steps[0].slots == steps[1].slots and steps[0].fingerprints == steps[1].fingerprints:
            continue
        if decisive := [*decisive_slots(*steps, edited=edited), *drifted]:
            differing = _differing(steps[0].by_slot(), steps[1].by_slot())
            evidence = (slot for slot in differing if slot.kind not in DECISIVE and slot.kind is not Kind.COMPANION)
            return Difference(pair, rank, steps, tuple(decisive), tuple(evidence))
    return None


def decisive_slots(first: Step, second: Step, *, edited: bool = False) -> list[Slot]:
    """Those that differ, and count."""
    ours, theirs = first.by_slot(), second.by_slot()
    decisive = [slot for slot in _differing(ours, theirs) if slot.kind in DECISIVE]
    if edited:
        return _beyond_edits(decisive, ours, theirs)
    return [] if _only_renamed(decisive, ours, theirs) else decisive


def _differing(ours: dict[Slot, int], theirs: dict[Slot, int]) -> list[Slot]:
    return [slot for slot in {**ours, **theirs} if ours.get(slot) != theirs.get(slot)]


class _Companions:
    """A module outside training counts if it began alike and is then computed differently, as an average may be.

    A mere snapshot of the model does not: when it is taken may depend on the clock, or on an evaluation.
    """

    def __init__(self) -> None:
        self._began_alike: dict[Slot, bool] = {}
        self._trained: set[int] = set()

    def drifted(self, first: Step, second: Step) -> list[Slot]:
        ours, theirs = first.by_slot(), second.by_slot()
        self._trained.update(value for slot, value in ours.items() if slot.kind in (Kind.WEIGHT, Kind.BUFFER))
        drifted = []
        for slot, value in ours.items():
            if slot.kind is Kind.COMPANION and slot in theirs:
                alike = value == theirs[slot]
                is_snapshot = value in self._trained or theirs[slot] in self._trained
                if self._began_alike.setdefault(slot, alike) and not alike and not is_snapshot:
                    drifted.append(slot)
        return drifted


def _common_steps(pair: Pair) -> Iterator[tuple[Step, Step]]:
    keyed = _by_task if tasks_overlap(pair) else _by_number
    ours, theirs = keyed(pair[0]), keyed(pair[1])
    return ((step, theirs[key]) for key, step in ours.items() if key in theirs)


def tasks_overlap(records: Sequence[Record]) -> bool:
    return any(record.trainer and record.trainer.tasks_overlap for record in records)


def _by_number(record: Record) -> dict[object, Step]:
    return {step.number: step for step in record.steps}


def _by_task(record: Record) -> dict[object, Step]:
    outside = itertools.count(1)
    return {step.task or ("", step.number and next(outside)): step for step in record.steps}


def may_be_swapped(pair: Pair) -> bool:
    """Whether the tasks may only have traded their work, as those that take jobs from a queue do."""
    seen = [{_decisive(step) for step in record.steps} for record in pair]
    pairs = ((a, b) for a, b in _common_steps(pair) if a.number)  # only one task's initial weights are recorded
    return all(_decisive(a) in seen[1] or _decisive(b) in seen[0] for a, b in pairs)


def _decisive(step: Step) -> tuple[int, ...]:
    return tuple(step.fingerprints_of(*DECISIVE))


def _only_renamed(slots: Sequence[Slot], ours: dict[Slot, int], theirs: dict[Slot, int]) -> bool:
    """Tensors outside modules are numbered in the order found, which need not be the same in each run."""
    if not all(slot.name.startswith(UNNAMED) or slot not in ours or slot not in theirs for slot in slots):
        return False
    first, second = (Counter((slot.kind, run[slot]) for slot in slots if slot in run) for run in (ours, theirs))
    return first == second


def _beyond_edits(slots: Sequence[Slot], ours: dict[Slot, int], theirs: dict[Slot, int]) -> list[Slot]:
    """Without tensors that were only renamed, and without extra state that one program keeps, such as a mask."""
    left: set[Slot] = set()
    for kind in {slot.kind for slot in slots}:
        groups = [[slot for slot in slots if slot.kind is kind and slot in run] for run in (ours, theirs)]
        if set(groups[0]) != set(groups[1]) or all(slot.name.startswith(UNNAMED) for slot in groups[0]):
            groups = [_unmatched(groups[0], ours, groups[1], theirs), _unmatched(groups[1], theirs, groups[0], ours)]
        if all(groups) or kind not in _AUXILIARY:
            left.update(*groups)
    return [slot for slot in slots if slot in left]


def _unmatched(slots: list[Slot], values: dict[Slot, int], others: list[Slot], theirs: dict[Slot, int]) -> list[Slot]:
    spare = Counter(theirs[slot] for slot in others)
    unmatched = []
    for slot in slots:
        spare[values[slot]] -= 1
        if spare[values[slot]] < 0:
            unmatched.append(slot)
    return unmatched


def edits_in_names(pair: Pair) -> tuple[list[Slot], list[Slot]]:
    """Of runs that agree: the weights and buffers that have another name, and the state that only one of them has."""
    steps = next((steps for steps in _common_steps(pair) if steps[0].number), None)
    if steps is None:
        return [], []
    ours, theirs = steps[0].by_slot(), steps[1].by_slot()
    own = [[s for s in run if s.kind in DECISIVE and ours.get(s) != theirs.get(s)] for run in (ours, theirs)]
    extra = _unmatched(own[0], ours, own[1], theirs) + _unmatched(own[1], theirs, own[0], ours)
    return [slot for slot in own[1] if slot not in extra and slot.kind in (Kind.WEIGHT, Kind.BUFFER)], extra


def steps_compared(first: Sequence[Record], second: Sequence[Record]) -> int:
    """How far every rank was compared."""
    furthest: dict[int, int] = defaultdict(int)
    for ours, theirs in pair_trainers(first, second):
        steps = min(ours.last_step, theirs.last_step)
        if tasks_overlap((ours, theirs)):
            steps = sum(step.number > 0 for step, _ in _common_steps((ours, theirs)))
        furthest[ours.rank] = max(furthest[ours.rank], steps)
    return min(furthest.values(), default=0)


def thread_counts_differ(first: Sequence[Record], second: Sequence[Record]) -> bool:
    steps = (steps for pair in pair_trainers(first, second) for steps in _common_steps(pair))
    return any(ours.threads != theirs.threads for ours, theirs in steps)
