"""After a difference: trace more runs, and find the op and the line at which they part."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from ..analysis import explain
from ..analysis.compare import Difference, differences, steps_compared
from ..analysis.gaps import gap_in
from ..analysis.origin import How, Origin, find_origin
from ..analysis.ranks import where_it_began
from ..model.errors import FormatError
from ..model.findings import Finding
from ..model.plan import Window
from ..model.records import BEFORE_UPDATE, Kind, Record
from ..model.runs import Run
from ..runs.launch import Launcher
from ..runs.reading import read_samples, read_trace
from ..runs.store import is_disk_full

_MAX_TRACED_RUNS = 4
_FROM_THE_START_UP_TO = 24  # tracing from the start also sees data and weights being made
_STEPS_BEFORE, _STEPS_AFTER = 8, 12  # the first bad step of a race moves from run to run
_SAMPLED_SLOTS = 3


class _NotLocated(Exception):
    """Why the traces do not show an op, as a clause."""


def locate(launcher: Launcher, first: Run, second: Run, found: Sequence[Difference]) -> tuple[Finding, list[str]]:
    """The finding for two runs that differ, and notes on how it was reached."""
    try:
        traced = _trace_until_different(launcher, first, second, _window_around(found[0], first.plan.steps))
        finding = explain_traced(traced, first.plan.working_directory)
    except (_NotLocated, FormatError, OSError) as error:
        reason = "the disk is full" if isinstance(error, OSError) and is_disk_full(error) else str(error)
        return explain.unlocated(found, len(first.trainers), explain.measure(found[0]), reason), []
    notes = []
    if finding.step != found[0].step:
        notes.append(f"The first differing step moves: the traced runs parted at step {finding.step}.")
    return dataclasses.replace(finding, step=found[0].step), notes


def _window_around(difference: Difference, steps: int) -> Window:
    step = difference.step
    samples = [slot.key for slot in difference.slots if slot.kind is not Kind.LOSS][:_SAMPLED_SLOTS]
    first = 0 if step <= _FROM_THE_START_UP_TO else step - _STEPS_BEFORE
    began_in_update = step > 0 and not any(slot.kind in BEFORE_UPDATE for slot in difference.slots)
    return Window(first, min(steps, step + _STEPS_AFTER) if step else 1, tuple(samples), began_in_update)


def _trace_until_different(launcher: Launcher, first: Run, second: Run, window: Window) -> list[Difference]:
    if launcher.is_interrupted():
        raise _NotLocated("the check was interrupted")
    reference = launcher.launch("traced run 1", window.last, first.plan.variation, window)
    if gap := gap_in(reference):
        raise _NotLocated(_reason(gap))
    variation = second.plan.variation
    if differences(first.trainers, reference.trainers):
        # The difference does not need other garbage in fresh memory, which would only make noise in the trace.
        variation = dataclasses.replace(variation, memory_byte=first.plan.variation.memory_byte)
    for number in range(2, _MAX_TRACED_RUNS + 1):
        run = launcher.launch(f"traced run {number}", window.last, variation, window, _has_parted_from(reference))
        if found := differences(reference.trainers, run.trainers):
            return found
        if gap := gap_in(run):
            raise _NotLocated(_reason(gap))
        variation = second.plan.variation
    raise _NotLocated(f"{_MAX_TRACED_RUNS} traced runs all agreed: the difference is rare, or depends on timing")


def _has_parted_from(reference: Run) -> Callable[[Sequence[Record]], bool]:
    def has_parted(records: Sequence[Record]) -> bool:
        trainers = [record for record in records if record.steps]
        found = differences(reference.trainers, trainers) if len(trainers) == len(reference.trainers) else []
        return bool(found) and steps_compared(reference.trainers, trainers) >= max(found[0].step, 1)

    return has_parted


def _reason(gap: Finding) -> str:
    return gap.summary[0].lower() + gap.summary[1:].rstrip(".")


def explain_traced(found: Sequence[Difference], base: str) -> Finding:
    """Where the differences between two traced runs began, and on which ranks."""
    origins: list[tuple[Difference, Origin]] = []
    for difference in found:
        if difference.step <= max(found[0].step, 1):
            traces = [read_trace(record.path, max(difference.step, 1)) for record in difference.pair]
            if origin := find_origin(traces[0], traces[1], difference.step, difference.slots):
                origins.append((difference, origin))
    if not origins:
        raise _NotLocated("what differs was not among the traced tensors")
    began = where_it_began(origins)
    difference, origin = (began or sorted(origins, key=lambda entry: entry[1].how is How.RECEIVED))[0]
    ranks = sorted({entry[0].rank for entry in began}) or None
    size = explain.measure(difference, [read_samples(record.path, difference.step) for record in difference.pair])
    return explain.located(difference, origin, ranks, size, base)
