"""Follows a difference in the training state back through two traces, to where it began.

Only ops whose results reach the differing state are suspects. Timings, logged values, and initial values
that were overwritten all differ between runs, and none of them is blamed.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ..model.records import BEFORE_UPDATE, Slot
from ..model.traces import INITIAL, UNREAD, Op, Operand, Role
from .align import Side, align


class How(str, enum.Enum):
    RANDOM = "random-draw"
    KERNEL = "same-inputs"
    NUMBER = "python-value"
    DATA = "outside-data"
    LOADER = "loader-batch"
    SELECTION = "other-tensor"
    ONLY_ONE = "one-run-only"
    UNWRITTEN = "unwritten-memory"
    OVERWRITTEN = "outside-write"
    UNSEEN = "untraced-source"
    RECEIVED = "collective"
    OTHER_OP = "other-op"  # between two programs only


BY_ROLE = {Role.ALLOCATE: How.UNWRITTEN, Role.ENTER: How.DATA, Role.LOADER: How.LOADER, Role.COLLECTIVE: How.RECEIVED}
# The trace cannot see behind these: they may follow from an earlier difference, through Python or compiled code.
_OPAQUE = {How.NUMBER, How.DATA, How.SELECTION, How.ONLY_ONE, How.OVERWRITTEN, How.UNSEEN}


@dataclass(frozen=True)
class Origin:
    how: How
    op: Op
    partner: Op | None
    order: float  # its place in the first trace
    doubtful: bool = False  # memory that may differ without ever being used
    writer: Op | None = None  # the last traced op to write the tensor, where that tells more
    earlier: Origin | None = None
    sent_before: bool = False  # this rank had sent differing data before, which may have caused others' origins
    others: tuple[Origin, ...] = ()  # further, independent origins
    in_second: bool = False  # between two programs: `op` is of the second trace, and `partner` of the first


def find_origin(first: Sequence[Op], second: Sequence[Op], step: int, slots: Collection[Slot]) -> Origin | None:
    """Where the difference in `slots` at `step` began. None if the traces do not hold that step."""
    sides = align(first, second)
    if step == 0:  # the data may have differed before the weights were even made
        starts = [{INITIAL: {slot.name for slot in slots}}, {"loss": {"loss"}}]
    else:
        slots = [slot for slot in slots if slot.kind in BEFORE_UPDATE] or slots
        starts = [{slot.kind.value: {s.name for s in slots if s.kind is slot.kind} for slot in slots}]
    origins: list[Origin] = []
    for names in starts:
        search = _Search(sides)
        search.start_from_marks(max(step, 1), names)
        origins += search.finish()
    if not origins:
        return None
    root, *others = sorted(origins, key=lambda origin: origin.order)
    root = replace(
        root,
        others=tuple(other for other in others if other.how in (How.RANDOM, root.how)),
        sent_before=any(_sends_difference(op, sides[0].partners.get(op)) for op in first[: max(int(root.order), 0)]),
    )
    return replace(root, earlier=_earlier_difference(sides, root)) if root.how in _OPAQUE else root


def _earlier_difference(sides: tuple[Side, Side], root: Origin) -> Origin | None:
    """The origin of the last difference before `root` that no traced op carried further."""
    ours = sides[0]
    used: set[int] = set()
    for op in reversed(ours.ops[: int(root.order)]):
        if op.step < root.op.step - 1:
            break
        partner = ours.partners.get(op)
        if partner is not None and op.operator.role in (Role.COMPUTE, Role.RANDOM, Role.ENTER, Role.LOADER):
            results, other_results = (
                (op.outputs[:1], partner.outputs[:1]) if op.outputs else (op.inputs, partner.inputs)
            )
            is_dead_end = not op.outputs or op.outputs[0].storage not in used
            if is_dead_end and any(map(_differ, results, other_results)):
                search = _Search(sides)
                search.push(op, partner)
                origins = [origin for origin in search.finish() if origin.how not in (How.UNWRITTEN, How.RECEIVED)]
                if origins and (origins[0].how is How.RANDOM or root.how in (How.OVERWRITTEN, How.UNSEEN)):
                    return origins[0]
        if op.outputs:
            used.update(operand.storage for operand in (*op.inputs, *op.outputs) if op.operator.role is not Role.SELECT)
    return None


def _sends_difference(op: Op, partner: Op | None) -> bool:
    return op.operator.role is Role.COLLECTIVE and partner is not None and any(map(_differ, op.inputs, partner.inputs))


def _differ(ours: Operand, theirs: Operand) -> bool:
    return ours.bits != theirs.bits or ours.layout != theirs.layout


class _Search:
    def __init__(self, sides: tuple[Side, Side]) -> None:
        self._sides = sides
        self._origins: list[Origin] = []
        self._waiting: list[tuple[Op | None, Op | None]] = []
        self._seen: set[Op | None] = set()

    def start_from_marks(self, step: int, names: dict[str, set[str]]) -> None:
        marks = [
            {op.operator.name: op for op in side.ops if op.step == step and op.operator.role is Role.MARK}
            for side in self._sides
        ]
        for kind in names.keys() & marks[0].keys() & marks[1].keys():
            ours, theirs = marks[0][kind], marks[1][kind]
            operands = [dict(zip(json.loads(op.scalars), op.inputs, strict=True)) for op in (ours, theirs)]
            for name in sorted(names[kind] & operands[0].keys() & operands[1].keys()):
                self._follow((ours, theirs), (operands[0][name], operands[1][name]))

    def push(self, ours: Op | None, theirs: Op | None) -> None:
        if (ours or theirs) not in self._seen:
            self._seen.add(ours or theirs)
            self._waiting.append((ours, theirs))

    def finish(self) -> list[Origin]:
        """The origins found, earliest first. Doubtful ones count only if there are no others."""
        while self._waiting:
            ours, theirs = self._waiting.pop()
            if ours is not None and theirs is not None:
                self._explain_pair(ours, theirs)
            else:
                self._explain_single(int(ours is None), ours or theirs)  # type: ignore[arg-type]
        certain = [origin for origin in self._origins if not origin.doubtful]
        return sorted(certain or self._origins, key=lambda origin: origin.order)

    def _explain_pair(self, ours: Op, theirs: Op) -> None:
        """These two gave different outputs. Blame their inputs if possible, else themselves."""
        if (collective := self._sides[0].collective_behind(ours)) is not None:
            self.push(collective, self._sides[0].partners.get(collective))
            return
        explained = False
        inputs = list(zip(ours.inputs, theirs.inputs, strict=False))
        for operands in inputs:
            if _differ(*operands):
                explained |= self._follow((ours, theirs), operands)
        unread = [operands for operands in inputs if operands[0].bits == UNREAD]
        for operands in unread:
            explained |= self._push_both((ours, theirs), operands)
        if explained:
            return
        role = ours.operator.role
        if role in BY_ROLE:
            how = BY_ROLE[role]
        elif ours.scalars != theirs.scalars or len(ours.inputs) != len(theirs.inputs):
            how = How.NUMBER
        else:
            how = How.UNSEEN if unread else How.RANDOM if role is Role.RANDOM else How.KERNEL
        only_extras = (
            how is How.KERNEL and not ours.site.backward and not any(map(_differ, ours.outputs[:1], theirs.outputs))
        )
        self._origins.append(Origin(how, ours, theirs, ours.index, how is How.UNWRITTEN or only_extras))

    def _explain_single(self, side: int, op: Op) -> None:
        order = float(op.index)
        if side == 1:  # just after the last op that both runs did
            before = (self._sides[1].partners.get(self._sides[1].ops[index]) for index in range(op.index, -1, -1))
            order = next((partner.index + 0.5 for partner in before if partner is not None), -0.5)
            order += op.index / 2**32
        self._origins.append(Origin(How.ONLY_ONE, op, None, order))
        for operand in op.inputs:
            self._push_writers(side, op, operand)

    def _follow(self, readers: tuple[Op, Op], operands: tuple[Operand, Operand]) -> bool:
        """Go on from an input that differs. False if it is only a kernel's scratch memory."""
        last = [next(self._sides[side].writers(operands[side], readers[side]), None) for side in (0, 1)]
        if last[0] is not None and last[0][1] in last[0][0].operator.scratch:
            return False
        writer = last[0][0] if last[0] else None
        if any(
            found and was_overwritten(found[0].outputs[found[1]], x) for found, x in zip(last, operands, strict=True)
        ):
            self._origins.append(Origin(How.OVERWRITTEN, *readers, readers[0].index, writer=writer))
        if self._push_both(readers, operands):
            return True
        for view in self._sides[0].selections(operands[0], readers[0]):
            partner = self._sides[0].partners.get(view)
            if partner is not None and partner.scalars != view.scalars:
                self._origins.append(Origin(How.SELECTION, view, partner, view.index))
                return True
        ours, theirs = last
        if ours is None or theirs is None:
            how = How.UNSEEN
        else:
            is_same_writer = self._sides[0].partners.get(ours[0]) is theirs[0]
            is_same_part = _part_of(*ours, operands[0]) == _part_of(*theirs, operands[1])
            how = How.OVERWRITTEN if is_same_writer and is_same_part else How.SELECTION
        self._origins.append(Origin(how, *readers, readers[0].index, writer=writer if how is How.OVERWRITTEN else None))
        return True

    def _push_both(self, readers: tuple[Op, Op], operands: tuple[Operand, Operand]) -> bool:
        return self._push_writers(0, readers[0], operands[0]) | self._push_writers(1, readers[1], operands[1])

    def _push_writers(self, side: int, reader: Op, operand: Operand) -> bool:
        """Queue the ops that wrote this operand differently, and say whether there are any."""
        found = False
        for writer, position in self._sides[side].writers(operand, reader):
            if writer.operator.role is Role.UPDATE:  # the records show that the runs agreed after it
                continue
            partner = self._sides[side].partners.get(writer)
            output = writer.outputs[position]
            theirs = partner.outputs[position : position + 1] if partner else ()
            if not theirs or output.bits == UNREAD or _differ(output, theirs[0]):
                self.push(*((writer, partner) if side == 0 else (partner, writer)))
                found = True
        return found


def _part_of(writer: Op, position: int, read: Operand) -> tuple[object, ...]:
    return position, read.address - writer.outputs[position].address, read.layout


def was_overwritten(written: Operand, read: Operand) -> bool:
    """Whether the very same bytes held other bits when they were read than when they were written."""
    same_bytes = (
        (written.address, written.end) == (read.address, read.end) and written.layout.dense and read.layout.dense
    )
    return same_bytes and UNREAD not in (written.bits, read.bits) and written.bits != read.bits
