"""Puts into words where two programs part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..model.findings import Finding, Location, Size
from ..model.records import Kind
from ..model.traces import Op
from ..model.wording import capitalised
from .compare import Difference
from .explain import shorten
from .locations import distinct_locations, lines_of
from .origin import How, Origin

_KEEP_THE_BITS = (
    "If the bits must not change, keep the old form of this computation: equal formulas round differently when their "
    "ops or their order differ."
)
# `here` is the program that ran `op`, and `there` the other one.
_WORDS = {
    How.OTHER_OP: ("{here} runs {op} where {there} runs {other}, and the results differ.", _KEEP_THE_BITS),
    How.ONLY_ONE: ("{here} runs {op}, whose result {there} never computes.", _KEEP_THE_BITS),
    How.NUMBER: (
        "{op} is given other Python values: {values} in {here}, and {other_values} in {there}.",
        "Find where this line's value comes from: a changed constant, default or formula.",
    ),
    How.SELECTION: (
        "{op} is given another tensor, another part of one, or another layout.",
        "Compare this op's arguments in both programs: their order, slices, transposes, shapes and dtypes.",
    ),
    How.RANDOM: (
        "{op} draws other random numbers.",
        "Compare the seeds, and look for draws that were added, removed or moved before this one: in the making of "
        "a module, in an evaluation, or in a recomputation. Give those a generator of their own.",
    ),
    How.KERNEL: (
        "{op} gives other outputs for the same inputs.",
        "Compare what chooses its kernel: torch.backends, the matmul precision, the thread count and the versions.",
    ),
    How.DATA: (
        "Data from outside torch is already different when it becomes a tensor.",
        "Follow this line's data back in both programs.",
    ),
    How.LOADER: (
        "The DataLoader's workers deliver another batch.",
        "Compare again with num_workers=0, which lets the trace see inside the dataset.",
    ),
    How.UNSEEN: (
        "In {here}, a tensor that no traced op had made is already different when {op} reads it.",
        "It came from compiled or extension code, NumPy, or before the traced steps. To see inside compiled code, "
        "compare again with TORCHDYNAMO_DISABLE=1.",
    ),
    How.RECEIVED: (
        "{op} delivers other data, and no rank's trace shows a difference of its own before that.",
        "Compare the sizes and the order of the buckets that are reduced.",
    ),
}
_UPDATED = {Kind.WEIGHT, Kind.OPTIMIZER}


def contrasted(
    difference: Difference,
    origin: Origin,
    ranks: Sequence[int] | None,
    size: Size,
    names: Sequence[str],
    base: str,
) -> Finding:
    """`names` are those of the first and the second program."""
    op, other = origin.op, origin.partner or origin.op
    here, there = (1, 0) if origin.in_second else (0, 1)
    words, advice = _WORDS[origin.how]
    summary = words.format(
        here=names[here],
        there=names[there],
        op=op.operator.name,
        other=other.operator.name,
        values=shorten(op.scalars[1:-1]),
        other_values=shorten(other.scalars[1:-1]),
    )
    if difference.step and all(slot.kind in _UPDATED for slot in difference.slots):
        summary = f"The loss and the gradients agree, but the optimizer's update does not: {summary}"
    elif summary.startswith("the "):
        summary = capitalised(summary)
    if origin.how in (How.DATA, How.LOADER) and any(slot.key == "generator:torch" for slot in difference.evidence):
        summary += " Torch's generator is in another state too, which may be why."
        advice += " Look first for another seed, and for draws that were added or removed, as in an evaluation."
    own = list(_places(op, names[here], base))
    theirs = list(_places(origin.partner, names[there], base))[:1] if origin.partner else []
    return Finding(
        cause="unknown",
        summary=summary,
        step=difference.step,
        ranks=None if ranks is None else tuple(ranks),
        op=op.operator.name,
        module=op.site.module,
        locations=distinct_locations(iter([*own[:1], *theirs, *own[1:]])),
        origin=origin.how.value,
        size=size,
        advice=advice,
    )


def _places(op: Op, name: str, base: str) -> Iterator[Location]:
    own = f"{'forward call of ' * op.site.backward}{op.operator.name}"
    for location in lines_of(op, base, own):
        yield replace(location, note=f"{location.note}, in {name}")
