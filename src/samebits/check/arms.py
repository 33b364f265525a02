"""One side of a comparison: its runs, and whether they repeat."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..analysis.compare import steps_compared
from ..analysis.gaps import gap_in
from ..model.errors import StoppedError, UsageError
from ..model.findings import Finding, Location, Report, Verdict
from ..model.plan import Variation, Window
from ..model.records import Record, world_size_of
from ..model.runs import Run
from ..runs.launch import Launcher, Progress, Setup
from ..runs.sources import with_source
from .reports import inconclusive
from .rerun import check_rerun

RUNS_IN_DOUBT = 4  # a fault with two outcomes escapes fewer too often


class Decided(Exception):
    """The check ends here, with this report."""

    def __init__(self, report: Report) -> None:
        self.report = report


class Incomplete(Decided):
    def __init__(self, gap: Finding) -> None:
        super().__init__(inconclusive(gap))


@dataclass(frozen=True)
class Arm:
    name: str = ""  # as it stands in a sentence; empty if there is no other arm
    folder: str = ""  # of its runs, within the check's
    setup: Setup = field(default_factory=lambda: Setup(signs=True))
    root: str | None = None  # of its files, if they are temporary
    runs: list[Run] = field(default_factory=list)  # untraced

    @property
    def run(self) -> Run:
        return self.runs[0]


class _ProgressOfArm:
    """Says whose run it is."""

    def __init__(self, progress: Progress, arm: Arm) -> None:
        self._begin, self._arm = progress.begin, arm
        self.advance, self.output, self.end = progress.advance, progress.output, progress.end
        self.say, self.notify = progress.say, progress.notify

    def begin(self, name: str, steps: int) -> None:
        self._begin(f"{self._arm.name}, {name}" if self._arm.name else name, steps)


@contextlib.contextmanager
def _running(launcher: Launcher, arm: Arm) -> Iterator[None]:
    before = launcher.setup, launcher.folder, launcher.progress
    launcher.setup, launcher.folder = arm.setup, launcher.folder / arm.folder
    launcher.progress = _ProgressOfArm(launcher.progress, arm)
    try:
        yield
    finally:
        launcher.setup, launcher.folder, launcher.progress = before


def start(launcher: Launcher, arm: Arm, steps: int, variation: int, pins: Sequence[str] = ()) -> Run:
    """Make the arm's first run, which must be complete."""
    try:
        launcher.require_budget()
    except StoppedError as error:
        raise Incomplete(
            Finding(launcher.cause_of_stop, f"No run of {arm.name or 'the job'} was made, because {error}.")
        ) from None
    with _running(launcher, arm):
        arm.runs.append(launcher.launch("run 1", steps, launcher.variation(variation, pins), pins=pins))
    if gap := gap_in(arm.run):
        summary = f"With {arm.name}: {gap.summary}" if arm.name else gap.summary
        raise Incomplete(_from_directory(replace(gap, summary=summary), arm))
    return arm.run


def trace(launcher: Launcher, arm: Arm, window: Window, variation: Variation) -> Run:
    with _running(launcher, arm):
        return launcher.launch(launcher.next_name("traced run"), window.last, variation, window)


def repeat(launcher: Launcher, arm: Arm, count: int) -> Report:
    """The rerun guarantee, going on from the runs that the arm has."""
    with _running(launcher, arm):
        report = check_rerun(launcher, arm.run.plan.steps, count, arm.runs)
    if report.verdict is Verdict.DIFFERENT:
        which = f"With {arm.name}, the job" if arm.name else "The job"
        report = replace(report, summary=f"{which} does not repeat itself, so fix that first. {report.summary}")
    return replace(report, findings=tuple(_from_directory(finding, arm) for finding in report.findings))


def unrepeated(finding: Finding, rerun: Report) -> Finding:
    """Until the job is known to repeat itself, a difference may be its own."""
    why = f"It is not known whether the job repeats itself at all. {rerun.findings[0].summary}"
    return replace(finding, cause="unknown", summary=f"{finding.summary} {why}", advice=rerun.findings[0].advice)


def _from_directory(finding: Finding, arm: Arm) -> Finding:
    places = (replace(p, file=os.path.join(arm.setup.directory or "", p.file)) for p in finding.locations)
    return with_own_sources(replace(finding, locations=tuple(places)), arm)


def with_own_sources(finding: Finding, arm: Arm) -> Finding:
    """An arm's directory may be gone by the time of the report, so take its lines now, under the user's names."""

    def kept(place: Location) -> Location:
        directory = arm.setup.directory
        if directory is None or arm.root is None or not place.file.startswith(f"{arm.root}/"):
            return place
        return replace(with_source(place, directory), file=os.path.relpath(place.file, directory))

    return replace(finding, locations=tuple(map(kept, finding.locations)))


def require_same_ranks(first: Sequence[Record], second: Sequence[Record], names: Sequence[str]) -> None:
    sizes = world_size_of(first), world_size_of(second)
    if sizes[0] != sizes[1]:
        raise UsageError(
            f"{names[0]} has a world size of {sizes[0]}, but {names[1]} has {sizes[1]}; "
            "start the same number of ranks, since another number gives other bits"
        )
    if Counter(record.rank for record in first) != Counter(record.rank for record in second):
        summary = f"{len(first)} processes trained in {names[0]}, but {len(second)} in {names[1]}."
        raise Incomplete(Finding("unknown", summary, advice="Compare one training job, with the steps of every rank."))
    if not steps_compared(first, second):
        summary = f"There is no step that both {names[0]} and {names[1]} have made."
        raise Incomplete(Finding("unknown", summary, advice="Raise --steps, or resume from an earlier checkpoint."))
