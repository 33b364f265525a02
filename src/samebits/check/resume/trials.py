"""Stops the job after a checkpoint, and resumes it in the user's own way."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...analysis.compare import differences, pair_trainers
from ...analysis.gaps import gap_in
from ...analysis.resume import joining
from ...analysis.resume.checkpoints import (
    Checkpoint,
    background_files,
    checkpoints_in,
    path_to_resume_from,
    saves_in_background,
)
from ...analysis.resume.losses import Resumption
from ...analysis.resume.refusals import why_not_resumed
from ...journal.log import Signature, signature_of, status_of
from ...model.errors import StoppedError
from ...model.findings import Finding
from ...model.resume import Act, Approach, Happening, Mending, ResumePlan
from ...model.runs import Run
from ...runs.checkpointing import read_approaches, read_happenings
from ...runs.launch import Launcher, Setup
from ..request import Request


class Unrepeatable(Exception):
    """A run from the start differs from the first, so nothing can be said about resuming."""

    def __init__(self, run: Run) -> None:
        self.run = run


@dataclass(frozen=True)
class Trial:
    """One checkpoint's stop and resume. The job may have gone on from another than the `wanted`."""

    wanted: Checkpoint
    stopped: Run
    resumed: Run
    resumption: Resumption
    comparison: joining.Comparison

    @property
    def checkpoint(self) -> Checkpoint:
        return self.resumption.checkpoint

    def approaches(self) -> dict[int, tuple[Approach, Approach]]:
        """By rank, the way on from the checkpoint in the stopped run and in the resumed run."""
        found = {}
        for stopped, resumed in pair_trainers(self.stopped.trainers, self.resumed.trainers):
            ours = read_approaches(stopped).get(self.checkpoint.passes)
            theirs = read_approaches(resumed).get(self.resumption.passes_before)
            if ours is not None and theirs is not None:
                found[stopped.rank] = ours, theirs
        return found


@dataclass(frozen=True)
class Refusal:
    """A stop after which there was no resumed run to compare."""

    wanted: Checkpoint
    gap: Finding
    from_scratch: bool = False


def happenings_in(run: Run) -> tuple[list[Happening], list[Happening]]:
    """Those of the first trainer, and those of all other processes."""
    others = (record for record in run.records if record is not run.lead)
    return read_happenings(run.lead), [happening for record in others for happening in read_happenings(record)]


def checkpoints_of(run: Run) -> list[Checkpoint]:
    steps_lag = run.lead.trainer is not None and run.lead.trainer.steps_from == "backward"
    return checkpoints_in(*happenings_in(run), steps_lag)


def with_checkpoint(words: Sequence[str], path: str) -> list[str]:
    """A run from the start has no checkpoint, and gets empty text."""
    return [word.replace("{checkpoint}", path).replace("{checkpoint_dir}", os.path.dirname(path)) for word in words]


