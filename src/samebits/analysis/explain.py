"""Puts a difference and its origin into words. It claims nothing that the traces do not show."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..model.findings import Finding, Location, Size
from ..model.records import DECISIVE, Kind, Slot
from ..model.traces import Role
from .compare import Difference
from .figures import told_apart
from .locations import distinct_locations, lines_of
from .origin import How, Origin

# What happened, and the next thing to do.
_WORDS = {
    How.RANDOM: (
        "{op} drew different random numbers.",
        "Seed the generator that this line draws from, before it first runs: torch.manual_seed(0) for the global one, "
        "generator.manual_seed(0) for a private one. If it is seeded, look for other draws from it that vary.",
    ),
    How.KERNEL: (
        "{op} gave different outputs for the same inputs.",
        "Try torch.use_deterministic_algorithms(True), and one fixed thread count.",
    ),
    How.NUMBER: (
        "{op} was given a different Python value: {values}.",
        "Find where this line's value comes from. Look for an unseeded random or numpy.random, or the clock.",
    ),
    How.DATA: (
        "Data from outside torch was already different when it became a tensor.",
        "Follow this line's data back. Look for an unseeded random or numpy.random, the order of a set or a "
        "directory listing, or the clock.",
    ),
    How.LOADER: (
        "The DataLoader's workers delivered a different batch.",
        "Check again with num_workers=0, which lets the trace see inside the dataset. If that is same, look at how "
        "the workers are seeded, and at the order in which they deliver.",
    ),
    How.SELECTION: (
        "{op} was given another tensor, or another part of one; the data itself was the same.",
        "Find what chooses the tensor or the index here. Look for a shuffle, the order of a set, or an unseeded draw.",
    ),
    How.ONLY_ONE: (
        "{op} ran in only one of the runs: they took different paths through the code.",
        "Find the condition that leads to this line. Look for an unseeded draw, the order of a set, or the clock.",
    ),
    How.UNWRITTEN: (
        "Memory from {op} reached training, and the only difference in it is what it held when allocated.",
        "Check that every element of this tensor is written before it is read, or allocate it with torch.zeros.",
    ),
    How.OVERWRITTEN: (
        "A tensor was changed by something other than a traced op before {reader}.",
        "Look for what else writes to it: NumPy, another thread, or a Triton, compiled or extension kernel.",
    ),
    How.UNSEEN: (
        "A tensor that no traced op had made was already different when {reader}.",
        "It came from another thread, from compiled or extension code, or from before the traced steps. To see "
        "inside compiled code, check again with TORCHDYNAMO_DISABLE=1.",
    ),
    How.RECEIVED: (
        "{op} delivered different data, and no rank's trace shows a difference of its own before that.",
        "Look at the order of the reduction (for NCCL, try NCCL_ALGO=Ring), and for a missing wait.",
    ),
}


def describe_slot(slot: Slot) -> str:
    if slot.kind is Kind.LOSS:
        return "the loss"
    if slot.kind is Kind.OPTIMIZER:
        return f"the optimizer's {slot.name}"
    return f"the gradient of {slot.name}" if slot.kind is Kind.GRADIENT else slot.name


def located(difference: Difference, origin: Origin, ranks: Sequence[int] | None, size: Size, base: str) -> Finding:
    op = origin.op
    summary, advice = _WORDS[origin.how]
    is_mark = op.operator.role is Role.MARK
    values = " against ".join(shorten(side.scalars[1:-1]) for side in (op, origin.partner) if side is not None)
    reader = "the step was recorded" if is_mark else f"{op.operator.name} read it"
    summary = summary.format(op="The step" if is_mark else op.operator.name, values=values, reader=reader)
    threads = [step.threads for step in difference.steps]
    if origin.how is How.KERNEL and threads[0] != threads[1]:
        summary += f" One run had {threads[0]} threads at this step, the other {threads[1]}."
    if origin.earlier is not None and origin.earlier.how is How.RANDOM:
        summary += f" Before that, {origin.earlier.op.operator.name} drew different random numbers, which may be why."
        advice = f"First make sure that torch, and any torch.Generator, is seeded before that draw. Otherwise: {advice}"
    return Finding(
        cause="unknown",
        summary=summary,
        step=difference.step,
        ranks=None if ranks is None else tuple(ranks),
        op=None if is_mark else op.operator.name,
        module=op.site.module,
        locations=distinct_locations(_locations(origin, base)),
        origin=origin.how.value,
        size=size,
        advice=advice,
    )


def unlocated(found: Sequence[Difference], trainers: int, size: Size, reason: str) -> Finding:
    finding = from_records(found, trainers, size)
    advice = "Check again: a difference that comes and goes may show in the next trace."
    return replace(finding, summary=f"{finding.summary} No op was found, because {reason}.", advice=advice)


def from_records(found: Sequence[Difference], trainers: int, size: Size) -> Finding:
    """What the records alone can say."""
    first = found[0]
    local = [d.rank for d in found if d.step == first.step and any(slot.kind is Kind.LOSS for slot in d.slots)]
    ranks = (first.rank,) if trainers == 1 else tuple(local) if 0 < len(local) < trainers else None
    summary = f"The first to differ is {describe_slot(first.slots[0])}."
    if first.differs_in(Kind.BATCH):
        summary += " The model's input differs too."
    return Finding("unknown", summary, first.step, ranks, size=size)


def _locations(origin: Origin, base: str) -> Iterator[Location]:
    note = "forward call of this backward op" if origin.op.site.backward else None
    own = lines_of(origin.op, base, note)
    yield from own[:1]
    if origin.writer is not None:
        yield from lines_of(origin.writer, base, f"last written here, by {origin.writer.operator.name}")[:1]
    if origin.earlier is not None:
        note = f"{origin.earlier.op.operator.name} differs before that, and may be what led to it"
        yield from lines_of(origin.earlier.op, base, note)[:1]
    yield from own[1:2]
    for other in origin.others:
        yield from lines_of(other.op, base, f"{other.op.operator.name} differs here too")[:1]
    yield from own[2:]


def shorten(text: str) -> str:
    return (text if len(text) <= 48 else text[:45] + "...") or "none"


def measure(difference: Difference, samples: Sequence[Mapping[str, Sequence[float]]] = ({}, {})) -> Size:
    """How large the difference is at its first step, from the losses and from sampled values."""
    compared = sum(slot.kind in DECISIVE or slot in difference.slots for slot in difference.steps[0].slots)
    count = len(difference.slots)
    parts = [f"{count} of {max(compared, count)} tensors differ{'s' if count == 1 else ''}"]
    losses = [step.loss for step in difference.steps]
    if repr(losses[0]) != repr(losses[1]):
        parts.append(f"loss {' against '.join(told_apart(*losses))}")
    for slot in difference.slots:
        ours, theirs = (run.get(slot.key, ()) for run in samples)
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=False) if repr(a) != repr(b)]
        gaps = [abs(a - b) for a, b in pairs if math.isfinite(a - b)]
        if len(ours) == len(theirs) and any(gaps):
            largest, scale = max(gaps), max(abs(value) for value in (*ours, *theirs) if math.isfinite(value))
            parts.append(f"{describe_slot(slot)} by up to {largest:.2g}, in values of up to {scale:.2g}")
            figures = len(pairs), len(ours), largest, largest / scale
            return Size("; ".join(parts), count, compared, slot.key, *figures)
    return Size("; ".join(parts), count, compared)
