"""Runs the job through, stops and resumes it at each kind of checkpoint, and says what came of that."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...analysis.compare import differences, tasks_overlap
from ...analysis.gaps import gap_in
from ...analysis.resume.advice import SAVE_SOONER
from ...analysis.resume.checkpoints import Checkpoint, Moment, a_late_one, in_order_of_trial
from ...analysis.resume.doubts import doubts
from ...analysis.resume.joining import Comparison
from ...model.errors import StoppedError
from ...model.findings import Finding, Report, Verdict
from ...model.resume import ResumePlan
from ...model.runs import Run
from ...runs.checkpointing import read_approaches
from ...runs.launch import Launcher, Setup
from ..reports import coverage_of, inconclusive
from ..request import Request
from ..rerun import explained_difference
from .proof import Proof
from .trials import Trial, Trials, Unrepeatable, with_checkpoint

_MAX_KINDS = 3
_TRIES_OF_A_KIND = 2  # an early checkpoint may not be one that the job resumes from
_SIDE_BY_SIDE = Finding(
    "unknown",
    "Several jobs train side by side in this command, so there is no one place to stop it.",
    advice="Check one of those jobs by itself.",
)


def check_resume(launcher: Launcher, request: Request) -> Report:
    launcher.setup = Setup(with_checkpoint(request.command, ""))
    setup = dataclasses.replace(launcher.setup, resume=ResumePlan())
    through = launcher.launch("run 1", request.steps, launcher.variation(0), setup=setup)
    if gap := gap_in(through):
        return inconclusive(gap)
    if tasks_overlap(through.trainers) or any(r.trainer and r.trainer.threaded for r in through.trainers):
        return inconclusive(_SIDE_BY_SIDE)
    trials = Trials(launcher, request, through)
    try:
        return _report(trials, *_try_checkpoints(trials))
    except Unrepeatable as error:
        return _not_even_a_rerun(launcher, [through, error.run], request.runs)


def _try_checkpoints(trials: Trials) -> tuple[list[Trial], Finding | None]:
    """The trials, and why there are not more."""
    last_step = min(record.last_step for record in trials.through.trainers)
    kinds = in_order_of_trial(trials.checkpoints, last_step, read_approaches(trials.through.lead))
    if not kinds:
        what = "only after its last step" if trials.checkpoints else "nothing"
        summary = f"In the {last_step} steps that it ran, the job saved {what}, so there is nothing to resume from."
        return [], Finding("unknown", summary, advice=SAVE_SOONER)
    made: list[Trial] = []
    try:
        for kind in kinds[:_MAX_KINDS]:
            for checkpoint in kind[:_TRIES_OF_A_KIND]:
                made.append(trials.attempt(checkpoint))
                if not made[-1].from_scratch:
                    break
            if not any(trial.comparison for trial in made) and len(made) >= _TRIES_OF_A_KIND:
                return made, None
        late = a_late_one(kinds, [trial.wanted for trial in made], last_step)
        if late is not None and all(
            trial.comparison.agrees if trial.comparison else trial.from_scratch for trial in made
        ):
            made.append(trials.attempt(late))
    except StoppedError as error:
        cause = "cancelled" if trials.launcher.is_interrupted() else "time-limit"
        return made, Finding(cause, f"Not every kind of checkpoint was tried, because {error}.")
    return made, None


def _report(trials: Trials, made: Sequence[Trial], cut_short: Finding | None) -> Report:
    compared = {
        t.resumption.checkpoint.step: (t, t.resumption.checkpoint, t.comparison)
        for t in made
        if t.resumption and t.comparison
    }
    sound = [checkpoint for _, checkpoint, comparison in compared.values() if comparison.agrees]
    # Starting anew is in order only while there is not yet a checkpoint that the job resumes from.
    gaps = [t.gap for t in made if t.gap and not (t.from_scratch and t.wanted.step < min(compared, default=0))]
    runs = [trials.through, *(trial.resumed for trial, _, _ in compared.values() if trial.resumed)]
    report = Report(
        guarantee="",
        verdict=Verdict.SAME,
        summary=f"Resumed {_listed(sound)}, the job gave the same bits." if sound else "",
        steps=max((comparison.last_step - step for step, (_, _, comparison) in compared.items()), default=0),
        coverage=coverage_of(runs) if compared else None,
        notes=tuple(trial.gap.summary for trial in made if trial.gap and compared),
    )
    if faulty := [entry for entry in compared.values() if not entry[2].agrees]:
        summaries = [
            f"Resumed {checkpoint.description}, the job {_how(comparison)}." for _, checkpoint, comparison in faulty
        ]
        summary = " ".join([*summaries, report.summary]).strip()
        trials.launcher.progress.say(f"different: {summary} Finding what was lost; Ctrl-C gives the report so far.")
        findings, notes = _explain(trials, [trial for trial, _, _ in faulty])
        notes = [*report.notes, *([cut_short.summary] if cut_short else []), *notes]
        return dataclasses.replace(
            report, verdict=Verdict.DIFFERENT, summary=summary, findings=findings, notes=tuple(notes)
        )
    if gap := next(iter(gaps), cut_short):
        summary = f"{report.summary} But not all could be compared." if sound else "No resumed run could be compared."
        return dataclasses.replace(report, verdict=Verdict.INCONCLUSIVE, summary=summary, findings=(gap,), notes=())
    notes = [note for trial in made for note in _older_checkpoint(trial)]
    notes += next(filter(None, (_doubts(trial) for trial, _, _ in compared.values())), [])
    return dataclasses.replace(report, caveat=_caveat(sound), notes=(*report.notes, *notes))


def _doubts(trial: Trial) -> list[str]:
    ways = trial.approaches()
    return doubts(*ways[min(ways)], trial.stopped.plan.working_directory) if ways else []


def _older_checkpoint(trial: Trial) -> list[str]:
    if trial.resumption is None or (step := trial.resumption.checkpoint.step) >= trial.wanted.step:
        return []
    return [f"The job had saved after step {trial.wanted.step}, but resumed from the older checkpoint of step {step}."]


def _how(comparison: Comparison) -> str:
    if comparison.found:
        return f"differs at step {comparison.step}"
    if comparison.overrun > 0:
        return f"trains on beyond step {comparison.last_step}, where it should end"
    return f"ends early, at step {comparison.last_step}"


def _explain(trials: Trials, faulty: Sequence[Trial]) -> tuple[tuple[Finding, ...], list[str]]:
    """What two checkpoints both lack is told once."""
    findings: dict[object, Finding] = {}
    notes: list[str] = []
    for trial in faulty:
        proof = Proof(trials, trial)
        for finding in proof.findings():
            findings.setdefault((finding.cause, finding.state and finding.state.object), finding)
        notes += proof.notes
    return tuple(sorted(findings.values(), key=lambda finding: finding.cause == "unknown")), list(dict.fromkeys(notes))


def _listed(checkpoints: Sequence[Checkpoint]) -> str:
    texts = [checkpoint.description for checkpoint in sorted(checkpoints, key=lambda checkpoint: checkpoint.step)]
    return " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))


def _caveat(sound: Sequence[Checkpoint]) -> str:
    moments = {checkpoint.moment for checkpoint in sound}
    untried = {Moment.MID_EPOCH, Moment.EPOCH_END} - moments if Moment.UNKNOWN not in moments else set()
    first = "".join(
        f"No checkpoint {moment.value} was tried: the job saved none within these steps. " for moment in untried
    )
    return f"{first}State that matters only after these steps can still be lost. For more, raise --steps."


def _not_even_a_rerun(launcher: Launcher, runs: Sequence[Run], run_count: int) -> Report:
    step = differences(runs[0].trainers, runs[1].trainers)[0].step
    where = f"at step {step}" if step else "from the initial weights on"
    summary = f"The job fails rerun: two runs from the start differ {where}. Fix that first, then check the resume."
    return explained_difference(launcher, summary, runs, run_count)
