"""Gathers what traced runs, and the untraced ones before them, say about the cause."""

from __future__ import annotations

import itertools
import linecache
import os
from collections.abc import Iterator, Sequence

from ..analysis.compare import differences, steps_compared
from ..analysis.sightings import sightings
from ..analysis.suspects import Evidence
from ..dataflow.flow import Flow
from ..dataflow.source import MAX_SOURCE_CHARACTERS
from ..model.records import Record, Trainer
from ..model.runs import Run
from ..model.sources import Event
from ..runs.reading import read_events
from .locate import Traces

_MAX_FILES = 500


def gather(traces: Traces, untraced: Sequence[Run]) -> Evidence:
    pair = (traces.runs[0], traces.runs[-1]) if len(traces.runs) > 1 else ()
    first, second = [list(_events(run)) for run in pair] or ([], [])
    files = [line.file for line in traces.origin.op.site.lines if not line.in_library] if traces.origin else []
    files += [file for _, event in first for file, _ in event.lines]
    wanted = [file for file in dict.fromkeys(files) if _is_source(file)][:_MAX_FILES]
    repeats = [(_lead(a), _lead(b)) for a, b in _repeats(untraced, traces.runs)]
    hash_seeds = {_lead(run).string_hash for run in (*untraced, *traces.runs)}
    return Evidence(
        seen=sightings(first, second),
        flow=Flow({file: "".join(linecache.getlines(file)) for file in wanted}),
        origin=traces.origin,
        ranks=(traces.finding and traces.finding.ranks) or (),
        thread_counts=tuple(step.threads for step in traces.difference.steps) if traces.difference else (),
        on_gpu=any(is_on_gpu(run) for run in (*untraced, *traces.runs)),
        hides_listed_sets=any(_python_of(record) >= (3, 13) for run in pair for record in run.trainers),
        hash_seeds_differ=len(hash_seeds) > 1,
        follows_hash_seed=len(hash_seeds) > 1
        and bool(repeats)
        and all(a.string_hash == b.string_hash for a, b in repeats),
        follows_memory=any(a.fresh_memory == b.fresh_memory and a.string_hash != b.string_hash for a, b in repeats)
        or (len(hash_seeds) == 1 and bool(repeats)),
    )


def _repeats(untraced: Sequence[Run], traced: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Traced runs that went the way of an untraced one, beyond the step at which the untraced ones part."""
    found = differences(untraced[0].trainers, untraced[-1].trainers) if untraced else []
    for a, b in itertools.product(untraced, traced) if found else ():
        if not differences(a.trainers, b.trainers) and steps_compared(a.trainers, b.trainers) >= found[0].step:
            yield a, b


def is_on_gpu(run: Run) -> bool:
    return any(device != "cpu" for record in run.trainers if record.trainer for device in record.trainer.devices)


def _lead(run: Run) -> Trainer:
    trainer = run.lead.trainer
    assert trainer is not None
    return trainer


def _python_of(record: Record) -> tuple[int, ...]:
    return tuple(map(int, record.process.python.split("."))) if record.process else ()


def _is_source(file: str) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) <= MAX_SOURCE_CHARACTERS


def _events(run: Run) -> Iterator[tuple[int, Event]]:
    """Each with the rank of its process, or of the trainer that started it."""
    by_id = {(r.process.host, r.process.pid): r for r in sorted(run.records, key=lambda r: len(r.steps)) if r.process}
    for record in run.records:
        owner: Record | None = record
        for _ in run.records:
            if owner is not None and owner.trainer is None and owner.process is not None:
                owner = by_id.get((owner.process.host, owner.process.parent))
        rank = owner.rank if owner is not None else 0
        yield from ((rank, event) for event in read_events(record.path))
