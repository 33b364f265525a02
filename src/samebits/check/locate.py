"""After a difference: trace more runs, and find the op and the line at which they part."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..analysis import explain
from ..analysis.compare import Difference, differences, steps_compared, tasks_overlap
from ..analysis.contrast import contrasted
from ..analysis.gaps import gap_in
from ..analysis.origin import How, Origin, find_origin
from ..analysis.parting import find_parting
from ..analysis.ranks import where_it_began
from ..analysis.traces import excerpt_of
from ..model.errors import FormatError, StoppedError
from ..model.findings import Finding, Size
from ..model.pictures import TraceExcerpt
from ..model.plan import Variation, Window
from ..model.records import BEFORE_UPDATE, Kind, Record, Slot
from ..model.runs import Ending, Run
from ..model.traces import Op
from ..model.wording import as_clause
from ..runs.launch import Launcher
from ..runs.reading import read_samples, read_trace
from ..runs.store import is_disk_full

_MAX_TRACED_RUNS = 4
_FROM_THE_START_UP_TO = 24  # tracing from the start also sees data and weights being made
_STEPS_BEFORE, _STEPS_AFTER = 8, 12  # the first bad step of a race moves from run to run
_SAMPLED_SLOTS = 3
WHOLE_RUN_UP_TO = _FROM_THE_START_UP_TO + _STEPS_AFTER

_Finder = Callable[[Sequence[Op], Sequence[Op], int, Sequence[Slot]], Origin | None]


class NotLocated(Exception):
    """Why the traces do not show an op, as a clause."""


@dataclass(frozen=True)
class Traces:
    """Traced runs with the same pins. If any differ, they are the first and the last."""

    runs: Sequence[Run] = ()
    found: Sequence[Difference] = ()
    difference: Difference | None = None  # of the trainer in which it began
    origin: Origin | None = None
    finding: Finding | None = None
    trouble: str = ""  # why there is no finding, as a clause


def trace_like(launcher: Launcher, first: Run, second: Run, found: Sequence[Difference]) -> Traces:
    """Trace again what made these two runs differ. Without `found`, they only ended at different steps."""
    steps, pins = first.plan.steps, first.plan.pins
    window = window_around(found[0], steps) if found else Window(steps + 1, steps + 1, sources=True)
    old = first.plan.variation, second.plan.variation
    # A fresh hash seed makes this run one more sample of how often the fault shows.
    fresh = dataclasses.replace(launcher.variation(0, pins), memory_byte=old[0].memory_byte)

    def next_variation(runs: Sequence[Run]) -> Variation:
        if not runs:
            return fresh
        if len(runs) > 1:
            return old[1]
        delay = launcher.variation(3, pins).delay
        if differences(first.trainers, runs[0].trainers):
            # Other garbage in fresh memory is not needed, and would only make noise in the trace.
            return dataclasses.replace(old[0], delay=delay)
        return dataclasses.replace(old[1], memory_byte=launcher.variation(2, pins).memory_byte, delay=delay)

    return _trace(launcher, min(steps, window.last), window, pins, next_variation, _MAX_TRACED_RUNS if found else 2)


def trace_pair(launcher: Launcher, steps: int, pins: Sequence[str], vary_memory: bool) -> Traces:
    """Trace two whole runs that may or may not differ."""

    def next_variation(runs: Sequence[Run]) -> Variation:
        memory_byte = launcher.variation(len(runs) * vary_memory, pins).memory_byte
        return dataclasses.replace(launcher.variation(len(runs), pins), memory_byte=memory_byte)

    return _trace(launcher, steps, Window(0, steps, sources=True), pins, next_variation, 2)


def trouble_in(error: Exception) -> str:
    """Why tracing came to nothing, as a clause."""
    return "the disk is full" if isinstance(error, OSError) and is_disk_full(error) else str(error)


def window_around(difference: Difference, steps: int) -> Window:
    step = difference.step
    samples = [slot.key for slot in difference.slots if slot.kind is not Kind.LOSS][:_SAMPLED_SLOTS]
    first = 0 if step <= _FROM_THE_START_UP_TO else step - _STEPS_BEFORE
    began_in_update = step > 0 and not any(slot.kind in BEFORE_UPDATE for slot in difference.slots)
    return Window(first, min(steps, step + _STEPS_AFTER) if step else 1, tuple(samples), began_in_update, True)


def _trace(
    launcher: Launcher,
    steps: int,
    window: Window,
    pins: Sequence[str],
    next_variation: Callable[[Sequence[Run]], Variation],
    most_runs: int,
) -> Traces:
    runs: list[Run] = []
    found: list[Difference] = []
    try:
        while not found:
            if len(runs) == most_runs:
                raise NotLocated(f"{most_runs} traced runs all agreed: the difference is rare, or depends on timing")
            launcher.require_budget(1 if runs else 2)
            enough = has_parted_from(runs[0]) if runs else lambda _: False
            run = launcher.launch(launcher.next_name("traced run"), steps, next_variation(runs), window, enough, pins)
            found = differences(runs[0].trainers, run.trainers) if runs else []
            if not found and (gap := gap_in(run)):
                if runs or not window.sources or run.ending is not Ending.EXITED:
                    raise NotLocated(as_clause(gap.summary))
                window = dataclasses.replace(window, sources=False)  # the job may not bear our watching them
            else:
                runs.append(run)
        return explained(runs)
    except (NotLocated, StoppedError, FormatError, OSError) as error:
        return Traces(runs, found, trouble=trouble_in(error))


def explained(runs: Sequence[Run]) -> Traces:
    found = differences(runs[0].trainers, runs[-1].trainers)
    return Traces(runs, found, *_explain(found, runs[0].plan.working_directory, (runs[0].name, runs[-1].name)))


def has_parted_from(reference: Run) -> Callable[[Sequence[Record]], bool]:
    def has_parted(records: Sequence[Record]) -> bool:
        trainers = [record for record in records if record.steps]
        found = differences(reference.trainers, trainers) if len(trainers) == len(reference.trainers) else []
        return bool(found) and steps_compared(reference.trainers, trainers) >= max(found[0].step, 1)

    return has_parted


def explain_traced(found: Sequence[Difference], base: str, names: tuple[str, str] = ("run 1", "run 2")) -> Finding:
    """Where the differences between two traced runs began, and on which ranks."""
    return _explain(found, base, names)[2]


def contrast_traced(found: Sequence[Difference], base: str, names: tuple[str, str]) -> Finding:
    """The same for the traced runs of two programs."""
    difference, origin, ranks, size, excerpt = _follow_back(found, find_parting, names)
    return dataclasses.replace(contrasted(difference, origin, ranks, size, names, base), traces=excerpt)


def _explain(found: Sequence[Difference], base: str, names: tuple[str, str]) -> tuple[Difference, Origin, Finding]:
    difference, origin, ranks, size, excerpt = _follow_back(found, find_origin, names)
    finding = explain.located(difference, origin, ranks, size, base)
    return difference, origin, dataclasses.replace(finding, traces=excerpt)


def _follow_back(
    found: Sequence[Difference], find: _Finder, names: tuple[str, str]
) -> tuple[Difference, Origin, list[int] | None, Size, TraceExcerpt]:
    """The trainer in which it began, its origin, all such ranks, the size, and the ops around it."""
    if tasks_overlap(found[0].pair):
        raise NotLocated("the tasks of a thread pool train side by side, and their ops cannot be told apart")
    origins: list[tuple[Difference, Origin]] = []
    excerpts: dict[Op, TraceExcerpt] = {}
    for difference in found:
        if difference.step <= max(found[0].step, 1):
            traces = [read_trace(record.path, max(difference.step, 1)) for record in difference.pair]
            if origin := find(traces[0], traces[1], difference.step, difference.slots):
                origins.append((difference, origin))
                excerpts[origin.op] = excerpt_of(traces, origin, names)
    if not origins:
        raise NotLocated("what differs was not among the traced tensors")
    began = where_it_began(origins)
    difference, origin = (began or sorted(origins, key=lambda entry: entry[1].how is How.RECEIVED))[0]
    ranks = sorted({entry[0].rank for entry in began}) or None
    size = explain.measure(difference, [read_samples(record.path, difference.step) for record in difference.pair])
    return difference, origin, ranks, size, excerpts[origin.op]
