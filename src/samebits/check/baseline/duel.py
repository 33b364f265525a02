"""After two arms have differed: make sure that each repeats itself, and trace them to where they part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...analysis import explain
from ...analysis.compare import Difference, differences, pair_trainers
from ...analysis.divergence import pictures_of_runs
from ...analysis.figures import drift
from ...analysis.gaps import gap_in, unordered_jobs
from ...model.errors import FormatError, StoppedError
from ...model.findings import Finding, Report, Verdict
from ...model.runs import Run
from ...model.wording import as_clause
from ...runs.launch import Launcher
from ...runs.reading import read_late_weights
from ..arms import RUNS_IN_DOUBT, Arm, Decided, Incomplete, repeat, trace, unrepeated, with_own_sources
from ..locate import NotLocated, window_around
from ..reports import report_of


@dataclass(frozen=True)
class Duel:
    first: Arm
    second: Arm
    locate: Callable[[Sequence[Difference]], Finding]  # from the differences between their traced runs
    name_cause: Callable[[Finding], Finding]

    @property
    def found(self) -> list[Difference]:
        return differences(self.first.run.trainers, self.second.run.trainers, edited=True)

    @property
    def step(self) -> int | None:
        """The first that differs, or that only one of the arms made."""
        if found := self.found:
            return found[0].step
        pairs = pair_trainers(self.first.run.trainers, self.second.run.trainers)
        return min((min(a.last_step, b.last_step) + 1 for a, b in pairs if a.last_step != b.last_step), default=None)


def settle(launcher: Launcher, duel: Duel, summary: str, fewest_runs: int, offset: int = 0) -> Report:
    """A traced run that agrees with its arm's first also shows that the arm repeats, so this takes two launches."""
    arms, found = (duel.first, duel.second), duel.found
    if gap := unordered_jobs(duel.first.run, duel.second.run):
        raise Incomplete(gap)
    launcher.progress.say(f"different: {summary} Tracing to find where; Ctrl-C gives the report so far.")
    traced, trouble = _trace_both(launcher, arms, found[0]) if found else ([], "")
    doubt = None
    for number, arm in enumerate(arms):
        has_strayed = bool(traced and differences(arm.run.trainers, traced[number].trainers))
        if has_strayed or not traced or fewest_runs > 2:
            rerun = repeat(launcher, arm, max(fewest_runs, RUNS_IN_DOUBT * has_strayed))
            if rerun.verdict is Verdict.DIFFERENT:
                raise Decided(rerun)
            doubt = rerun if rerun.verdict is Verdict.INCONCLUSIVE else doubt
    finding = _located(duel, traced, trouble) if found else _ending(duel)
    finding = unrepeated(finding, doubt) if doubt else duel.name_cause(finding)
    for arm in arms:
        finding = with_own_sources(finding, arm)
    report = report_of(Verdict.DIFFERENT, summary, [arm.run for arm in arms], finding)
    late = [read_late_weights(record.path) for record in found[0].pair] if found else []
    trainers, names = [arm.run.trainers for arm in arms], (duel.first.name, duel.second.name)
    pictures = pictures_of_runs(trainers[0], trainers[1], found, names, edited=True, offset=offset)
    return replace(report, drift=drift(found[0].pair, late) if found else None, pictures=pictures)


def _trace_both(launcher: Launcher, arms: Sequence[Arm], difference: Difference) -> tuple[list[Run], str]:
    """Both traced runs, or else why not. They share a hash seed, which therefore cannot be what parts them."""
    window = replace(window_around(difference, max(difference.step, 1)), sources=False)
    variation = launcher.variation(2)
    runs: list[Run] = []
    for arm in arms:
        try:
            launcher.require_budget(1 if runs else 2)
        except StoppedError as error:
            return [], str(error)
        runs.append(trace(launcher, arm, window, variation))
        if gap := gap_in(runs[-1]):
            return [], as_clause(gap.summary)
    return runs, ""


def _located(duel: Duel, traced: Sequence[Run], trouble: str) -> Finding:
    found = duel.found
    if traced:
        in_traces = differences(traced[0].trainers, traced[1].trainers, edited=True)
        try:
            if not in_traces or in_traces[0].step != found[0].step:
                raise NotLocated("the traced runs did not part at this step")
            return duel.locate(in_traces)
        except (NotLocated, FormatError) as error:
            trouble = str(error)
    finding = explain.unlocated(found, len(duel.first.run.trainers), explain.measure(found[0]), trouble)
    return replace(finding, advice=None)


def _ending(duel: Duel) -> Finding:
    shorter, longer = sorted((duel.first, duel.second), key=lambda arm: sum(r.last_step for r in arm.run.trainers))
    summary = f"The bits agree as far as both go. Then {shorter.name} ends, and {longer.name} trains on."
    return Finding("unknown", summary, duel.step, advice="Compare what ends the two loops.")
