"""Finds where a resumed run joins the uninterrupted one, and compares them from there."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...model.records import Kind, Record, Slot, Step
from ...model.resume import OUTER, Act, Approach, Arrival, Happening, Passage, Rendezvous
from ..compare import Difference, Pair, first_difference, pair_trainers
from .checkpoints import Checkpoint

_WARM_UP_STEPS = 1  # that a job may make before it loads, to give its optimizer a state


@dataclass(frozen=True)
class Comparison:
    found: tuple[Difference, ...]  # earliest first, numbered as in the uninterrupted run
    last_step: int  # that was compared
    overrun: int = 0  # how many more steps the resumed run made; negative for fewer
    pairs: Sequence[Pair] = ()  # with the resumed run's steps numbered likewise

    @property
    def agrees(self) -> bool:
        return not self.found and not self.overrun

    @property
    def step(self) -> int:
        """The first that differs."""
        return self.found[0].step if self.found else self.last_step + 1

    def differs_in(self, kind: Kind) -> bool:
        """Whether evidence of this kind differs where the bits first do."""
        return any(difference.differs_in(kind) for difference in self.found if difference.step == self.step)


def shifted(record: Record, offset: int, skipped: int = 0) -> Record:
    """As if its steps, but for the first `skipped`, had followed the step `offset`."""
    steps = [dataclasses.replace(s, number=s.number - skipped + offset) for s in record.steps if s.number > skipped]
    return dataclasses.replace(record, steps=steps)


def compare_from(
    through: Sequence[Record], resumed: Sequence[Record], offset: int, steps: int, skipped: int = 0
) -> Comparison:
    """`steps` is where either run would have been stopped."""
    pairs = pair_trainers(through, [shifted(record, offset, skipped) for record in resumed])
    found = []
    for pair in pairs:
        candidates = filter(None, (first_difference(pair, pair[0].rank), _lost_companion(pair)))
        found += sorted(candidates, key=lambda difference: difference.step)[:1]
    last = min((min(ours.last_step, theirs.last_step) for ours, theirs in pairs), default=offset)
    overruns = (min(theirs.last_step, steps) - min(ours.last_step, steps) for ours, theirs in pairs)
    found.sort(key=lambda difference: (difference.step, difference.rank))
    return Comparison(tuple(found), last, max(overruns, key=abs, default=0), pairs)


def _lost_companion(pair: Pair) -> Difference | None:
    """A module that is computed alongside training, such as an average of the weights, and that came back otherwise."""
    trained = {value for step in pair[0].steps for value in step.fingerprints_of(Kind.WEIGHT, Kind.BUFFER)}
    ours = {step.number: step for step in pair[0].steps}
    common = [(ours[step.number], step) for step in pair[1].steps if step.number in ours]
    if not common:
        return None
    first, last = common[0][0].by_slot(), common[-1][0].by_slot()
    # One that is made anew from the model, such as a copy for evaluation, is right again once it has changed.
    moved = [slot for slot, value in last.items() if slot.kind is Kind.COMPANION and first.get(slot, value) != value]
    lost = _not_matched(moved, *common[-1], trained)
    for steps in common:
        if slots := _not_matched(lost, *steps, trained):
            return Difference(pair, pair[0].rank, steps, slots, ())
    return None


def _not_matched(slots: Sequence[Slot], ours: Step, theirs: Step, trained: set[int]) -> tuple[Slot, ...]:
    """A mere snapshot of the model does not count."""
    expected, present = ours.by_slot(), set(theirs.fingerprints)
    names = {_without_serial(slot) for slot in theirs.slots if slot.kind is Kind.COMPANION}
    shared = (slot for slot in slots if slot in expected and _without_serial(slot) in names)
    return tuple(slot for slot in shared if expected[slot] not in present and expected[slot] not in trained)


def _without_serial(slot: Slot) -> tuple[str, str]:
    """A resumed run may build more modules of a class, or fewer."""
    label, _, name = slot.name.partition(".")
    return label.partition("@")[0], name


def first_loads(seen: Sequence[Happening], saved: Sequence[Checkpoint]) -> list[Happening]:
    """Later ones are of a best model to evaluate, or of what the resumed run has saved itself."""
    before = itertools.takewhile(lambda happening: happening.act is not Act.SAVE or not happening.passes, seen)
    loads = [load for load in before if load.act in (Act.LOAD, Act.READ) and load.step <= _WARM_UP_STEPS]
    loads = [load for load in loads if not load.passes or any(_reads(load, checkpoint) for checkpoint in saved)]
    return [load for load in loads if load.passes == loads[0].passes]


def steps_before(load: Happening, seen: Sequence[Happening]) -> int:
    """A load after a backward pass changes the weights, which is itself taken for an update by hand."""
    return (
        sum(happening.act is Act.STEP and happening.passes <= load.passes for happening in seen) if load.passes else 0
    )


def starts_anew(through: Record, resumed: Record, skipped: int) -> bool:
    """Whether the steps before a load, and the first after it, are simply those of a run from the start."""
    first = dataclasses.replace(resumed, steps=[step for step in resumed.steps if step.number <= skipped + 1])
    return first_difference((through, first)) is None


def _reads(load: Happening, checkpoint: Checkpoint) -> bool:
    paths = ([file.path, load.path] for file in checkpoint.files if load.path)
    return any(os.path.commonpath(pair) in pair for pair in paths)


def joins_at(through: Record, resumed: Record, saved: Sequence[Checkpoint], loads: Sequence[Happening]) -> int | None:
    """After which step the resumed run goes on: 0 if it started from scratch, None if that is not known.

    `saved` are the stopped run's checkpoints. Weights can repeat during a warm-up, so they are the last resort.
    """
    read = [checkpoint for checkpoint in saved if any(_reads(load, checkpoint) for load in loads)]
    by_file = max(read, key=lambda checkpoint: (checkpoint.grade, checkpoint.step), default=None)
    latest = max(checkpoint.step for checkpoint in saved)
    offsets = [*([by_file.step] if by_file else []), 0, *range(latest + 1, 0, -1)]
    first = dataclasses.replace(resumed, steps=[step for step in resumed.steps if step.number == 1])
    for offset in (offset for offset in offsets if offset < through.last_step):
        if first_difference((through, shifted(first, offset))) is None:
            return offset
    if by_file is not None and by_file.grade == max(checkpoint.grade for checkpoint in saved):
        return by_file.step
    weights = _weights(resumed.steps[0])
    steps = {0, *(checkpoint.step for checkpoint in saved)}
    alike = (step.number for step in through.steps if step.number in steps and _weights(step) == weights)
    return max(alike, default=by_file.step if by_file else None)


def _weights(step: Step) -> list[int]:
    return sorted(step.fingerprints_of(Kind.WEIGHT))


def step_with_first_batch(through: Record, resumed: Record, offset: int) -> int | None:
    """The step nearest to the checkpoint at which the uninterrupted run had the batch that the resumed began with."""
    first = next((step.fingerprints_of(Kind.BATCH) for step in resumed.steps if step.number == 1), None)
    steps = (step.number for step in through.steps if step.number and step.fingerprints_of(Kind.BATCH) == first)
    return min(steps, key=lambda number: (abs(number - offset - 1), number), default=None)


def rendezvous_of(ours: Approach, theirs: Approach) -> tuple[Rendezvous, Rendezvous]:
    """The first call of a model that both make, and the first line from which both go the same way to it."""
    other = next(arrival for arrival in theirs.arrivals if any(_likeness(own, arrival) for own in ours.arrivals))
    own = max(ours.arrivals, key=lambda arrival: _likeness(arrival, other))
    lines: tuple[Passage | None, Passage | None] = None, None
    for pair in zip(reversed(own.lines), reversed(other.lines), strict=False):
        if (pair[0].name, pair[0].line) != (pair[1].name, pair[1].line):
            break
        lines = pair
    has_epoch = own.epoch is not None and other.epoch is not None and own.epoch.name == other.epoch.name

    def as_reached(arrival: Arrival, line: Passage | None) -> Rendezvous:
        return Rendezvous(arrival.site, line, arrival.epoch if has_epoch else None, arrival.fetched)

    return as_reached(own, lines[0]), as_reached(other, lines[1])


def _likeness(ours: Arrival, theirs: Arrival) -> int:
    """Outer lines tell training from an evaluation, but need not agree: a resumed run may call fit() elsewhere."""
    pairs = zip(ours.site.split(OUTER), theirs.site.split(OUTER), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
