"""The rerun guarantee: the same command, run again, gives the same bits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..analysis.compare import differences, pair_trainers, steps_compared, thread_counts_differ
from ..analysis.divergence import pictures_of_runs
from ..analysis.figures import drift
from ..analysis.gaps import gap_in, unordered_jobs
from ..model.errors import StoppedError
from ..model.findings import Finding, Report, Verdict
from ..model.runs import Run
from ..model.wording import where_in_words
from ..runs.launch import Launcher
from ..runs.reading import read_late_weights
from .cause import explain_difference
from .reports import inconclusive, report_of

_FURTHER_RUNS = 6  # when runs that agree may have done so by luck
_NO_COMMON_STEP = Finding("unknown", "Other tasks of a thread pool trained in each run.", advice="Raise --steps.")


def check_rerun(launcher: Launcher, steps: int, run_count: int, runs: list[Run] | None = None) -> Report:
    """Goes on from the `runs` that have been made already, and adds its own to them."""
    runs = [] if runs is None else runs
    notes: list[str] = []
    while len(runs) < run_count + _FURTHER_RUNS * bool(notes):
        number = len(runs)
        try:
            launcher.require_budget()
        except StoppedError as error:
            return inconclusive(
                Finding(launcher.cause_of_stop, f"Run {number + 1} was not made, because {error}."), runs
            )
        run = launcher.launch(f"run {number + 1}", steps, launcher.variation(number))
        runs.append(run)
        if number and (found := differences(runs[0].trainers, run.trainers)):
            where = where_in_words(found[0].step)
            return explained_difference(launcher, f"Runs 1 and {number + 1} differ {where}.", runs, run_count)
        if gap := gap_in(run) or _unequal_trainers(runs[0], run):
            return inconclusive(gap, runs)
        if lengths := _unequal_lengths(runs[0], run):
            return explained_difference(
                launcher, f"Runs 1 and {number + 1} end at different steps.", runs, run_count, lengths
            )
        if thread_counts_differ(runs[0].trainers, run.trainers):
            notes = [f"The thread count varies between runs, which can change bits, so {_FURTHER_RUNS} more were made."]
    return report_of(Verdict.SAME, f"{len(runs)} runs gave the same bits.", runs, notes=notes)


def explained_difference(
    launcher: Launcher, summary: str, runs: Sequence[Run], run_count: int, ending: Finding | None = None
) -> Report:
    """The report on runs of which the first and the last differ."""
    if gap := unordered_jobs(runs[0], runs[-1]):
        return inconclusive(gap, runs)
    launcher.progress.say(f"different: {summary} Tracing to find where; Ctrl-C gives the report so far.")
    explanation = explain_difference(launcher, runs, run_count, ending)
    report = report_of(Verdict.DIFFERENT, summary, runs, notes=explanation.notes)
    found = differences(runs[0].trainers, runs[-1].trainers)
    return replace(
        report,
        findings=explanation.findings,
        experiments=explanation.experiments,
        drift=drift(found[0].pair, [read_late_weights(record.path) for record in found[0].pair]) if found else None,
        pictures=pictures_of_runs(runs[0].trainers, runs[-1].trainers, found, (runs[0].name, runs[-1].name)),
    )


def _unequal_trainers(first: Run, second: Run) -> Finding | None:
    if Counter(record.rank for record in first.trainers) == Counter(record.rank for record in second.trainers):
        return None if steps_compared(first.trainers, second.trainers) else _NO_COMMON_STEP
    summary = f"{len(first.trainers)} processes trained in {first.name}, but {len(second.trainers)} in {second.name}."
    return Finding("unknown", summary, advice="Check the command that starts one training job by itself.")


def _unequal_lengths(first: Run, second: Run) -> Finding | None:
    """Both runs ended well, so the shorter one ended with other weights."""
    for ours, theirs in pair_trainers(first.trainers, second.trainers):
        if ours.last_step != theirs.last_step:
            done = min(ours.last_step, theirs.last_step)
            summary = f"The bits agree up to step {done}. Then one run ended, and the other trained on."
            advice = "Find what ends the loop. Look for a time budget, or an evaluation that varies."
            return Finding("unknown", summary, step=done + 1, advice=advice)
    return None
