"""The replicas guarantee: ranks that should hold the same weights do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..analysis.gaps import gap_in
from ..analysis.replicas import wording
from ..analysis.replicas.divergence import pictures_of_replicas
from ..analysis.replicas.doubts import doubt_about, unranked
from ..analysis.replicas.holders import Basis, LeftOut, Reason
from ..analysis.replicas.laggards import never_updated, skipped_last_step
from ..analysis.replicas.noted import noted_cause, other_settings
from ..analysis.replicas.parting import Comparison, compare
from ..analysis.replicas.shares import find_shares, is_named_by
from ..analysis.replicas.suspect import Cause, Suspect
from ..analysis.replicas.timeline import Timeline, timeline_of
from ..analysis.replicas.traced import Traced, passing_corruption, repeated, traced_cause, untraced_cause
from ..analysis.replicas.writes import Trace
from ..model.errors import FormatError, StoppedError
from ..model.findings import Finding, Report, Verdict
from ..model.plan import Window
from ..model.records import Frame
from ..model.runs import Ending, Run
from ..model.sharing import SETTINGS, Moment, Use
from ..model.wording import as_clause
from ..runs.launch import Launcher, Setup
from ..runs.reading import read_events, read_frames, read_trace
from .locate import trouble_in
from .reports import coverage_of
from .request import Request

_SETUP = Setup(notes_sharing=True)
_STEPS_TO_AWAIT_AVERAGING = 200
_CAVEAT = (
    "Bits that go wrong before the all-reduce reach every rank alike, so replicas cannot show them; the rerun "
    "guarantee can. A later step can still differ: for more, raise --steps."
)


@dataclass(frozen=True)
class _Judged:
    run: Run
    timeline: Timeline
    comparison: Comparison
    left_out: Sequence[LeftOut]


def check_replicas(launcher: Launcher, request: Request) -> Report:
    local = request.local
    run = launcher.launch("run 1", request.steps, launcher.variation(0), setup=_SETUP)
    if run.trainers and gap_in(run) and (finding := _never_updated(run)):
        return _fallen_behind(finding)
    if not run.trainers or unranked(run.trainers):
        return _inconclusive(gap_in(run) or unranked(run.trainers))
    judged = _judge(run, local)
    if _may_average_later(judged):
        judged = _judge_longer(launcher, judged, local)
    report = _different(launcher, judged) if judged.comparison.partings else _without_parting(judged)
    names = [name for replica in judged.timeline.replicas.values() for name in replica.held]
    unused = [
        f"--local {pattern!r} names no tensor." for pattern in local if not any(is_named_by(pattern, n) for n in names)
    ]
    facts = wording.compared_facts(judged.timeline, judged.comparison, judged.left_out)
    return replace(report, steps=judged.timeline.turns, facts=facts, notes=(*report.notes, *unused))


def _timeline(run: Run) -> Timeline:
    return timeline_of({record.rank: read_frames(record.path, Frame.SHARING, Moment) for record in run.trainers})


def _never_updated(run: Run) -> Finding | None:
    stepless = [read_frames(record.path, Frame.SHARING, Moment) for record in run.records if not record.steps]
    return never_updated(_timeline(run), stepless, run.plan.working_directory) if any(stepless) else None


def _fallen_behind(finding: Finding) -> Report:
    summary = f"The replicas differ at step {finding.step}."
    return Report(guarantee="", verdict=Verdict.DIFFERENT, summary=summary, findings=(finding,))


def _judge(run: Run, local: Sequence[str]) -> _Judged:
    timeline = _timeline(run)
    shares, left_out = find_shares(timeline, local)
    return _Judged(run, timeline, compare(timeline, shares), left_out)


def _may_average_later(judged: _Judged) -> bool:
    """Before its first averaging, local SGD looks like a job that has forgotten to synchronise."""
    comparison, run = judged.comparison, judged.run
    is_unsynchronised = bool(comparison.partings) and all(s.basis is Basis.BEGAN_EQUAL for s in comparison.compared)
    goes_on = run.ending is Ending.STOPPED and run.plan.steps < _STEPS_TO_AWAIT_AVERAGING
    return goes_on and (is_unsynchronised or bool(comparison.unaveraged))


def _judge_longer(launcher: Launcher, judged: _Judged, local: Sequence[str]) -> _Judged:
    try:
        launcher.require_budget()
    except StoppedError:
        return judged
    launcher.progress.say("Nothing has synchronised the ranks so far. Running longer, in case they are averaged later.")
    run = launcher.launch("run 2", _STEPS_TO_AWAIT_AVERAGING, launcher.variation(0), setup=_SETUP)
    return judged if gap_in(run) or unranked(run.trainers) else _judge(run, local)


def _inconclusive(gap: Finding | None) -> Report:
    summary = "The replicas could not be compared in full."
    return Report(guarantee="", verdict=Verdict.INCONCLUSIVE, summary=summary, findings=(gap,) if gap else ())


def _without_parting(judged: _Judged) -> Report:
    run, timeline, comparison = judged.run, judged.timeline, judged.comparison
    base = run.plan.working_directory
    if gap := gap_in(run):
        return _inconclusive(gap)
    in_step = {share.ranks for share in comparison.compared if share.held.use is Use.TRAINED}
    has_ended = all(record.exit == "" for record in run.trainers)
    if has_ended and not comparison.averaged_at and (finding := skipped_last_step(timeline, sorted(in_step), base)):
        return _fallen_behind(finding)
    if doubt := doubt_about(comparison, judged.left_out, timeline.framework, base):
        return _inconclusive(doubt)
    tensors = len({(share.name, part) for share, parts in comparison.compared.items() for part in parts})
    return Report(
        guarantee="",
        verdict=Verdict.SAME,
        summary="The ranks hold the same bits of all that they share.",
        coverage=replace(coverage_of([run]), tensors=tensors, provoked=()),
        notes=tuple(_notes(judged)),
        caveat=_CAVEAT,
    )


def _notes(judged: _Judged) -> list[str]:
    trained = [entry for entry in judged.left_out if entry.held.use is Use.TRAINED]
    notes = []
    if names := wording.names_of(trained, Reason.OWN) + wording.names_of(trained, Reason.MAYBE_SHARDS):
        notes.append(
            f"Nothing synchronises {wording.some_names(names)}, so each rank trains its own. If they are meant to be "
            "shared, that is a fault."
        )
    if len(lengths := {len(replica.turns) for replica in judged.timeline.replicas.values()}) > 1:
        notes.append(
            f"The ranks made from {min(lengths)} to {max(lengths)} steps. Each was compared among those that made it."
        )
    return notes


def _different(launcher: Launcher, judged: _Judged) -> Report:
    partings = judged.comparison.partings
    suspect = Suspect(judged.timeline, partings[0])
    cause = noted_cause(suspect) or _cause_from_trace(launcher, suspect)
    finding = wording.finding_of(suspect, partings, cause, judged.run.plan.working_directory)
    summary = wording.headline(suspect, finding.ranks)
    pictures = pictures_of_replicas(suspect, judged.comparison, judged.run.trainers)
    return Report(guarantee="", verdict=Verdict.DIFFERENT, summary=summary, findings=(finding,), pictures=pictures)


def _cause_from_trace(launcher: Launcher, suspect: Suspect) -> Cause:
    """The verdict stands whatever this launch shows."""
    launcher.progress.say(f"different: {suspect.subject} differs. Tracing to find why; Ctrl-C gives the report so far.")
    steps = [suspect.moment(rank).step for rank in suspect.replicas]
    first = 0 if suspect.parting.is_initial or min(steps) <= 2 else min(steps) - 1
    watched = suspect.name, SETTINGS if other_settings(suspect) else suspect.parting.part
    try:
        launcher.require_budget()
        window = Window(first, max(steps), watched, sources=True)
        run = launcher.launch("traced run", max(steps), launcher.variation(0), window, setup=_SETUP)
        if gap := gap_in(run):
            return untraced_cause(suspect, as_clause(gap.summary))
        timeline = _timeline(run)
        if (again := repeated(suspect, timeline)) is None:
            return passing_corruption(suspect) or untraced_cause(suspect, "it did not repeat in a traced launch")
        paths = [next(record.path for record in run.trainers if record.rank == rank) for rank in suspect.pair]
        traced = Traced([Trace(read_trace(path, max(steps))) for path in paths], [read_events(path) for path in paths])
        return traced_cause(again, traced) or untraced_cause(
            again, "code that cannot be traced, such as a compiled kernel, writes it"
        )
    except (StoppedError, FormatError, OSError) as error:
        return untraced_cause(suspect, trouble_in(error))
