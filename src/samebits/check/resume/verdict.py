"""Runs the job through, stops and resumes it at each kind of checkpoint, and says what came of that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...analysis.compare import differences, tasks_overlap
from ...analysis.divergence import RecordedTrainers, divergence_of
from ...analysis.gaps import gap_in
from ...analysis.resume.advice import SAVE_SOONER
from ...analysis.resume.checkpoints import Checkpoint, Moment, a_late_one, in_order_of_trial
from ...analysis.resume.doubts import doubts
from ...analysis.resume.joining import Comparison
from ...model.errors import StoppedError
from ...model.findings import Finding, Report, Verdict
from ...model.pictures import Pictures
from ...model.resume import ResumePlan
from ...model.runs import Run
from ...model.wording import listed, where_in_words
from ...runs.checkpointing import read_approaches
from ...runs.launch import Launcher, Setup
from ..reports import coverage_of, inconclusive
from ..request import Request
from ..rerun import explained_difference
from .proof import Proof
from .trials import Refusal, Trial, Trials, Unrepeatable, with_checkpoint

_MAX_KINDS = 3
_TRIES_OF_A_KIND = 2  # an early checkpoint may not be one that the job resumes from
_SIDE_BY_SIDE = Finding(
    "unknown",
    "Several jobs train side by side in this command, so there is no one place to stop it.",
    advice="Check one of those jobs by itself.",
)


def check_resume(launcher: Launcher, request: Request) -> Report:
    launcher.setup = Setup(with_checkpoint(request.command, ""))
    setup = replace(launcher.setup, resume=ResumePlan())
    through = launcher.launch("run 1", request.steps, launcher.variation(0), setup=setup)
    if gap := gap_in(through):
        return inconclusive(gap)
    if tasks_overlap(through.trainers) or any(r.trainer and r.trainer.threaded for r in through.trainers):
        return inconclusive(_SIDE_BY_SIDE)
    trials = Trials(launcher, request, through)
    try:
        return _report(trials, _try_checkpoints(trials))
    except Unrepeatable as error:
        return _not_even_a_rerun(launcher, [through, error.run], request.runs)


@dataclass
class _Tried:
    trials: list[Trial] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    untried: Finding | None = None  # why there are not more

    def add(self, outcome: Trial | Refusal) -> bool:
        """Whether the job took the checkpoint for one, for better or worse."""
        if isinstance(outcome, Trial):
            self.trials.append(outcome)
        else:
            self.refusals.append(outcome)
        return isinstance(outcome, Trial) or not outcome.from_scratch

    @property
    def gaps(self) -> list[Finding]:
        """Starting anew is in order only while there is not yet a checkpoint that the job resumes from."""
        first = min((trial.checkpoint.step for trial in self.trials), default=0)
        gaps = [r.gap for r in self.refusals if not (r.from_scratch and r.wanted.step < first)]
        return [*gaps, *filter(None, [self.untried])]


def _try_checkpoints(trials: Trials) -> _Tried:
    last_step = min(record.last_step for record in trials.through.trainers)
    kinds = in_order_of_trial(trials.checkpoints, last_step, read_approaches(trials.through.lead))
    if not kinds:
        what = "only after its last step" if trials.checkpoints else "nothing"
        summary = f"In the {last_step} steps that it ran, the job saved {what}, so there is nothing to resume from."
        return _Tried(untried=Finding("unknown", summary, advice=SAVE_SOONER))
    tried = _Tried()
    try:
        for kind in kinds[:_MAX_KINDS]:
            for checkpoint in kind[:_TRIES_OF_A_KIND]:
                if tried.add(trials.attempt(checkpoint)):
                    break
            if not tried.trials and len(tried.refusals) >= _TRIES_OF_A_KIND:
                return tried
        wanted = [*(trial.wanted for trial in tried.trials), *(refusal.wanted for refusal in tried.refusals)]
        late = a_late_one(kinds, wanted, last_step)
        if late and all(t.comparison.agrees for t in tried.trials) and all(r.from_scratch for r in tried.refusals):
            tried.add(trials.attempt(late))
    except StoppedError as error:
        tried.untried = Finding(
            trials.launcher.cause_of_stop, f"Not every kind of checkpoint was tried, because {error}."
        )
    return tried


def _report(trials: Trials, tried: _Tried) -> Report:
    by_step = {trial.checkpoint.step: trial for trial in sorted(tried.trials, key=lambda t: not t.comparison.agrees)}
    compared = [by_step[step] for step in dict.fromkeys(trial.checkpoint.step for trial in tried.trials)]
    sound = [trial.checkpoint for trial in compared if trial.comparison.agrees]
    report = Report(
        guarantee="",
        verdict=Verdict.SAME,
        summary=f"Resumed {_listed(sound)}, the job gave the same bits." if sound else "",
        steps=max((trial.comparison.last_step - trial.checkpoint.step for trial in compared), default=0),
        coverage=coverage_of([trials.through, *(trial.resumed for trial in compared)]) if compared else None,
    )
    notes = [gap.summary for gap in (*(refusal.gap for refusal in tried.refusals), tried.untried) if gap]
    if faulty := [trial for trial in compared if not trial.comparison.agrees]:
        summaries = [f"Resumed {trial.checkpoint.description}, the job {_how(trial.comparison)}." for trial in faulty]
        summary = " ".join([*summaries, report.summary]).strip()
        trials.launcher.progress.say(f"different: {summary} Finding what was lost; Ctrl-C gives the report so far.")
        findings, more = _explain(trials, faulty)
        report = replace(report, pictures=_pictures(faulty[0]))
        return replace(report, verdict=Verdict.DIFFERENT, summary=summary, findings=findings, notes=(*notes, *more))
    if tried.gaps:
        summary = f"{report.summary} But not all could be compared." if sound else "No resumed run could be compared."
        return replace(report, verdict=Verdict.INCONCLUSIVE, summary=summary, findings=tuple(tried.gaps[:1]))
    notes += [
        f"The job had saved after step {t.wanted.step}, but went on from the checkpoint of step {t.checkpoint.step}."
        for t in tried.trials
        if t.checkpoint.step < t.wanted.step
    ]
    notes += next(filter(None, map(_doubts, compared)), [])
    return replace(report, caveat=_caveat(sound), notes=tuple(notes))


def _pictures(trial: Trial) -> Pictures:
    """Up to its checkpoint, the resumed job is the uninterrupted one."""
    trainers = []
    for through, resumed in trial.comparison.pairs:
        before = [step for step in through.steps if step.number <= trial.checkpoint.step]
        trainers.append(RecordedTrainers((through, replace(resumed, steps=[*before, *resumed.steps])), through.rank))
    names = "uninterrupted", f"resumed after step {trial.checkpoint.step}"
    return Pictures(divergence_of(trainers, trial.comparison.step, names)) if trial.comparison.found else Pictures()


def _doubts(trial: Trial) -> list[str]:
    ways = trial.approaches()
    return doubts(*ways[min(ways)], trial.stopped.plan.working_directory) if ways else []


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
    return listed(texts, len(texts))


def _caveat(sound: Sequence[Checkpoint]) -> str:
    moments = {checkpoint.moment for checkpoint in sound}
    untried = {Moment.MID_EPOCH, Moment.EPOCH_END} - moments if Moment.UNKNOWN not in moments else set()
    first = "".join(
        f"No checkpoint {moment.value} was tried: the job saved none within these steps. " for moment in untried
    )
    return f"{first}State that matters only after these steps can still be lost. For more, raise --steps."


def _not_even_a_rerun(launcher: Launcher, runs: Sequence[Run], run_count: int) -> Report:
    where = where_in_words(differences(runs[0].trainers, runs[1].trainers)[0].step)
    summary = f"The job fails rerun: two runs from the start differ {where}. Fix that first, then check the resume."
    return explained_difference(launcher, summary, runs, run_count)
