"""Samples how a difference spread over steps, layers and ranks, for a report's pictures."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, TypeVar

from ..model.pictures import PARTLY, SAME, UNCOMPARED, WHOLLY, Divergence, MapRow, Pictures
from ..model.records import DECISIVE, Kind, Record, Slot, Step
from .compare import Difference, Pair, decisive_slots, pair_trainers, rank_numbering, tasks_overlap

_MOST_COLUMNS, _MOST_LOSSES, _MOST_LAYERS, _MOST_RANK_ROWS, _MOST_ORIGINS = 60, 240, 40, 32, 8
_STEPS_BEFORE, _STEPS_AFTER = 6, 20  # around the first difference, none is left out
_OWN_ROWS = {Kind.BATCH: "(input)", Kind.LOSS: "(loss)"}

_Item = TypeVar("_Item")


class Trainers(Protocol):
    """One rank in two runs."""

    @property
    def rank(self) -> int: ...

    @property
    def common(self) -> range:
        """The steps that both made."""

    def steps(self, number: int) -> tuple[Step, Step]: ...

    def losses(self, number: int) -> tuple[float, float]: ...

    def differs(self, number: int) -> bool: ...


@dataclass(frozen=True)
class RecordedTrainers:
    pair: Pair
    rank: int
    edited: bool = False

    @cached_property
    def _steps(self) -> dict[int, tuple[Step, Step]]:
        theirs = {step.number: step for step in self.pair[1].steps}
        return {step.number: (step, theirs[step.number]) for step in self.pair[0].steps if step.number in theirs}

    @cached_property
    def common(self) -> range:
        last = first = max(self._steps, default=0)
        while first in self._steps:
            first -= 1
        return range(first + 1, last + 1)

    def steps(self, number: int) -> tuple[Step, Step]:
        return self._steps[number]

    def losses(self, number: int) -> tuple[float, float]:
        return self._steps[number][0].loss, self._steps[number][1].loss

    def differs(self, number: int) -> bool:
        return bool(decisive_slots(*self._steps[number], edited=self.edited))


def pictures_of_runs(
    first: Sequence[Record],
    second: Sequence[Record],
    found: Sequence[Difference],
    names: tuple[str, str],
    *,
    edited: bool = False,
    offset: int = 0,
) -> Pictures:
    """`offset` counts the steps before a resume."""
    if not found or tasks_overlap([*first, *second]):  # their steps are matched by task, not by number
        return Pictures()
    rank_of = rank_numbering(first)
    trainers = [RecordedTrainers(pair, rank_of(pair[0]), edited) for pair in pair_trainers(first, second)]
    return Pictures(_shifted(divergence_of(trainers, found[0].step, names, edited=edited), offset))


def divergence_of(
    trainers: Sequence[Trainers], step: int, names: tuple[str, str], *, edited: bool = False
) -> Divergence:
    """`step` is the first at which any of them differs."""
    trainers = sorted(trainers, key=lambda trainer: trainer.rank)
    states = [_state_of([trainer], step, step) for trainer in trainers]
    # Gradients spread a difference within its step, so a rank whose loss differs tells the most.
    worst = WHOLLY if WHOLLY in states else PARTLY
    origins = [place for place, state in enumerate(states) if state == worst]
    lead = trainers[origins[0] if origins else 0]
    columns = _sampled(lead.common, step, _MOST_COLUMNS)
    losses = {number: lead.losses(number) for number in _sampled(lead.common, step, _MOST_LOSSES) if number}
    ranks = [
        MapRow(_name_of_ranks(group), "".join(_state_of(group, number, step) for number in columns))
        for group in (_rank_groups(trainers, origins) if len(trainers) > 1 else ())
    ]
    return Divergence(
        step,
        names,
        lead.rank if len(trainers) > 1 else None,
        _finite_losses(losses),
        steps=tuple(columns),
        layers=_layer_rows(lead, columns, step, edited),
        ranks=tuple(ranks),
    )


def with_losses_apart(divergence: Divergence, first: dict[int, float], second: dict[int, float]) -> Divergence:
    """For runs whose losses are not part of the verdict, since their ranks have other shares of the data."""
    common = range(1, min(max(first, default=0), max(second, default=0)) + 1)
    numbers = _sampled(common, divergence.step, _MOST_LOSSES)
    losses = {number: (first.get(number, math.nan), second.get(number, math.nan)) for number in numbers}
    return replace(divergence, losses=_finite_losses(losses), losses_must_match=False)


def _shifted(divergence: Divergence, offset: int) -> Divergence:
    return replace(
        divergence,
        step=divergence.step + offset,
        losses=tuple((number + offset, ours, theirs) for number, ours, theirs in divergence.losses),
        steps=tuple(number + offset for number in divergence.steps),
    )


def _finite_losses(losses: dict[int, tuple[float, float]]) -> tuple[tuple[int, float | None, float | None], ...]:
    rows = ((number, _finite(ours), _finite(theirs)) for number, (ours, theirs) in losses.items())
    return tuple(row for row in rows if row[1:] != (None, None))


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None


def _sampled(steps: range, first_difference: int, most: int) -> list[int]:
    if len(steps) <= most:
        return list(steps)
    near = [n for n in range(first_difference - _STEPS_BEFORE, first_difference + _STEPS_AFTER) if n in steps]
    others = most - len(near)
    return sorted({*near, *(steps[place * (len(steps) - 1) // (others - 1)] for place in range(others))})


def _state_of(group: Sequence[Trainers], number: int, first_difference: int) -> str:
    """The worst of these ranks'."""
    compared = [trainer for trainer in group if number in trainer.common]
    state = SAME if len(compared) == len(group) else UNCOMPARED
    for trainer in compared if number >= first_difference else ():
        if trainer.differs(number):
            if len(set(map(repr, trainer.losses(number)))) > 1:
                return WHOLLY
            state = PARTLY
    return state


