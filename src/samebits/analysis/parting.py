"""Finds where the traces of two different programs part.

Lines, names and op sequences all move in an edit, so the traces are aligned by their bits alone. A tensor is foreign if
the other program never computed its bits. The search goes back from the differing state through foreign tensors, and
ends at the ops that made one from shared tensors. A detour that comes back to the same bits is thus never entered.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ..model.records import BEFORE_UPDATE, DECISIVE, Kind, Slot
from ..model.traces import INITIAL, UNREAD, Op, Operand, Role
from .align import Side
from .origin import BY_ROLE, How, Origin, was_overwritten

_Value = tuple[int, str]
_Read = tuple[Op, Operand]

_STATE = {INITIAL, Kind.COMPANION.value, *(kind.value for kind in DECISIVE)}
_SOURCES = (Role.RANDOM, Role.ENTER, Role.LOADER)


def _value(operand: Operand) -> _Value:
    return operand.bits, operand.layout.dtype


class _Program:
    """One trace, as far as it leads to the state of one step."""

    def __init__(self, ops: Sequence[Op], step: int, kinds: Collection[str]) -> None:
        self.side = Side(ops)
        marks = [op for op in ops if op.step == step and op.operator.role is Role.MARK and op.operator.name in kinds]
        self.marks = {op.operator.name: op for op in marks}
        self.values: set[_Value] = set()  # not those of an evaluation, which may have met the other's batch
        self.readers: dict[Op, list[Op]] = {}
        waiting = list(marks)
        while waiting:
            op = waiting.pop()
            self.values.update(_value(operand) for operand in (*op.inputs, *op.outputs) if operand.bits != UNREAD)
            for writer in {writer: None for operand in op.inputs for writer, _ in self.makers(op, operand)}:
                if writer not in self.readers:
                    waiting.append(writer)
                self.readers.setdefault(writer, []).append(op)

    def makers(self, reader: Op, operand: Operand) -> Iterator[tuple[Op, Operand]]:
        """The ops that gave an operand its contents, each with its output."""
        if (collective := self.side.collective_behind(reader)) is not None:
            yield collective, collective.outputs[0]
        for writer, position in self.side.writers(operand, reader):
            if writer.operator.role is not Role.ALLOCATE and position not in writer.operator.scratch:
                yield writer, writer.outputs[position]

    def state(self, names: dict[str, set[str]]) -> list[_Read]:
        marks = [mark for kind, mark in self.marks.items() if kind in names]
        named = ((mark, *entry) for mark in marks for entry in zip(json.loads(mark.scalars), mark.inputs, strict=True))
        return [(mark, operand) for mark, name, operand in named if name in names[mark.operator.name]]

    def frontier(self, state: list[_Read], shared: set[_Value]) -> list[Op]:
        """The ops behind `state` that make foreign tensors from shared ones, earliest first."""
        waiting = list({maker for read in state for maker in self._foreign_makers(*read, shared)})
        seen, found = set(waiting), []
        while waiting:
            op = waiting.pop()
            makers = {maker for operand in op.inputs for maker in self._foreign_makers(op, operand, shared)}
            if not makers:
                found.append(op)
            waiting += makers - seen
            seen |= makers
        return sorted(found, key=lambda op: op.index)

    def _foreign_makers(self, reader: Op, operand: Operand, shared: set[_Value]) -> Iterator[Op]:
        if _value(operand) not in shared:
            for maker, output in self.makers(reader, operand):
                # The records show that the runs agreed after an earlier update.
                if maker.operator.role is not Role.UPDATE and _value(output) not in shared:
                    yield maker

    def sources(self, op: Op) -> set[_Value]:
        """What an op reads, and the wholes of which it reads parts. Zeros are everywhere, and tell nothing."""
        wholes = (output for operand in op.inputs for _, output in self.makers(op, operand))
        return {_value(operand) for operand in (*op.inputs, *wholes) if operand.bits not in (0, UNREAD)}

    def reads_unseen(self, op: Op, shared: set[_Value]) -> bool:
        """Whether it reads a foreign tensor that no traced op had made."""
        for operand in op.inputs:
            if operand.bits != UNREAD and _value(operand) not in shared:
                last = next(self.side.writers(operand, op), None)
                if last is None or last[0].operator.role is Role.ALLOCATE:
                    return True
                if last[1] not in last[0].operator.scratch and was_overwritten(last[0].outputs[last[1]], operand):
                    return True
        return False


def find_parting(first: Sequence[Op], second: Sequence[Op], step: int, slots: Collection[Slot]) -> Origin | None:
    """Where the difference in `slots` at `step` began. None if no traced op shows it."""
    # If the loss differs, so does the forward pass. The other's backward pass may have its bits by chance, as in 2 * x.
    kinds = {Kind.LOSS.value} if any(slot.kind is Kind.LOSS for slot in slots) else _STATE
    old, new = _Program(first, max(step, 1), kinds), _Program(second, max(step, 1), kinds)
    slots = [slot for slot in slots if slot.kind in BEFORE_UPDATE] or slots
    names: dict[str, set[str]] = {}
    for slot in slots:
        names.setdefault(slot.kind.value if step else INITIAL, set()).add(slot.name)
    states = old.state(names), new.state(names)
    frontiers = old.frontier(states[0], new.values), new.frontier(states[1], old.values)
    ours, theirs = _counterparts(old, new, *frontiers)
    if not (ours and theirs) and not any(op.inputs or op.operator.role is Role.RANDOM for op in (ours, theirs) if op):
        # A program has the other's bits somewhere else, as when weights start from zeros in place of ones.
        last = [next(p.makers(*state[0]), None) if state else None for p, state in zip((old, new), states, strict=True)]
        if last[0] and last[1] and _value(last[0][1]) != _value(last[1][1]):
            ours, theirs = ours or last[0][0], theirs or last[1][0]
    return _origin(old, new, ours, theirs)


def _counterparts(old: _Program, new: _Program, olds: list[Op], news: list[Op]) -> tuple[Op | None, Op | None]:
    """The earliest two that do the same job. One without a counterpart may only prepare a constant in another form."""
    by_source: dict[object, list[Op]] = {}
    for op in olds:
        for key in _keys(old, op):
            by_source.setdefault(key, []).append(op)
    for op in news:
        if matches := [other for key in _keys(new, op) for other in by_source.get(key, ())]:
            match = min(matches, key=lambda other: (other.operator.name != op.operator.name, other.index))
            lone = _lone_draw(olds, match, news), _lone_draw(news, op, olds)
            return lone if any(lone) else (match, op)
    return _likeliest(old, olds), _likeliest(new, news)


def _lone_draw(frontier: list[Op], before: Op, others: list[Op]) -> Op | None:
    """A draw that only one program makes is no constant, and moves every later draw."""
    names = {op.operator.name for op in others}
    draws = (op for op in frontier if op.operator.role is Role.RANDOM and op.index < before.index)
    return next((op for op in draws if op.operator.name not in names), None)


def _keys(program: _Program, op: Op) -> set[object]:
    return {*program.sources(op), *([op.operator.name] if op.operator.role in _SOURCES else [])}


def _likeliest(program: _Program, frontier: list[Op]) -> Op | None:
    return min(frontier, key=lambda op: not _keys(program, op), default=None)


def _origin(old: _Program, new: _Program, ours: Op | None, theirs: Op | None) -> Origin | None:
    if theirs is None:
        return Origin(_how_alone(old, ours, new), ours, None, ours.index) if ours else None
    origin = Origin(_how_alone(new, theirs, old), theirs, ours, theirs.index, in_second=True)
    if ours is None or origin.how is How.UNSEEN:
        return origin
    if old.reads_unseen(ours, new.values):
        return Origin(How.UNSEEN, ours, theirs, ours.index)
    if ours.operator.name == theirs.operator.name:
        return replace(origin, how=_how_same_op(ours, theirs))
    if _comes_next(old, ours, theirs) and not _comes_next(new, theirs, ours):
        return Origin(How.ONLY_ONE, ours, theirs, ours.index)
    is_extra = _comes_next(new, theirs, ours) and not _comes_next(old, ours, theirs)
    return replace(origin, how=How.ONLY_ONE if is_extra else How.OTHER_OP)


def _how_alone(program: _Program, op: Op, other: _Program) -> How:
    return How.UNSEEN if program.reads_unseen(op, other.values) else BY_ROLE.get(op.operator.role, How.ONLY_ONE)


def _comes_next(program: _Program, op: Op, other: Op) -> bool:
    """Whether `program` does what `other` does, but only to the result of `op`."""
    readers = program.readers.get(op, ())
    return any((reader.operator, reader.scalars) == (other.operator, other.scalars) for reader in readers)


def _how_same_op(ours: Op, theirs: Op) -> How:
    inputs = [[(operand.bits, operand.layout) for operand in op.inputs] for op in (ours, theirs)]
    if ours.operator.role in BY_ROLE:
        return BY_ROLE[ours.operator.role]
    if ours.scalars != theirs.scalars:
        return How.NUMBER
    if inputs[0] != inputs[1]:
        return How.SELECTION
    return How.RANDOM if ours.operator.role is Role.RANDOM else How.KERNEL
