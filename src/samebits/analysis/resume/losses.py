"""Puts lost state into words: its cause, its lines, and what to do in the user's framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...model.findings import Finding, Fix, Location, LostState
from ...model.records import Kind
from ...model.resume import Mismatch, Part
from ...model.sources import Place
from ...model.wording import as_facts, first_few
from ..explain import describe_slot
from ..locations import distinct_locations, relative_to
from .advice import advice_for
from .checkpoints import Checkpoint
from .joining import Comparison

_LISTED_KEYS = 4
_MAX_KEYS = 1000

# The cause, and how to speak of this part of a holder.
_PARTS = {
    Part.WEIGHTS: ("state-model", "The weights of {holder} are"),
    Part.BUFFERS: ("state-model", "A buffer of {holder} is"),
    Part.MODULE_ATTRIBUTE: ("state-model", "An attribute of {holder} is"),
    Part.OPTIMIZER: ("state-optimizer", "The state of {holder} is"),
    Part.SETTINGS: ("state-optimizer", "A setting of {holder} is"),
    Part.SCHEDULER: ("state-scheduler", "The state of {holder} is"),
    Part.SCALER: ("state-scaler", "The state of {holder} is"),
    Part.GENERATOR: ("state-rng", "The state of {holder} is"),
    Part.GRADIENTS: ("state-other", "The gradients that {holder} had gathered are"),
    Part.SAMPLER: ("state-data", "The state of {holder} is"),
    Part.BUCKETS: ("state-other", "The order in which {holder} sums gradients is"),
    Part.ATTRIBUTE: ("state-other", ""),
    Part.VARIABLE: ("state-other", ""),
    Part.BATCHES: ("state-data", "What {holder} delivers is"),
    Part.POSITION: ("state-data", "The position in {holder} is"),
}
_TOLD_BY_EFFECT = (Part.ATTRIBUTE, Part.VARIABLE)


@dataclass(frozen=True)
class Resumption:
    """What all findings on one resume have in common."""

    checkpoint: Checkpoint
    loaded_at: tuple[Place, ...]
    first_batch: int | None  # the step at which the uninterrupted run had the resumed run's first batch
    base: str
    steps_before: int = 0  # that the resumed run made before it loaded, as to warm up
    passes_before: int = 0


@dataclass(frozen=True)
class Loss:
    mismatch: Mismatch
    ranks: tuple[int, ...]
    without: Comparison  # of a run with all else put back


def cause_of(loss: Loss, others: Sequence[Loss]) -> str:
    part = loss.mismatch.part
    if part in _TOLD_BY_EFFECT and loss.without.differs_in(Kind.SETTINGS):
        return "state-scheduler"
    if part in _TOLD_BY_EFFECT and not loss.mismatch.is_blank:
        may_be_labels = loss.mismatch.is_tensor and any(other.without.differs_in(Kind.BATCH) for other in others)
        if loss.without.differs_in(Kind.BATCH) or (may_be_labels and loss.mismatch.part is Part.VARIABLE):
            return "state-data"
    parts = {other.mismatch.part for other in others}
    is_rate = part is Part.SETTINGS and all("lr" in key for key in loss.mismatch.keys)
    return "state-scheduler" if is_rate and Part.OPTIMIZER not in parts else _PARTS[part][0]


def findings_for(losses: Sequence[Loss], resumption: Resumption, fix: Fix) -> list[Finding]:
    """One for each thing that the user has to save, in the order in which they part the runs."""
    order = sorted(_PARTS, key=lambda part: part not in (Part.BATCHES, Part.POSITION))  # within a finding
    groups: dict[object, list[Loss]] = {}
    for loss in sorted(losses, key=lambda loss: order.index(loss.mismatch.part)):
        cause = cause_of(loss, losses)
        is_one_thing = cause in ("state-scheduler", "state-data")  # such as a schedule, and the rate that it sets
        groups.setdefault((cause, "" if is_one_thing else loss.mismatch.holder), []).append(loss)
    findings = [_finding(group, cause_of(group[0], losses), resumption, fix) for group in groups.values()]
    causes = [cause for cause, _ in _PARTS.values()]
    return sorted(findings, key=lambda finding: (finding.step or 0, causes.index(finding.cause)))


def _finding(group: list[Loss], cause: str, resumption: Resumption, fix: Fix) -> Finding:
    group = sorted(group, key=lambda loss: loss.mismatch.part is Part.SETTINGS)
    mismatch, checkpoint = group[0].mismatch, resumption.checkpoint
    keys = tuple(dict.fromkeys(key for loss in group for key in loss.mismatch.keys))
    detail = _detail(mismatch, resumption, len(group) == 1)
    summary = f"{_subject([loss.mismatch for loss in group])} not restored" + (f": {detail}." if detail else ".")
    without = min((loss.without for loss in group), key=lambda comparison: comparison.step)
    facts = {
        "saved": checkpoint.description,
        "keys": first_few(keys, _LISTED_KEYS),
        "shows in": first_to_differ(without),
    }
    advice = advice_for(mismatch, cause, checkpoint)
    return Finding(
        cause,
        summary,
        without.step,
        tuple(sorted({rank for loss in group for rank in loss.ranks})),
        locations=distinct_locations(_locations(mismatch, resumption)),
        fix=dataclasses.replace(fix, lasting=advice),
        advice=advice,
        state=LostState(mismatch.holder.replace("`", ""), keys[:_MAX_KEYS], checkpoint.step),
        facts=as_facts(facts),
    )


def _subject(mismatches: Sequence[Mismatch]) -> str:
    first = mismatches[0]
    if first.part not in _TOLD_BY_EFFECT:
        return _PARTS[first.part][1].format(holder=first.holder)
    names: dict[str, list[str]] = {}
    for mismatch in (mismatch for mismatch in mismatches if mismatch.part in _TOLD_BY_EFFECT):
        names.setdefault(mismatch.holder, []).append(f"`{mismatch.keys[0]}`")
    listed = ", and ".join(f"{' and '.join(keys)} in {holder}" for holder, keys in names.items())
    return f"The values of {listed} are" if sum(map(len, names.values())) > 1 else f"The value of {listed} is"


def _detail(mismatch: Mismatch, resumption: Resumption, is_alone: bool) -> str:
    if mismatch.part in (Part.BATCHES, Part.POSITION):
        if resumption.first_batch is None:
            return "the first batch is shuffled or augmented otherwise, for the uninterrupted run never had it"
        if resumption.first_batch == resumption.checkpoint.step + 1:
            return "the resumed run begins with the right batch, but later ones differ"
        return f"the resumed run begins with the batch of step {resumption.first_batch}"
    if mismatch.restored:
        return "it is set on resuming, but is another by the time that training goes on"
    is_named = mismatch.part in _TOLD_BY_EFFECT and mismatch.detail.startswith(f"{mismatch.keys[0]} is ")
    return "it" + mismatch.detail.removeprefix(mismatch.keys[0]) if is_named and is_alone else mismatch.detail


def first_to_differ(comparison: Comparison) -> str:
    if not comparison.found:
        return "the number of steps"
    evidence = {Kind.BATCH: " and the model's input", Kind.SETTINGS: " and the learning rate"}
    return describe_slot(comparison.found[0].slots[0]) + "".join(
        t for k, t in evidence.items() if comparison.differs_in(k)
    )


def _locations(mismatch: Mismatch, resumption: Resumption) -> Iterator[Location]:
    made = {Part.GENERATOR: "seeded here", Part.BATCHES: "its epoch begins here"}.get(mismatch.part, "made here")
    yield from _at(mismatch.created[:1], made, resumption.base)
    yield from saving_and_loading(resumption, mismatch.restored)
    yield from _at(mismatch.created[1:2], "and from here", resumption.base)


def saving_and_loading(resumption: Resumption, restored: Sequence[Place] = ()) -> Iterator[Location]:
    saved, loaded, base = resumption.checkpoint.lines, resumption.loaded_at, resumption.base
    if saved[:1] == loaded[:1]:
        yield from _at(saved[:1], "saved and loaded here", base)
    yield from _at(saved[:1], "saved here", base)
    yield from _at(restored[:1], "set here", base)
    yield from _at(loaded[:1], "loaded here", base)
    yield from _at([*saved[1:2], *loaded[1:2]], "called from here", base)


def _at(places: Sequence[Place], note: str, base: str) -> Iterator[Location]:
    return (Location(relative_to(file, base), line, note) for file, line in places)
