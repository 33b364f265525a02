"""Follows a tensor back through two ranks' traces, from where it differs to where it was last equal.

Ranks differ by design in their data, so the walk ends at a collective and at the backward pass.
"""

from __future__ import annotations

import enum
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...model.sharing import MARK
from ...model.traces import UNREAD, Op, Operand, Role
from ..align import align
from .flips import single_flip

_MOST_OPS = 20_000


class Way(enum.Enum):
    """How a difference came about. Where there are several, the first in this order explains the rest."""

    OUTSIDE = enum.auto()  # the bits changed on one rank, and no op wrote them
    UNTRACED = enum.auto()  # so they did on both
    DELIVERED = enum.auto()  # a collective left different bits
    LOCAL = enum.auto()  # from the rank's own data or gradients
    NUMBER = enum.auto()
    ENTERED = enum.auto()  # data from outside torch
    RANDOM = enum.auto()
    UNWRITTEN = enum.auto()
    KERNEL = enum.auto()


@dataclass(frozen=True)
class Root:
    way: Way
    op: Op | None = None
    partner: Op | None = None
    side: int = 0  # which of the two traces `op` is in
    last_seen: Op | None = None  # for OUTSIDE: where the bits were still right; `op` is the first to read them after
    mark: str | None = None  # for OUTSIDE: a name of the tensor that changed
    is_one_bit: bool = False  # for DELIVERED: whether that is all the difference


@dataclass(frozen=True)
class Story:
    root: Root
    writer: Op | None  # the first op to make the tensor itself differ
    only_on: int | None  # the side on which that op ran, if not on both
    differed_before: bool  # the tensor itself differed already where the walk ends


@dataclass(frozen=True)
class _Read:
    op: Op
    operand: Operand


class Trace:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.marks: dict[str, _Read] = {}
        self._uses: dict[int, list[Op]] = defaultdict(list)  # by storage
        for op in ops:
            if op.operator.role is Role.MARK and op.scalars.startswith(f'["{MARK}'):
                self.marks |= {name: _Read(op, x) for name, x in zip(json.loads(op.scalars), op.inputs, strict=False)}
            if op.operator.role is not Role.SELECT:
                for storage in {operand.storage for operand in (*op.inputs, *op.outputs)}:
                    self._uses[storage].append(op)

    def position_of(self, serial: int) -> int:
        """Where a moment is in the trace; before all ops if it was not traced."""
        return next((read.op.index for name, read in self.marks.items() if name.startswith(f"{MARK}{serial}:")), -1)

    def last_write(self, read: _Read) -> _Read | None:
        return next((seen for seen, wrote in self._history(read) if wrote), None)

    def outside_write(self, read: _Read) -> tuple[Op, Op] | None:
        """The ops between which these very bytes changed, if no op wrote them."""
        reader, wanted = read.op, read.operand
        for seen, wrote in self._history(read):
            if _are_same_bytes(seen.operand, wanted) and UNREAD not in (seen.operand.bits, wanted.bits):
                if seen.operand.bits != wanted.bits:
                    return seen.op, reader
                reader = seen.op
            if wrote:
                break
        return None

    def _history(self, read: _Read) -> Iterator[tuple[_Read, bool]]:
        """The earlier uses of any of these bytes, latest first, each with whether it wrote them."""
        for op in reversed(self._uses[read.operand.storage]):
            if op.index < read.op.index:
                for wrote, operands in ((True, op.outputs), (False, op.inputs)):
                    yield from ((_Read(op, x), wrote) for x in operands if _overlap(x, read.operand))


def story_of(traces: Sequence[Trace], marks: Sequence[str], limits: Sequence[int]) -> Story | None:
    """Why the tensors under these two marks differ, from the ops after the positions `limits`."""
    if not all(mark in trace.marks for trace, mark in zip(traces, marks, strict=True)):
        return None
    return _Walk(traces, limits).story((traces[0].marks[marks[0]], traces[1].marks[marks[1]]))


_Pair = tuple[_Read, _Read]
_BY_ROLE = {Role.RANDOM: Way.RANDOM, Role.ENTER: Way.ENTERED, Role.ALLOCATE: Way.UNWRITTEN}