class Trials:
    def __init__(self, launcher: Launcher, request: Request, through: Run) -> None:
        self.launcher, self.through, self.steps = launcher, through, request.steps
        self._request = request
        self._files: dict[str, Signature] = {}  # of the stopped run
        self.checkpoints = checkpoints_of(through)
        lead, others = happenings_in(through)
        self._in_background = saves_in_background([*lead, *others])

    def run_through(self, mending: Mending) -> Run:
        self.launcher.require_budget()
        setup = dataclasses.replace(self.launcher.setup, resume=ResumePlan(mending=mending))
        name, variation = self.launcher.next_name("repeated run"), self.launcher.variation(1)
        return self._same_as_the_first(self.launcher.launch(name, self.steps, variation, setup=setup))

    @contextlib.contextmanager
    def stopped_after(self, checkpoint: Checkpoint, mending: Mending | None = None) -> Iterator[Run]:
        """A finished call is not a finished checkpoint, so the stop comes at the end of the next step."""
        self.launcher.require_budget(2)
        passes = tuple(other.passes for other in self.checkpoints if other.step <= checkpoint.step + 1)
        plan = ResumePlan(True, self._in_background, passes, mending)
        setup = dataclasses.replace(self.launcher.setup, resume=plan)
        with self.launcher.stopped(checkpoint.step + 1, self.launcher.variation(1), setup) as run:
            self._same_as_the_first(run)
            self._files = _files_of(run) if run.trainers else {}
            yield run

    def _same_as_the_first(self, run: Run) -> Run:
        if differences(self.through.trainers, run.trainers):
            raise Unrepeatable(run)
        return run

    def resume(self, stopped: Run, name: str, steps: int, mending: Mending | None = None) -> Run:
        self.launcher.require_budget()
        if changed := [path for path, signature in _files_of(stopped).items() if signature != self._files.get(path)]:
            raise StoppedError(f"what a resumed run wrote to {changed[0]} was not undone")
        words = with_checkpoint([*self._request.command, *self._request.resume_with], _path_of_latest(stopped))
        setup = Setup(words, resume=ResumePlan(mending=mending), after=stopped)
        # Nothing is varied here, so that a fault of rerun's cannot pass for lost state, nor luck for a cure.
        return self.launcher.launch(self.launcher.next_name(name), steps, self.through.plan.variation, setup=setup)

    def attempt(self, wanted: Checkpoint) -> Trial | Refusal:
        with self.stopped_after(wanted) as stopped:
            if gap := gap_in(stopped):
                return Refusal(wanted, gap)
            resumed = self.resume(stopped, "resumed run", self.steps - wanted.step)
        return self._judge(wanted, stopped, resumed)

    def _judge(self, wanted: Checkpoint, stopped: Run, resumed: Run) -> Trial | Refusal:
        saved = [checkpoint for checkpoint in checkpoints_of(stopped) if checkpoint.files] or self.checkpoints
        saved = [checkpoint for checkpoint in saved if checkpoint.step <= wanted.step + 1]
        loads = [load for record in resumed.records for load in joining.first_loads(read_happenings(record), saved)]
        load = min(loads, key=lambda load: (load.act is Act.READ, not load.path, load.time), default=None)
        resumption = Resumption(wanted, (), None, resumed.plan.working_directory)
        if load is not None:
            before = joining.steps_before(load, read_happenings(resumed.lead)) if resumed.trainers else 0
            if before and joining.starts_anew(self.through.lead, resumed.lead, before):
                before = 0
            resumption = Resumption(wanted, load.lines, None, resumption.base, before, load.passes)
        skipped, lead = resumption.steps_before, None
        if len(resumed.trainers) == len(self.through.trainers) and resumed.lead.last_step > skipped:
            lead = joining.shifted(resumed.lead, 0, skipped) if skipped else resumed.lead
        offset = joining.joins_at(self.through.lead, lead, saved, loads) if lead else None
        comparison = self.compare(resumed, offset, skipped) if offset else None
        gap = gap_in(resumed)
        if not offset or lead is None or comparison is None or (gap and not comparison.found):
            was_told = bool(self._request.resume_with) or list(self._request.command) != self.launcher.setup.command
            finding = why_not_resumed(resumed, gap, offset, resumption, was_told)
            return Refusal(wanted, finding, from_scratch=gap is None)
        alike = (checkpoint for checkpoint in reversed(self.checkpoints) if checkpoint.step == offset)
        checkpoint = wanted if wanted.step == offset else next(alike, dataclasses.replace(wanted, step=offset))
        first_batch = joining.step_with_first_batch(self.through.lead, lead, offset)
        resumption = dataclasses.replace(resumption, checkpoint=checkpoint, first_batch=first_batch)
        return Trial(wanted, stopped, resumed, resumption, comparison)

    def compare(self, resumed: Run, offset: int, skipped: int = 0) -> joining.Comparison:
        limit = min(self.steps, offset + resumed.plan.steps - skipped)
        return joining.compare_from(self.through.trainers, resumed.trainers, offset, limit, skipped)


def _files_of(stopped: Run) -> dict[str, Signature]:
    """The size and time of each, but not its inode, which putting it back may change."""
    paths = (file.path for checkpoint in checkpoints_of(stopped) for file in checkpoint.files)
    return {path: signature_of(status_of(path))[1:] for path in paths}


def _path_of_latest(stopped: Run) -> str:
    found = [c for c in checkpoints_of(stopped) if c.step < stopped.plan.steps]
    latest = max(found, key=lambda checkpoint: (checkpoint.grade, checkpoint.passes), default=None)
    lead, others = happenings_in(stopped)
    files = latest.files if latest and latest.files else background_files([*lead, *others])
    return path_to_resume_from([file for file in files if os.path.exists(file.path)])
