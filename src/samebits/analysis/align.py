"""Pairs the ops of two traces, and finds the ops that wrote a tensor."""

from __future__ import annotations

import bisect
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ..model.traces import Op, Operand, Role, Site


class Side:
    """One run's trace, aligned with another's."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.partners: dict[Op, Op] = {}
        self._writes: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by storage: op index, output
        self._selections: dict[int, list[int]] = defaultdict(list)
        for op in ops:
            for position, output in enumerate(op.outputs):
                if op.operator.role is Role.SELECT:
                    self._selections[output.storage].append(op.index)
                else:
                    self._writes[output.storage].append((op.index, position))

    def writers(self, operand: Operand, reader: Op) -> Iterator[tuple[Op, int]]:
        """The ops, latest first, whose outputs may make up what `reader` read; each with which output."""
        writes = self._writes.get(operand.storage, [])
        uncovered = [(operand.address, max(operand.end, operand.address + 1))]
        for at in range(bisect.bisect_left(writes, (reader.index, 0)) - 1, -1, -1):
            index, position = writes[at]
            output = self.ops[index].outputs[position]
            low, high = output.address, max(output.end, output.address + 1)
            if any(start < high and low < end for start, end in uncovered):
                yield self.ops[index], position
                if output.layout.dense or output[1:3] == operand[1:3]:
                    parts = (
                        part for start, end in uncovered for part in ((start, min(end, low)), (max(start, high), end))
                    )
                    uncovered = [(start, end) for start, end in parts if start < end]
                    if not uncovered:
                        return

    def collective_behind(self, op: Op) -> Op | None:
        """The collective, if this op is its backend copying the result out of a private buffer, as gloo does."""
        if op.operator.name != "aten.copy_" or not op.inputs or next(self.writers(op.inputs[0], op), None):
            return None
        previous = next(self.writers(op.outputs[0], op), None)
        return previous[0] if previous and previous[0].operator.role is Role.COLLECTIVE else None

    def selections(self, operand: Operand, reader: Op) -> Iterator[Op]:
        """The views, latest first, through which `reader` may have got its part of a storage."""
        indices = self._selections.get(operand.storage, [])
        for at in range(bisect.bisect_left(indices, reader.index) - 1, -1, -1):
            view = self.ops[indices[at]].outputs[0]
            if view.address <= operand.address and operand.end <= view.end:
                yield self.ops[indices[at]]


def align(first: Sequence[Op], second: Sequence[Op]) -> tuple[Side, Side]:
    """The n-th call of an op from one place in one step pairs with the n-th in the other run.

    So extra ops in one run disturb no others, in linear time however repetitive the trace.
    """
    sides = Side(first), Side(second)
    theirs = dict(_keyed(second))
    for key, op in _keyed(first):
        if partner := theirs.get(key):
            sides[0].partners[op], sides[1].partners[partner] = partner, op
    return sides


def _keyed(ops: Sequence[Op]) -> Iterator[tuple[Hashable, Op]]:
    calls: Counter[Hashable] = Counter()
    places: dict[int, Hashable] = {}
    for op in ops:
        place = places.get(id(op.site)) or places.setdefault(id(op.site), _place(op.site))
        key = op.step, op.operator.name, None if op.operator.role is Role.MARK else place
        calls[key] += 1
        yield (key, calls[key]), op


def _place(site: Site) -> str:
    """Without folders, since a launcher may copy the code to a new one for each run."""
    return repr(([(os.path.basename(line.file), line.number) for line in site.lines], site.module, site.backward))
