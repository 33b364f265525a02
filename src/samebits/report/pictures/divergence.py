"""The loss curves of two runs, and the maps of where they differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...model.pictures import PARTLY, SAME, UNCOMPARED, WHOLLY, Divergence, MapRow
from .plots import Dot, Plot, line_through, linear_axis, log_axis, step_axis

_STYLES = {SAME: "equal", PARTLY: "partly", WHOLLY: "wholly", UNCOMPARED: "unseen"}
_OF_LAYERS = {SAME: "the same bits", PARTLY: "some tensors differ", WHOLLY: "all differ", UNCOMPARED: "not compared"}
_OF_RANKS = _OF_LAYERS | {PARTLY: "tensors differ", WHOLLY: "its loss differs too"}
_LABELLED_COLUMNS = 6


@dataclass(frozen=True)
class Stretch:
    """Neighbouring cells that are alike."""

    style: str
    columns: int
    text: str


@dataclass(frozen=True)
class Map:
    title: str
    rows: Sequence[tuple[str, Sequence[Stretch]]]
    columns: int
    first_column: int | None  # that differs
    ticks: Sequence[tuple[float, str]]
    legend: Sequence[tuple[str, str]]
    is_sampled: bool


def first_step_in_words(divergence: Divergence) -> str:
    return f"step {divergence.step:,}" if divergence.step else "the initial weights"


def loss_plots(divergence: Divergence) -> Iterator[Plot]:
    """Curves that differ in their last bits lie on one another, so their gap gets a plot of its own."""
    losses, of_rank = divergence.losses, _of_rank(divergence) * divergence.losses_must_match
    if not losses:
        return
    x = step_axis([divergence.step, *(step for step, _, _ in losses)])
    rule = x.at(divergence.step), f"first difference: {first_step_in_words(divergence)}"
    curves = [[None if row[side] is None else (row[0], row[side] or 0.0) for row in losses] for side in (1, 2)]
    y = linear_axis(point[1] for curve in curves for point in curve if point)
    styled = zip(divergence.runs, ("first", "second"), curves, strict=True)
    yield Plot(f"Loss{of_rank}", "step", x, y, [line_through(*curve, x, y) for curve in styled], rule=rule)
    gaps = [(a[0], abs(a[1] - b[1])) if a and b and a != b else None for a, b in zip(*curves, strict=True)]
    if divergence.losses_must_match and any(gaps):
        y = log_axis(gap[1] for gap in gaps if gap)
        line = line_through("their distance, where they differ", "alarm", gaps, x, y)
        around = zip([None, *gaps], gaps, [*gaps[1:], None], strict=False)
        alone = [Dot("", "lone", x.at(gap[0]), y.at(gap[1])) for a, gap, b in around if gap and not (a or b)]
        yield Plot("Gap between the losses", "step", x, y, [line], alone, rule)


def maps(divergence: Divergence) -> Iterator[Map]:
    for title, rows, words in (
        (f"Steps against layers{_of_rank(divergence)}", divergence.layers, _OF_LAYERS),
        ("Steps against ranks", divergence.ranks, _OF_RANKS),
    ):
        if rows and divergence.steps:
            yield _map(title, rows, words, divergence)


def _of_rank(divergence: Divergence) -> str:
    return "" if divergence.rank is None else f", on rank {divergence.rank}"


def _map(title: str, rows: Sequence[MapRow], words: dict[str, str], divergence: Divergence) -> Map:
    steps = divergence.steps
    first = steps.index(divergence.step) if divergence.step in steps else None
    labelled = [] if first is None else [first]
    for column in (0, len(steps) - 1, *range(len(steps))):
        if all(abs(column - other) >= max(len(steps) / _LABELLED_COLUMNS, 1) for other in labelled):
            labelled.append(column)
    used = {cell for row in rows for cell in row.cells}
    return Map(
        title,
        [(row.name, list(_stretches(row.cells, steps, words))) for row in rows],
        len(steps),
        first,
        [(round(100 * (column + 0.5) / len(steps), 2), f"{steps[column]:,}") for column in sorted(labelled)],
        [(_STYLES[cell], text) for cell, text in words.items() if cell in used],
        is_sampled=steps[-1] - steps[0] >= len(steps),
    )


def _stretches(cells: str, steps: Sequence[int], words: dict[str, str]) -> Iterator[Stretch]:
    for cell, group in itertools.groupby(zip(cells, steps, strict=False), key=lambda pair: pair[0]):
        numbers, known = [step for _, step in group], cell if cell in words else UNCOMPARED
        where = f"steps {numbers[0]:,} to {numbers[-1]:,}" if numbers[1:] else f"step {numbers[0]:,}"
        yield Stretch(_STYLES[known], len(numbers), f"{where}: {words[known]}")
