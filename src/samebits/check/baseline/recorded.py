"""Opens the record of --against, and finds by content where in it a run joins."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...analysis.compare import first_difference
from ...model.errors import FormatError, UsageError
from ...model.findings import Finding
from ...model.pins import in_order
from ...model.platforms import Platform
from ...model.records import Kind, Record, Step
from ...model.runs import Run
from ...runs.launch import Launcher
from ...runs.recording import OpenRecording, open_recording
from ...runs.streams import Stream
from ..arms import Incomplete, require_same_ranks

_MAX_CANDIDATES = 200


@dataclass(frozen=True)
class Baseline:
    opened: OpenRecording
    notes: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return self.opened.path

    @property
    def last_step(self) -> int:
        return min((stream.last_step for stream in self.opened.streams), default=0)

    @property
    def has_ended(self) -> bool:
        return all(stream.has_ended for stream in self.opened.streams)

    @property
    def is_cut_off(self) -> bool:
        return any(stream.is_cut_off for stream in self.opened.streams)

    @property
    def platform(self) -> Platform | None:
        return next((stream.record.platform for stream in self.opened.streams), None)


@dataclass(frozen=True)
class Excerpt:
    """The steps of a record that a run has to match, numbered as in the run."""

    trainers: list[Record]
    offset: int  # the record's steps before the run's first


@contextlib.contextmanager
def open_baseline(path: str, launcher: Launcher) -> Iterator[Baseline]:
    """Unless the user gave pins, the launcher gets those of the record."""
    if not os.path.exists(path):
        raise UsageError(f"there is no record {path}; to make it, add --update")
    with contextlib.ExitStack() as stack:
        try:
            opened = stack.enter_context(open_recording(path))
        except FormatError as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        baseline = Baseline(opened, tuple(opened.notes))
        if baseline.platform and not launcher.pins and (pins := in_order(baseline.platform.program.pins)):
            launcher.pins = pins
            note = f"{path} was made with --pin {','.join(pins)}, so these runs were too."
            baseline = replace(baseline, notes=(*baseline.notes, note))
        yield baseline


def require_steps(baseline: Baseline) -> None:
    if not baseline.last_step:
        advice = "Record the job again, or add --update."
        raise Incomplete(Finding("unknown", f"{baseline.path} holds no whole step.", advice=advice))


def excerpt_for(baseline: Baseline, run: Run) -> Excerpt:
    require_steps(baseline)
    streams, steps = baseline.opened.streams, max(record.last_step for record in run.trainers)
    lead = next((stream for stream in streams if stream.record.rank == run.lead.rank), streams[0])
    offset = _where_it_joins(lead, run.lead)
    trainers = [_from_step(stream, offset, steps) for stream in streams]
    require_same_ranks(trainers, run.trainers, (baseline.path, "this run"))
    return Excerpt(trainers, offset)


def _from_step(stream: Stream, offset: int, steps: int) -> Record:
    record = stream.with_steps(offset + bool(offset), offset + steps)
    return replace(record, steps=[replace(step, number=step.number - offset) for step in record.steps])


def _where_it_joins(stream: Stream, run: Record) -> int:
    """Weights can repeat during a warm-up, so among the steps that have the run's, the one that agrees longest wins."""

    def fit(offset: int) -> tuple[int, bool, bool]:
        recorded = _from_step(stream, offset, run.last_step)
        difference = first_difference((recorded, run), edited=True)
        agreed = max(difference.step - 1, 0) if difference else recorded.last_step
        begins_alike = offset >= stream.first_step and _weights(run.steps[0]) <= {*stream.step(offset).fingerprints}
        has_its_batch = difference is None or not difference.differs_in(Kind.BATCH)
        return agreed, begins_alike, has_its_batch and begins_alike

    from_the_start = fit(0)
    if from_the_start[0] >= min(run.last_step, stream.last_step):
        return 0
    moved = _weights(run.steps[0]) - set(run.steps[-1].fingerprints) or _weights(run.steps[0])
    held = stream.steps_holding(min(moved))[:_MAX_CANDIDATES] if moved else []
    fits = {0: from_the_start} | {n - run.steps[0].number: fit(n - run.steps[0].number) for n in held if n}
    best = max(fits, key=fits.__getitem__)
    return best if any(fits[best]) else 0


def _weights(step: Step) -> set[int]:
    return set(step.fingerprints_of(Kind.WEIGHT))