def _rank_groups(trainers: Sequence[Trainers], origins: Sequence[int]) -> Iterator[Sequence[Trainers]]:
    """Neighbours share a row, but the few ranks on which it began have their own."""
    size = math.ceil(len(trainers) / _MOST_RANK_ROWS)
    alone = origins if len(origins) <= _MOST_ORIGINS else ()
    cuts = sorted({*range(0, len(trainers), size), *alone, *(place + 1 for place in alone), len(trainers)})
    return (trainers[start:end] for start, end in itertools.pairwise(cuts))


def _name_of_ranks(group: Sequence[Trainers]) -> str:
    first, last = group[0].rank, group[-1].rank
    return f"rank {first}" if first == last else f"ranks {first} to {last}"


def _layer_rows(lead: Trainers, columns: Sequence[int], first_difference: int, edited: bool) -> tuple[MapRow, ...]:
    steps = [lead.steps(number) for number in columns]
    layouts = dict.fromkeys(step.slots for pair in reversed(steps) for step in pair[:1])
    rows = _rows_of_slots(slot for layout in layouts for slot in layout)
    cells: dict[str, list[str]] = {name: [] for name in rows.values()}
    for number, pair in zip(columns, steps, strict=True):
        for name, state in _layer_states(pair, rows, list(cells), edited):
            # What differs before the verdict's step was not held against the runs, such as a snapshot of the model.
            is_excused = number < first_difference and state != SAME and name != _OWN_ROWS[Kind.BATCH]
            cells[name].append(UNCOMPARED if is_excused else state)
    return tuple(MapRow(name, "".join(row)) for name, row in cells.items() if set(row) != {UNCOMPARED})


def _layer_states(
    pair: tuple[Step, Step], rows: dict[Slot, str], names: Sequence[str], edited: bool
) -> Iterator[tuple[str, str]]:
    ours, theirs = pair[0].by_slot(), pair[1].by_slot()
    decisive = set(decisive_slots(*pair, edited=edited))
    seen: dict[str, set[bool]] = {name: set() for name in names}
    for slot, value in ours.items():
        if slot in rows and slot.kind in DECISIVE:
            if not slot.name.endswith("/step") or slot in decisive:  # a counter says nothing of its layer
                seen[rows[slot]].add(slot in decisive)
        elif slot in rows and slot in theirs:
            seen[rows[slot]].add(value != theirs[slot])
    for name, found in seen.items():
        yield name, UNCOMPARED if not found else PARTLY if len(found) > 1 else WHOLLY if True in found else SAME


def _rows_of_slots(slots: Iterable[Slot]) -> dict[Slot, str]:
    """In the model's order, at the finest depth of modules that fits."""
    known = dict.fromkeys(slots)
    own = {slot: name for kind, name in _OWN_ROWS.items() for slot in known if slot.kind is kind}
    tensors = [slot for slot in known if slot.kind in DECISIVE | {Kind.COMPANION} and slot not in own]
    paths = {slot: _module_path(slot) for slot in sorted(tensors, key=lambda slot: slot.kind is not Kind.WEIGHT)}
    distinct = list(dict.fromkeys(paths.values()))
    depth = max(map(len, distinct), default=1)
    while depth > 1 and _count(distinct, depth) > _MOST_LAYERS and _count(distinct, depth - 1) > _MOST_LAYERS // 4:
        depth -= 1
    modules = list(dict.fromkeys(path[:depth] for path in distinct))
    names: dict[tuple[str, ...], str] = {}
    for group in _in_groups(modules, _MOST_LAYERS):
        names |= dict.fromkeys(group, " to ".join(dict.fromkeys(map(_name_of_module, (group[0], group[-1])))))
    return own | {slot: names[path[:depth]] for slot, path in paths.items()}


def _module_path(slot: Slot) -> tuple[str, ...]:
    name = slot.name.rpartition("/")[0] or slot.name if slot.kind is Kind.OPTIMIZER else slot.name
    parts = name.split(".")
    return tuple(parts[:-1] or parts)


def _name_of_module(path: tuple[str, ...]) -> str:
    return "module " * path[0].isdecimal() + ".".join(path)


def _count(paths: Iterable[tuple[str, ...]], depth: int) -> int:
    return len({path[:depth] for path in paths})


def _in_groups(items: Sequence[_Item], most: int) -> Iterator[Sequence[_Item]]:
    size = max(math.ceil(len(items) / most), 1)
    return (items[start : start + size] for start in range(0, len(items), size))
