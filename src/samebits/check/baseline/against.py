"""Compares a run with a record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...analysis import explain
from ...analysis.baseline import despite, explain_change, notes_on_names
from ...analysis.compare import Difference, differences, steps_compared
from ...analysis.divergence import pictures_of_runs
from ...analysis.figures import drift
from ...analysis.gaps import unordered_jobs
from ...model.findings import Finding, Report, Verdict
from ...model.records import Kind
from ...model.runs import Run
from ...model.wording import where_in_words
from ...runs.launch import Launcher
from ..arms import RUNS_IN_DOUBT, Arm, Incomplete, repeat, start, unrepeated
from ..reports import coverage_of
from ..request import Request
from .recorded import Baseline, Excerpt, excerpt_for, require_steps

_STEPS_THAT_SHOW_A_RESUME = 2  # a lost scheduler shows only on the second


def check_against(launcher: Launcher, request: Request, baseline: Baseline) -> Report:
    require_steps(baseline)
    arm = Arm()
    start(launcher, arm, min(request.steps, baseline.last_step + baseline.has_ended), 0)
    return judge_run(launcher, request, baseline, arm)


def judge_run(launcher: Launcher, request: Request, baseline: Baseline, arm: Arm) -> Report:
    """The verdict on the arm's run. Only a difference, or --runs, costs further launches."""
    excerpt = excerpt_for(baseline, arm.run)
    report = compare_with_record(baseline, excerpt, arm.run, request.steps)
    is_same = report.verdict is Verdict.SAME
    if is_same and request.runs == 2:
        return report
    if not is_same:
        launcher.progress.say(f"different: {report.summary} Running it again, to see whether it repeats itself.")
    in_doubt = not is_same and baseline.platform == arm.run.lead.platform and launcher.limits.launches > RUNS_IN_DOUBT
    rerun = repeat(launcher, arm, max(request.runs, RUNS_IN_DOUBT * in_doubt))
    if rerun.verdict is Verdict.DIFFERENT or (is_same and rerun.verdict is Verdict.INCONCLUSIVE):
        counted = f" The steps above count from the resume, after step {excerpt.offset}." if excerpt.offset else ""
        return replace(rerun, notes=(*rerun.notes, f"Of run 1 alone: {report.summary}{counted}", *baseline.notes))
    if rerun.verdict is Verdict.INCONCLUSIVE:
        return replace(report, findings=(unrepeated(report.findings[0], rerun),))
    if is_same:
        return replace(report, coverage=rerun.coverage)
    repeats = "repeats", f"{len(arm.runs)} runs agree with each other"
    return replace(report, findings=(replace(report.findings[0], facts=(*report.findings[0].facts, repeats)),))


def compare_with_record(baseline: Baseline, excerpt: Excerpt, run: Run, wanted_steps: int) -> Report:
    found = differences(excerpt.trainers, run.trainers, edited=True)
    if found and (gap := unordered_jobs(replace(run, records=tuple(excerpt.trainers)), run)):
        raise Incomplete(gap)
    steps, offset = steps_compared(excerpt.trainers, run.trainers), excerpt.offset
    report = Report(
        guarantee="",
        verdict=Verdict.DIFFERENT,
        summary="",
        steps=steps,
        coverage=replace(coverage_of([run]), provoked=()),
        notes=(*baseline.notes, *joining_notes(baseline, offset)),
    )
    if found:
        summary = f"The run differs from {baseline.path} {where_in_words(found[0].step, offset)}."
        finding = _explained(found, offset, len(run.trainers))
        apart = None if offset or steps == found[0].step else drift(found[0].pair, [(0, {}), (0, {})])
        names = baseline.path, "this run"
        pictures = pictures_of_runs(excerpt.trainers, run.trainers, found, names, edited=True, offset=offset)
        return replace(report, summary=summary, findings=(finding,), drift=apart, pictures=pictures)
    if not offset and (ending := _other_ending(baseline, run, steps)):
        summary = f"The run ends at another step than the job of {baseline.path}."
        return replace(report, summary=summary, findings=(ending,))
    covered = f"steps {offset + 1} to {offset + steps}" if offset + steps > 1 or offset else "step 1"
    return replace(
        report,
        verdict=Verdict.SAME,
        summary=f"The run gave the same bits as {baseline.path} in {covered}.",
        notes=(*report.notes, *notes_on_names(excerpt.trainers, run.trainers)),
        facts=despite(baseline.platform, run.lead.platform),
        caveat=_uncovered(baseline, run, offset + steps, offset + wanted_steps),
    )


def joining_notes(baseline: Baseline, offset: int) -> list[str]:
    note = f"The job resumes after step {offset} of {baseline.path}. Steps have the record's numbers, and the first "
    return [f"{note}{offset} were not checked."] if offset else []


def _explained(found: Sequence[Difference], offset: int, trainers: int) -> Finding:
    first = found[0]
    before, now = (record.platform for record in first.pair)
    if offset and before and now:  # it takes other arguments to resume
        now = replace(now, program=replace(now.program, arguments=""))
    finding = replace(explain.from_records(found, trainers, explain.measure(first)), step=offset + first.step)
    input_differs = first.differs_in(Kind.BATCH)
    explained = explain_change(before, now, finding, input_differs=input_differs)
    if offset and first.step <= _STEPS_THAT_SHOW_A_RESUME:
        why = "It differs right after the resume, so the checkpoint may lack some state."
        advice = (
            "Resume from an earlier checkpoint, or check the resume itself with --guarantee resume. To compare two "
            "programs from this checkpoint, add --revisions OLD_COMMIT or --versus 'OLD COMMAND'."
        )
        return replace(explained, cause="unknown", summary=f"{finding.summary} {why}", advice=advice)
    hints = {
        "If the command resumes, no step of the record has its checkpoint's weights.": not first.step,
        "Data files are not recorded, and may have changed too.": input_differs and explained.cause != "unknown",
        "If the change is meant, accept it with --update.": not offset,
        explained.advice or "": True,
    }
    return replace(explained, advice=" ".join(hint for hint, applies in hints.items() if applies).strip() or None)


def _other_ending(baseline: Baseline, run: Run, steps: int) -> Finding | None:
    """With other arguments, the user may have asked for a shorter or a longer job."""
    before, now, done = baseline.platform, run.lead.platform, min(record.last_step for record in run.trainers)
    if before is None or now is None or before.program.arguments != now.program.arguments:
        return None
    if done < min(run.plan.steps, baseline.last_step):
        what = f"this run ended, but the recorded one went on to step {baseline.last_step}"
    elif done > baseline.last_step and baseline.has_ended:
        what = "the recorded job ended, but this run trained on"
    else:
        return None
    finding = Finding("unknown", f"The bits agree up to step {steps}. Then {what}.", step=steps + 1)
    advice = "Find what ends the loop. If the change is meant, accept it with --update."
    return replace(explain_change(before, now, finding), advice=advice)


def _uncovered(baseline: Baseline, run: Run, reached: int, wanted: int) -> str:
    if reached < baseline.last_step:
        rest = "Raise --steps to compare more." if reached == wanted else "The command ended before that."
        return f"The record goes on to step {baseline.last_step}. {rest}"
    if baseline.is_cut_off:
        return f"The record was cut off after step {reached}, so later steps can still differ."
    if baseline.has_ended and run.lead.exit == "":
        return "That is the whole of the recorded job."
    return f"The record ends at step {reached}, so later steps can still differ."