class _Walk:
    def __init__(self, traces: Sequence[Trace], limits: Sequence[int]) -> None:
        self._traces, self._limits = traces, limits
        self._partners = align(traces[0].ops, traces[1].ops)[0].partners
        self._roots: list[Root] = []
        self._waiting: deque[tuple[_Pair, bool]] = deque()  # each with whether it is the tensor itself
        self._seen: set[tuple[object, ...]] = set()
        self._writer: Op | None = None
        self._only_on: int | None = None
        self._differed_before = False

    def story(self, start: _Pair) -> Story:
        self._waiting.append((start, True))
        while self._waiting and len(self._seen) < _MOST_OPS:
            reads, is_itself = self._waiting.popleft()
            key = tuple((read.op.index, read.operand) for read in reads)
            if key not in self._seen:
                self._seen.add(key)
                self._explain(reads, is_itself)
        root = min(self._roots, key=lambda root: root.way.value, default=Root(Way.LOCAL))
        return Story(root, self._writer, self._only_on, self._differed_before)

    def _explain(self, reads: _Pair, is_itself: bool) -> None:
        outside = [self._outside_write(side, read) for side, read in enumerate(reads)]
        if any(outside):
            self._roots.append(Root(Way.UNTRACED) if all(outside) else next(filter(None, outside)))
            return
        ours, theirs = (self._last_write(side, read) for side, read in enumerate(reads))
        if ours is None and theirs is None:
            self._differed_before |= is_itself
            self._roots.append(Root(Way.LOCAL))
        elif ours and theirs and self._partners.get(ours.op) is theirs.op:
            if ours.op.operator.role is Role.COLLECTIVE:
                first, second = (read.operand for read in reads)
                flip = single_flip(first.bits, second.bits, first.layout.dtype, first.layout.shape)
                self._roots.append(Root(Way.DELIVERED, ours.op, theirs.op, is_one_bit=flip is not None))
            else:
                self._explain_pair(ours, theirs, is_itself)
        else:
            unpaired = ours is not None and (theirs is None or ours.op not in self._partners)
            self._explain_single(reads, int(not unpaired), ours if unpaired else theirs, is_itself)  # type: ignore[arg-type]

    def _outside_write(self, side: int, read: _Read) -> Root | None:
        between = self._traces[side].outside_write(read)
        if between is None or between[1].index <= self._limits[side]:
            return None
        marks = (name for name, mark in self._traces[side].marks.items() if _are_same_bytes(mark.operand, read.operand))
        return Root(Way.OUTSIDE, between[1], side=side, last_seen=between[0], mark=next(marks, None))

    def _last_write(self, side: int, read: _Read) -> _Read | None:
        write = self._traces[side].last_write(read)
        if write is None or write.op.index <= self._limits[side]:
            return None
        # DDP copies the result out of its bucket during the backward pass.
        is_local = write.op.site.backward and write.op.operator.name != "aten.copy_"
        return None if is_local and write.op.operator.role is not Role.COLLECTIVE else write

    def _explain_pair(self, ours: _Read, theirs: _Read, is_itself: bool) -> None:
        op, partner = ours.op, theirs.op
        if ours.operand.bits == theirs.operand.bits != UNREAD:  # it wrote another part, so look further back
            self._waiting.append(((_Read(op, ours.operand), _Read(partner, theirs.operand)), is_itself))
            return
        pairs = [(a, b) for a, b in zip(op.inputs, partner.inputs, strict=False) if a.bits != b.bits]
        own = [(a, b) for a, b in pairs if _overlap(a, ours.operand)]
        if is_itself and not own:
            self._writer = op
        for a, b in own or pairs:
            self._waiting.append(((_Read(op, a), _Read(partner, b)), is_itself and bool(own)))
        if not pairs:
            way = Way.NUMBER if op.scalars != partner.scalars else _BY_ROLE.get(op.operator.role, Way.KERNEL)
            self._roots.append(Root(way, op, partner))

    def _explain_single(self, reads: _Pair, side: int, write: _Read, is_itself: bool) -> None:
        """An op that ran on one rank only is to blame, unless the tensor differed before it."""
        before = next((x for x in write.op.inputs if _are_same_bytes(x, reads[side].operand)), None)
        if is_itself and (before is None or before.bits != write.operand.bits):
            self._writer, self._only_on = write.op, side
        if before is not None and before.bits != reads[1 - side].operand.bits:
            earlier = _Read(write.op, before)
            self._waiting.append(((reads[0], earlier) if side else (earlier, reads[1]), is_itself))
        else:
            self._roots.append(Root(Way.LOCAL, write.op, side=side))


def _overlap(first: Operand, second: Operand) -> bool:
    return first.storage == second.storage and first.address < second.end and second.address < first.end


def _are_same_bytes(first: Operand, second: Operand) -> bool:
    same_extent = (first.storage, first.address, first.end) == (second.storage, second.address, second.end)
    return same_extent and (first.layout == second.layout or (first.layout.dense and second.layout.dense))
