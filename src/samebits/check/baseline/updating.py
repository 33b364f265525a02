"""Makes or replaces the record of --against, once the run is known to repeat itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace

from ...model.errors import UsageError
from ...model.files import require_place
from ...model.findings import Report, Verdict
from ...runs.launch import Launcher
from ...runs.recording import write_recording
from ..arms import Arm, Incomplete, repeat, start
from ..request import Request
from .against import compare_with_record
from .recorded import excerpt_for, open_baseline


def update_record(launcher: Launcher, request: Request) -> Report:
    path, arm = request.against, Arm()
    if not os.path.exists(path):
        require_place("--against", path)
        start(launcher, arm, request.steps, 0)
        return _accept(launcher, request, arm, "made", ())
    if not os.path.isfile(path):
        raise UsageError(f"--update replaces one file, which {path} is not")
    with open_baseline(path, launcher) as baseline:
        run = start(launcher, arm, request.steps, 0)
        try:
            excerpt = excerpt_for(baseline, run)
            report = compare_with_record(baseline, excerpt, run, request.steps)
        except (UsageError, Incomplete):
            return _accept(launcher, request, arm, "replaced", ["The old record was of other ranks, or had no step."])
        if excerpt.offset:
            raise UsageError(f"the job resumes after step {excerpt.offset} of {path}, so it cannot replace the whole")
        is_whole = run.lead.last_step >= baseline.last_step
        has_news = report.facts or baseline.is_cut_off or run.lead.last_step > baseline.last_step
        if report.verdict is Verdict.SAME and not (is_whole and has_news):
            return replace(report, notes=(*report.notes, f"{path} needs no update, and was left as it is."))
        notes = [*baseline.notes, *(f"Accepted, at step {f.step}: {f.summary}" for f in report.findings)]
        if baseline.last_step != run.lead.last_step:
            notes.append(f"The old record ended at step {baseline.last_step}.")
    return _accept(launcher, request, arm, "replaced", notes)


def _accept(launcher: Launcher, request: Request, arm: Arm, verb: str, notes: Sequence[str]) -> Report:
    path, rerun = request.against, repeat(launcher, arm, request.runs)
    if rerun.verdict is not Verdict.SAME:
        return replace(rerun, notes=(*rerun.notes, f"{path} was not {verb}: a baseline must be repeatable."))
    kept = launcher.folder / "replaced.record"
    with contextlib.suppress(OSError):  # there is none, or it is on another disk
        os.link(os.path.realpath(path), kept)
        notes = [*notes, f"The old record is kept as {os.path.relpath(kept, launcher.store.working_directory)}."]
    write_recording(path, arm.run.trainers)
    summary = f"{rerun.summary} {path} was {verb}, and holds their steps 1 to {arm.run.lead.last_step}."
    caveat = f"From now on, check with: samebits check --against {path} -- COMMAND"
    return replace(rerun, summary=summary, notes=(*rerun.notes, *notes), caveat=caveat)
