"""The world-size guarantee: the run gives the same bits on any number of workers."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..analysis.compare import first_difference
from ..analysis.divergence import RecordedTrainers, divergence_of, with_losses_apart
from ..analysis.gaps import gap_in
from ..analysis.locations import lines_of
from ..analysis.world_size.contrast import Place
from ..analysis.world_size.cure import fix_for, limits_of_cure
from ..analysis.world_size.findings import Parting, findings_of
from ..analysis.world_size.jobs import Job, obstacle
from ..model.errors import FormatError, StoppedError
from ..model.findings import Finding, Fix, Location, Report, Verdict
from ..model.pictures import Pictures
from ..model.plan import Window
from ..model.records import DECISIVE, Frame
from ..model.runs import Run
from ..model.traces import Role
from ..model.wording import count, listed, where_in_words
from ..model.work import Fetch, Work
from ..runs.launch import Launcher, Setup
from ..runs.reading import read_frames, read_trace
from ..runs.sources import with_source
from .arms import Arm, Decided, Incomplete, repeat, start, trace, unrepeated
from .reports import coverage_of
from .request import Request

_CAVEAT = "A later step, another number of ranks or another kind of device can still differ."


def check_world_size(launcher: Launcher, request: Request) -> Report:
    arms = [_arm(request.command, nproc) for nproc in request.nproc]
    jobs: list[Job] = []
    try:
        for number, arm in enumerate(arms):
            jobs.append(_job(start(launcher, arm, request.steps, number)))
            if gap := next(filter(None, (obstacle(other, jobs[-1]) for other in jobs[:-1])), None):
                raise Incomplete(gap)
            if number and (_parting(jobs[0], jobs[-1]) or _steps(jobs[0]) != _steps(jobs[-1])):
                report = _different(launcher, request, [arms[0], arm], [jobs[0], jobs[-1]])
                return replace(report, notes=(*_of_other_sizes(jobs, arms), *report.notes))
        for arm in arms if request.runs > 2 else ():
            if (rerun := repeat(launcher, arm, request.runs)).verdict is not Verdict.SAME:
                return rerun
    except Decided as decided:
        return decided.report
    return _same(jobs)


def _arm(command: Sequence[str], nproc: int) -> Arm:
    words = [word.replace("{nproc}", str(nproc)) for word in command]
    variables = {} if words != list(command) else {"PET_NPROC_PER_NODE": str(nproc)}  # torchrun's own variable
    return Arm(count(nproc, "worker"), f"nproc-{nproc}", Setup(words, variables=variables, notes_work=True))


def _job(run: Run) -> Job:
    works: dict[int, dict[int, Work]] = defaultdict(dict)
    for record in run.trainers:
        for work in read_frames(record.path, Frame.WORK, Work):
            works[work.step][record.rank] = work
    fetches = [fetch for record in run.records for fetch in read_frames(record.path, Frame.FETCH, Fetch)]
    return Job(run, dict(works), fetches)


def _steps(job: Job) -> int:
    return max(job.values)


def _parting(first: Job, second: Job) -> Parting | None:
    difference = first_difference((first.record(second), second.record(first)))
    return None if difference is None else Parting(first, second, difference)


def _same(jobs: Sequence[Job]) -> Report:
    steps = _steps(jobs[0])
    kinds = [slot.kind for slot in jobs[0].values[steps] if slot.kind in DECISIVE]
    loss = "each microbatch's loss, " * all(job.lead(steps).is_invariant for job in jobs)
    sizes = listed([str(job.ranks) for job in jobs], 12)
    coverage = coverage_of([job.run for job in jobs])
    compared = (
        f"{count(len(kinds), 'tensor')} a step, on every rank: {loss}gradients, weights, buffers, optimizer state"
    )
    return Report(
        guarantee="",
        verdict=Verdict.SAME,
        summary=f"{sizes} ranks gave the same bits.",
        steps=steps,
        coverage=replace(coverage, ranks=max(job.ranks for job in jobs), tensors=len(kinds)),
        facts=(("compared", compared), ("varied", ", ".join(("the number of ranks", *coverage.provoked)))),
        caveat=_CAVEAT,
    )


def _of_other_sizes(jobs: Sequence[Job], arms: Sequence[Arm]) -> list[str]:
    notes = [f"{listed([str(job.ranks) for job in jobs[:-1]], 12)} ranks agreed."] if len(jobs) > 2 else []
    if untried := [arm.name for arm in arms[len(jobs) :]]:
        notes.append(f"It was not run with {listed(untried)}.")
    return notes


def _different(launcher: Launcher, request: Request, arms: Sequence[Arm], jobs: Sequence[Job]) -> Report:
    parting, steps = _parting(*jobs), min(map(_steps, jobs))
    where = f"differ {where_in_words(parting.step)}" if parting else "end at different steps"
    summary = f"{jobs[0].ranks} and {jobs[1].ranks} ranks {where}."
    pictures = _pictures(parting) if parting else Pictures()
    report = Report(guarantee="", verdict=Verdict.DIFFERENT, summary=summary, steps=steps, pictures=pictures)
    launcher.progress.say(f"different: {summary} Running again to find why; Ctrl-C gives the report so far.")
    for arm in arms:
        rerun = repeat(launcher, arm, request.runs)
        if rerun.verdict is Verdict.DIFFERENT:
            return rerun
        if rerun.verdict is Verdict.INCONCLUSIVE:
            found = findings_of(parting) if parting else [_of_lengths(jobs)]
            return replace(
                report, findings=(unrepeated(found[0], rerun), *(replace(f, cause="unknown") for f in found[1:]))
            )
    if parting is None:
        return replace(report, findings=(_of_lengths(jobs),))
    findings, notes, rest = _without_threads(launcher, arms, parting)
    if rest is not None:
        base = rest.first.run.plan.working_directory
        for finding in findings_of(rest):
            finding = _with_draw(launcher, arms[0], rest, finding)
            findings.append(replace(finding, fix=fix_for(finding.cause, rest, lambda place: _source(place, base))))
        notes += limits_of_cure(rest) if any(finding.fix and finding.fix.change for finding in findings) else []
    return replace(report, findings=tuple(findings), notes=tuple(notes))


def _pictures(parting: Parting) -> Pictures:
    first, second = parting.first, parting.second
    trainers = RecordedTrainers((first.record(second), second.record(first)), 0)
    divergence = divergence_of([trainers], parting.step, (first.name, second.name))
    return Pictures(with_losses_apart(divergence, _mean_losses(first), _mean_losses(second)))


def _mean_losses(job: Job) -> dict[int, float]:
    losses: dict[int, list[float]] = defaultdict(list)
    for step in (step for record in job.run.trainers for step in record.steps):
        losses[step.number].append(step.loss)
    return {number: sum(of_ranks) / len(of_ranks) for number, of_ranks in losses.items()}


def _of_lengths(jobs: Sequence[Job]) -> Finding:
    short = min(jobs, key=_steps)
    summary = f"The bits agree up to step {_steps(short)}. Then the job with {short.name} ended, and the other went on."
    return Finding("unknown", summary, _steps(short) + 1, advice="Count steps, not a rank's batches, to end the loop.")


def _without_threads(
    launcher: Launcher, arms: Sequence[Arm], parting: Parting
) -> tuple[list[Finding], list[str], Parting | None]:
    """torchrun gives one worker all cores, and several one thread each. Take that away, and see what is left."""
    jobs = [parting.first, parting.second]
    if jobs[0].threads == jobs[1].threads and parting.step and not parting.lead.is_invariant:
        return [], [], parting
    pinned = list(jobs)
    try:
        for number, arm in enumerate(arms):
            if jobs[number].threads != {1} or jobs[0].threads == jobs[1].threads:
                alone = replace(arm, folder=f"{arm.folder}-one-thread", runs=[])
                pinned[number] = _job(start(launcher, alone, arm.run.plan.steps, number, ["one-thread"]))
    except Incomplete as incomplete:
        return [], [f"The thread count could not be ruled out. {incomplete.report.findings[0].summary}"], parting
    changed = [job for job, other in zip(jobs, pinned, strict=True) if _parting(job, other)]
    rest = _parting(*pinned)
    if not changed or (rest and jobs[0].threads == jobs[1].threads and rest.step <= parting.step):
        return [], [], parting
    counts = [max(job.threads) for job in jobs]
    summary = f"The thread count changes the bits: torch has {parting.each(count(counts[0], 'thread'), counts[1])}."
    if counts[0] == counts[1]:
        summary = "The thread count changes the bits of what is computed before the script sets it, or outside torch."
    outcome = f"{jobs[0].ranks} and {jobs[1].ranks} ranks agree" if rest is None else "what follows is left"
    fix = Fix(f"With --pin one-thread, {outcome}.", ("one-thread",), proved=rest is None)
    advice = "Set OMP_NUM_THREADS to one value for all world sizes. torchrun sets it to 1 only for several workers."
    return [Finding("threads", summary, parting.step, fix=fix, advice=advice)], [], rest


def _with_draw(launcher: Launcher, arm: Arm, parting: Parting, finding: Finding) -> Finding:
    """A trace of one step shows the op and the line that draw. The finding stands without it."""
    if finding.cause == "rng-torch" and parting.contrast.generators["torch"] is Place.MODEL:
        with contextlib.suppress(StoppedError, FormatError, OSError):
            launcher.require_budget()
            run = trace(launcher, arm, Window(parting.step, parting.step, optimizer=False), arm.run.plan.variation)
            for op in () if gap_in(run) else read_trace(run.lead.path, parting.step):
                if op.operator.role is Role.RANDOM and op.site.module and not op.site.backward:
                    places = lines_of(op, run.plan.working_directory, "the first draw") or finding.locations
                    return replace(finding, op=op.operator.name, module=op.site.module, locations=tuple(places[:2]))
    return finding


def _source(place: Location, base: str) -> str:
    return dict(with_source(place, base).source).get(place.line, "").strip()
