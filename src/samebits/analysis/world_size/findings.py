"""Says which of data order, generators and reduction order differ between two jobs, as far as their notes show it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ...model import work
from ...model.findings import Finding, Location
from ...model.records import Kind
from ...model.sharing import Lines
from ...model.wording import count
from ..compare import Difference
from ..explain import describe_slot
from ..locations import distinct_locations, relative_to
from .contrast import Contrast, Data, Place, contrast
from .jobs import Job

_GENERATORS = {"torch": "torch's", "numpy": "NumPy's", "python": "Python's"}
_DATA_ROWS = {
    Data.UNSEEN: "not known",
    Data.SAME_MICROBATCHES: "the same microbatches",
    Data.SAME_EXAMPLES: "the same examples in the step",
    Data.MORE_EXAMPLES: "differs",
    Data.OTHER_EXAMPLES: "differs",
}
_OWN_STATE = "a private generator, state that a module keeps outside its buffers, or code that depends on the rank"


@dataclass(frozen=True)
class Parting:
    """Where two jobs first differ."""

    first: Job
    second: Job
    difference: Difference

    @property
    def step(self) -> int:
        return self.difference.step

    @cached_property
    def contrast(self) -> Contrast:
        return contrast(self.first, self.second, max(self.step, 1))

    @property
    def larger(self) -> Job:
        return max(self.first, self.second, key=lambda job: job.ranks)

    @property
    def lead(self) -> work.Work:
        return self.larger.lead(max(self.step, 1))

    def differs_in(self, *kinds: Kind) -> bool:
        return any(slot.kind in kinds for slot in self.difference.slots)

    def at(self, lines: Lines, note: str) -> tuple[Location, ...]:
        base = self.first.run.plan.working_directory
        return tuple(Location(relative_to(file, base), line, note) for file, line in lines[:1])

    def made(self, key: str) -> tuple[Location, ...]:
        return self.at(self.lead.lines.get(key, ()), "it is called here" if key == work.ALL_REDUCE else f"the {key}")

    @property
    def model_call(self) -> tuple[Location, ...]:
        return self.at(self.lead.microbatches[0].lines if self.lead.microbatches else (), "the model is called here")

    def each(self, first: object, second: object) -> str:
        return f"{first} with {self.first.name}, but {second} with {self.second.name}"


def findings_of(parting: Parting) -> list[Finding]:
    """In the order in which they act. The first also has the rows that sum all up."""
    if parting.step == 0:
        summary = f"The initial weights differ, beginning with {parting.difference.slots[0].name}."
        advice = "Make the model from one seed that depends on neither the number of ranks nor what was drawn for data."
        return [Finding("unknown", summary, 0, advice=advice)]
    has_gradients = parting.differs_in(Kind.GRADIENT, Kind.LOSS)
    found = [*_in_gradients(parting)] if has_gradients else []
    found += [*_in_rates(parting)] if parting.differs_in(Kind.WEIGHT) else []
    found = found or [_after_gradients(parting)]
    if has_gradients:
        found[0] = replace(found[0], facts=_rows(parting))
    return [replace(finding, step=parting.step) for finding in found]


def _in_gradients(parting: Parting) -> Iterator[Finding]:
    seen = parting.contrast
    inputs = [*_in_data(parting), *_in_generators(parting)]
    yield from inputs
    if seen.unsynchronised is not None:
        summary = f"With {seen.unsynchronised.name}, each rank has gradients of its own: nothing averages them."
        yield Finding("collective", summary, advice="--guarantee replicas shows where the ranks part.")
        return
    order = _in_order(parting)
    if seen.factor is not None and not inputs:
        summary = (
            f"With {parting.second.name}, the gradients are {seen.factor:.3g} times those with {parting.first.name}."
        )
        yield Finding("collective", f"{summary} Their sum is divided by the wrong count.", locations=_adder(parting)[1])
    elif not inputs and not (order and (seen.is_rounding or seen.distance is None)):
        yield _unexplained(parting)
    yield from filter(None, [order])


def _in_data(parting: Parting) -> Iterator[Finding]:
    seen = parting.contrast
    if seen.data is Data.MORE_EXAMPLES:
        summary = (
            f"The data order differs: a step has {parting.each(count(seen.examples[0], 'example'), seen.examples[1])}."
        )
    elif seen.data is Data.OTHER_EXAMPLES:
        summary = f"The data order differs: the step has {seen.examples[0]} examples both times, but not the same ones."
    else:
        return
    places = *parting.made(work.SAMPLER), *parting.made(work.LOADER), *parting.model_call
    yield Finding("data-order", summary, locations=distinct_locations(places))


def _in_generators(parting: Parting) -> Iterator[Finding]:
    for name, place in parting.contrast.generators.items():
        summary = (
            f"The generators differ: {place.value} draws from "
            f"{_GENERATORS[name]} global generator, and which numbers an example gets depends on who computes it."
        )
        places = parting.made(work.LOADER) if place is Place.DATASET else parting.model_call
        yield Finding(f"rng-{name}", summary, locations=places)


def _adder(parting: Parting) -> tuple[str | None, tuple[Location, ...]]:
    if parting.lead.parts:
        return work.FSDP, ()
    key = next((key for key in (work.DDP, work.ALL_REDUCE) if key in parting.lead.lines), None)
    return key, parting.made(key) if key else ()


def _in_order(parting: Parting) -> Finding | None:
    """Either rounding is all that is left, or a known reducer adds up terms that are grouped otherwise."""
    seen, (adder, places) = parting.contrast, _adder(parting)
    batches = [job.microbatches(parting.step) for job in (parting.first, parting.second)]
    sizes = [[len(batch.rows) for batch in own] for own in batches]
    is_commutative = sizes[0] == sizes[1] and len(sizes[0]) <= 2
    is_shown = seen.is_rounding and seen.data in (Data.SAME_MICROBATCHES, Data.SAME_EXAMPLES)
    if parting.lead.is_invariant or is_commutative or not (adder or is_shown):
        return None
    sums = [_terms(job, own) for job, own in zip((parting.first, parting.second), sizes, strict=True)]
    summary = f"The reduction order differs: the gradient is a sum over {sums[0]}, or over {sums[1]}"
    return Finding("collective", summary + (f", which {adder} adds up." if adder else "."), locations=places)


def _terms(job: Job, sizes: list[int]) -> str:
    of = f" of {sizes[0]}" if len(set(sizes)) == 1 and sizes[0] else ""
    return f"{count(len(sizes), 'microbatch', 'microbatches')}{of} on {job.name}"


def _unexplained(parting: Parting) -> Finding:
    seen = parting.contrast
    if seen.data is Data.SAME_EXAMPLES:
        summary = (
            "The step has the same examples, but cutting it otherwise changes the gradients by more than rounding."
        )
        advice = "Look for BatchNorm, a mean over each rank's own tokens, unequal shares, or a loss over pairs."
        advice += f" Else, look for {_OWN_STATE}."
    elif seen.data is Data.SAME_MICROBATCHES and not seen.has_same_inputs:
        summary = "The same examples are loaded, but reach the model with other bits."
        advice = "Look for a private generator in the dataset or the loop. Only the global ones are keyed or watched."
    elif seen.data is Data.SAME_MICROBATCHES:
        summary = "The model is given the same microbatches and draws no other numbers, yet the gradients differ."
        advice = f"Look for other targets, {_OWN_STATE}."
    else:
        summary = f"The first to differ is {describe_slot(parting.difference.slots[0])}. The examples were not seen."
        advice = "Examples are told by the first tensor that a module is given, or by a DataLoader's indices."
    return Finding("unknown", summary, locations=parting.model_call, advice=advice)


def _in_rates(parting: Parting) -> Iterator[Finding]:
    rates = [job.lead(parting.step).learning_rates for job in (parting.first, parting.second)]
    if rates[0] != rates[1]:
        ours, theirs = next((pair for pair in zip(*rates, strict=False) if pair[0] != pair[1]), ("other", "other"))
        summary = f"The learning rate is {parting.each(ours, theirs)}."
        advice = "Derive it and its schedule from the size of a whole step, and keep that fixed."
        yield Finding("code-change", summary, locations=parting.made(work.OPTIMIZER), advice=advice)


def _after_gradients(parting: Parting) -> Finding:
    slot = parting.difference.slots[0]
    if all(slot.kind is Kind.BUFFER for slot in parting.difference.slots):
        summary = f"Gradients and weights agree, but the buffer {slot.name} depends on who computes which microbatch."
        advice = "InvariantDataParallel combines persistent buffers only." if parting.lead.is_invariant else None
        return Finding("collective", summary, locations=parting.model_call, advice=advice)
    summary = f"The gradients agree, but {describe_slot(slot)} differs after the update."
    advice = "Look for what the update takes from the number of ranks, or draws from a generator."
    return Finding("unknown", summary, locations=parting.made(work.OPTIMIZER), advice=advice)


def _rows(parting: Parting) -> tuple[tuple[str, str], ...]:
    seen = parting.contrast
    generators = "differ" if seen.generators else "not at fault" if seen.has_draws else "no global one is drawn from"
    order = "the same: one fixed tree" if parting.lead.is_invariant else "not shown to differ"
    rows = [
        ("data order", _DATA_ROWS[seen.data]),
        ("generators", generators),
        ("reduction order", "differs" if seen.unsynchronised is None and _in_order(parting) else order),
    ]
    if seen.distance:
        rounding = ", as from rounding" if seen.is_rounding else ""
        rows.append(("gradients", f"a sample is {seen.distance:.2g} of its size apart{rounding}"))
    return tuple(rows)
