"""One report of all the candidates, with a ranking of those that pass."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable, Iterator, Sequence

from ...model.errors import UsageError
from ...model.findings import Finding, Report, Verdict
from ...model.kernels import Candidate, Interval
from ...model.wording import count, listed
from .request import Request
from .running import Limits, nursery
from .verdict import Judged, judged_from
from .wording import answer_rows, passed_rows, ranking_row


def judge_kernels(requests: Sequence[Request], limits: Limits, say: Callable[[str], None]) -> Report:
    judged = []
    with contextlib.suppress(KeyboardInterrupt), _interruptible(), nursery(len(requests)) as processes:
        for number, request in enumerate(requests, 1):
            say(f"judging {request.name}" + f" ({number} of {len(requests)})" * (len(requests) > 1))
            try:
                judged.append(judged_from(request, processes.judge(request, limits), limits))
            except UsageError as error:  # one bad file must not cost a search the others' verdicts
                if len(requests) == 1:
                    raise
                judged.append(_unjudged(request, "user-code", f"It could not be judged: {str(error).rstrip('.')}."))
    judged += [_unjudged(request, "cancelled", "The judging was interrupted.") for request in requests[len(judged) :]]
    return _report_of_one(judged[0], requests[0]) if len(judged) == 1 else _report_of_several(judged, requests)


def _unjudged(request: Request, cause: str, summary: str) -> Judged:
    return Judged(Candidate(request.name, Verdict.INCONCLUSIVE.value), (Finding(cause, summary),))


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A scheduler's signal, like Ctrl-C, ends the processes and leaves the verdicts so far."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _report_of_one(judged: Judged, request: Request) -> Report:
    candidate, verdict = judged.candidate, Verdict(judged.candidate.verdict)
    passed = [answer.question for answer in candidate.answers if answer.passed and answer.direction == "forward"]
    failed = [finding.fault.question for finding in judged.findings if finding.fault]
    if verdict is Verdict.HEALTHY:
        summary = f"is {listed([question for question in ('deterministic', 'right', 'honest') if question in passed])}"
    elif verdict is Verdict.FAULTY:
        summary = f"is not {failed[0]}" if failed[0] else "does not run through"
    else:
        summary = "could not be judged"
    findings, rows = judged.findings, answer_rows(candidate)
    if verdict is Verdict.FAULTY:  # what it did pass says where not to look
        shown = passed_rows(candidate)
        findings = (*findings[:-1], dataclasses.replace(findings[-1], facts=(*findings[-1].facts, *shown)))
    timed = [timing for timing in candidate.timings if timing.speedup]
    caveat = f"Intervals are for {timed[0].confidence:.0%} confidence, from {timed[0].rounds} rounds." if timed else ""
    caveat += " To time torch.compile too, give --compile." * bool(timed and not request.compile)
    return Report(
        guarantee=None,
        verdict=verdict,
        summary=f"{candidate.name} {summary}.",
        launches=1,
        findings=findings,
        notes=judged.notes,
        facts=rows,
        caveat=caveat or None,
        candidates=(dataclasses.replace(candidate, rank=1 if verdict is Verdict.HEALTHY else None),),
    )


def _report_of_several(judged: list[Judged], requests: Sequence[Request]) -> Report:
    candidates = [one.candidate for one in judged]
    ranked = _ranked([candidate for candidate in candidates if candidate.verdict == Verdict.HEALTHY])
    others = [candidate for candidate in candidates if candidate.verdict != Verdict.HEALTHY]
    verdicts = {candidate.verdict for candidate in candidates}
    verdict = next(v for v in (Verdict.FAULTY, Verdict.INCONCLUSIVE, Verdict.HEALTHY) if v.value in verdicts)
    ranks = [candidate.rank for candidate in ranked]
    rows = [ranking_row(candidate, bool(candidate.rank) and ranks.count(candidate.rank) > 1) for candidate in ranked]
    best = f" The fastest of them is {ranked[0].name}." if len(ranked) > 1 and ranks.count(1) == 1 else ""
    has_own_problems = len({os.path.realpath(request.problem or request.file) for request in requests}) > 1
    caveats = [
        "Candidates whose intervals overlap share a rank." * any(rank and ranks.count(rank) > 1 for rank in ranks),
        "Each file is measured against its own reference; for a shared one, give --problem."
        * (has_own_problems and len(ranked) > 1),
    ]
    told: dict[str, list[str]] = {}
    for one in judged:
        for note in one.notes:
            told.setdefault(note, []).append(one.candidate.name)
    return Report(
        guarantee=None,
        verdict=verdict,
        summary=f"{len(ranked)} of {count(len(judged), 'candidate')} pass{'es' * (len(ranked) == 1)}.{best}",
        launches=len(judged),
        findings=tuple(
            dataclasses.replace(finding, summary=f"{one.candidate.name}: {finding.summary}")
            for one in sorted(judged, key=lambda one: one.candidate.verdict)
            for finding in one.findings
        ),
        notes=tuple(note if len(names) == len(judged) else f"{listed(names)}: {note}" for note, names in told.items()),
        facts=tuple(rows),
        caveat=" ".join(filter(None, caveats)) or None,
        candidates=(*ranked, *others),
    )


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """By their speed against the reference, which cancels what the machine did meanwhile; without one, by time."""
    timed = [candidate for candidate in candidates if candidate.timings]
    are_relative = all(candidate.timings[0].speedup for candidate in timed)

    def speed(candidate: Candidate) -> Interval:
        timing = candidate.timings[0]
        if are_relative and timing.speedup:
            return timing.speedup
        return Interval(1 / timing.seconds.median, 1 / timing.seconds.high, 1 / timing.seconds.low)

    ranked: list[Candidate] = []
    leader, rank = None, 0
    for place, candidate in enumerate(sorted(timed, key=lambda candidate: -speed(candidate).median), 1):
        if leader is None or speed(candidate).high < leader.low:
            leader, rank = speed(candidate), place
        ranked.append(dataclasses.replace(candidate, rank=rank))
    return ranked + [candidate for candidate in candidates if not candidate.timings]
