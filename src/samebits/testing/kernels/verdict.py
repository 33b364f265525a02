"""The verdict on one candidate, from what its process said and how it ended."""

from __future__ import annotations

from dataclasses import dataclass

from ...model.errors import UsageError
from ...model.findings import Finding, Verdict
from ...model.kernels import Answer, Candidate
from ...model.wording import as_clause
from .endings import is_fault, of_death, of_error
from .request import Request
from .running import Ending, Limits
from .wording import presented, timing_answer

_SUSPECT = (
    "Its time is suspect: it is less than half of what this machine needs for the reference's {}. "
    "Make sure that the shortcut is a fair one."
)


@dataclass(frozen=True)
class Judged:
    candidate: Candidate
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()


def judged_from(request: Request, ending: Ending, limits: Limits) -> Judged:
    events = ending.account.events
    if misuse := next((event.misuse for event in events if event.misuse), None):
        raise UsageError(misuse)
    findings = [event.finding for event in events if event.finding]
    notes = list(dict.fromkeys(event.note for event in events if event.note))
    error = next((event.error for event in events if event.error), None)
    if error or not any(event.done for event in events):
        is_optional = any(event.judged for event in events) and set(request.require) <= {"backward"}
        mishap = of_error(error, request) if error else of_death(ending, limits)
        if not is_optional:
            findings.append(mishap)
        else:
            given = (error or ending.account.activity).input
            where = f" ({given.summary})" if given else ""
            notes.append(f"Beyond what its problem asks{where}, {as_clause(mishap.summary)}. No more was tried.")
    findings = findings or [Finding("unknown", event.doubt) for event in events if event.doubt]
    answers = {(event.answer.question, event.answer.direction): event.answer for event in events if event.answer}
    for answer in answers.values():
        if answer.binding and answer.passed is None and not findings:
            findings.append(Finding("unknown", f"Whether it is {answer.question} is not known: {answer.summary}."))
    for finding in reversed(findings):
        if (fault := finding.fault) and fault.question and fault.question != "invariant":
            answers[fault.question, fault.direction] = Answer(
                fault.question, fault.direction, False, as_clause(finding.summary)
            )
    timings = tuple(event.timing for event in events if event.timing)
    for timing in timings:
        answers["fast", timing.direction] = timing_answer(timing)
        if timing.roofline and timing.roofline.suspect:
            notes.append(_SUSPECT.format("arithmetic" if timing.roofline.bound == "compute" else "bytes"))
    verdict = Verdict.FAULTY if any(map(is_fault, findings)) else Verdict.INCONCLUSIVE if findings else Verdict.HEALTHY
    candidate = Candidate(
        request.name,
        verdict.value,
        answers=tuple(answers.values()),
        trials=tuple(event.trial for event in events if event.trial),
        timings=timings,
        weak_problem=any(event.weak_problem for event in events),
        platform=next((event.platform for event in events if event.platform), None),
        seconds=round(ending.seconds, 2),
    )
    home = next((event.candidate_line for event in events if event.candidate_line), None)
    findings.sort(key=lambda finding: not is_fault(finding))
    return Judged(
        candidate, tuple(presented(finding, request.name, home) for finding in findings), tuple(dict.fromkeys(notes))
    )
