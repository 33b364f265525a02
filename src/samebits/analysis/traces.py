"""Puts the ops of two traces side by side, around the one at which they part."""

from __future__ import annotations

import difflib
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence

from ..model.pictures import TracedOp, TraceExcerpt, TraceRow
from ..model.traces import UNREAD, Op, Role
from .explain import shorten
from .origin import Origin

_ROWS_BEFORE, _ROWS_AFTER = 5, 6
_ALIGNED = 40  # ops on each side of the culprit
_HIDDEN = (Role.MARK, Role.SELECT)  # they compute nothing

_OpPair = tuple[Op | None, Op | None]


def excerpt_of(traces: Sequence[Sequence[Op]], origin: Origin, names: tuple[str, str]) -> TraceExcerpt:
    is_first = origin.op.index < len(traces[0]) and traces[0][origin.op.index] is origin.op
    ours, theirs = traces if is_first else reversed(traces)
    partner = origin.partner
    if partner is None:
        before_end = after_start = _place_in(theirs, ours, origin.op)
    else:
        before_end, after_start = partner.index, partner.index + 1
    earlier = _aligned(_near(ours, origin.op.index - 1, -1), _near(theirs, before_end - 1, -1))
    later = _aligned(_near(ours, origin.op.index + 1, 1), _near(theirs, after_start, 1))
    pairs = [*reversed(earlier[:_ROWS_BEFORE]), (origin.op, partner), *later[:_ROWS_AFTER]]
    return TraceExcerpt(names, tuple(_row(pair if is_first else pair[::-1], pair[0] is origin.op) for pair in pairs))


def _place_in(theirs: Sequence[Op], ours: Sequence[Op], op: Op) -> int:
    """For an op that the other run lacks: just after the last result that both have."""
    places: dict[object, list[int]] = {}
    for other in theirs:
        if other.step == op.step:
            places.setdefault((other.operator.name, _results(other)), []).append(other.index)
    for earlier in _near(ours, op.index - 1, -1):
        if found := _results(earlier) and places.get((earlier.operator.name, _results(earlier))):
            return min(found, key=lambda index: abs(index - earlier.index)) + 1
    return min((found[0] for found in places.values()), default=len(theirs))


def _near(trace: Sequence[Op], start: int, direction: int) -> list[Op]:
    ops = (trace[index] for index in range(start, len(trace) if direction > 0 else -1, direction))
    return list(itertools.islice((op for op in ops if op.operator.role not in _HIDDEN), _ALIGNED))


def _aligned(ours: Sequence[Op], theirs: Sequence[Op]) -> list[_OpPair]:
    def pairs() -> Iterator[_OpPair]:
        names = [[op.operator.name for op in side] for side in (ours, theirs)]
        # Layers repeat, so the longest match may be a layer away.
        same = next((n for n, (a, b) in enumerate(zip(*names, strict=False)) if a != b), min(map(len, names)))
        yield from zip(ours[:same], theirs[:same], strict=True)
        matcher = difflib.SequenceMatcher(None, names[0][same:], names[1][same:], autojunk=False)
        for _, start, end, other_start, other_end in matcher.get_opcodes():
            yield from itertools.zip_longest(ours[same:][start:end], theirs[same:][other_start:other_end])

    return list(pairs())


def _results(op: Op) -> tuple[int, ...]:
    """Empty if there are none that can be compared."""
    if op.operator.role is Role.ALLOCATE:
        return ()
    bits = tuple(output.bits for place, output in enumerate(op.outputs) if place not in op.operator.scratch)
    return () if UNREAD in bits else bits


def _row(pair: _OpPair, is_culprit: bool) -> TraceRow:
    ours, theirs = (_results(op) if op else () for op in pair)
    differs = ours != theirs if ours and theirs else None
    first, second = (_described(op) if op else None for op in pair)
    return TraceRow((first, second), differs, is_culprit)


def _described(op: Op) -> TracedOp:
    line = min(op.site.lines, key=lambda line: line.in_library, default=None)
    is_mark, results = op.operator.role is Role.MARK, _results(op)
    return TracedOp(
        name=f"(the {op.operator.name} is recorded)" if is_mark else op.operator.name,
        place=line and f"{os.path.basename(line.file)}:{line.number}",
        module=op.site.module,
        backward=op.site.backward,
        arguments="" if is_mark or not op.scalars[1:-1] else shorten(op.scalars[1:-1]),
        result=", ".join(f"{out.layout.dtype}{list(out.layout.shape)}" for out in op.outputs[:2]),
        bits=f"{zlib.crc32(repr(results).encode()):08x}" if results else None,
    )
