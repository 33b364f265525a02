"""A candidate's faults, answers and timings as rows of a report."""

from __future__ import annotations

import dataclasses
import os

from ...analysis.locations import relative_to
from ...model.findings import Finding, Location
from ...model.kernels import BACKWARD, FORWARD, QUESTIONS, Answer, Candidate, Interval, Timing
from ...model.wording import listed
from ...runs.sources import with_source

Rows = tuple[tuple[str, str], ...]
_WORDS = {True: "yes: ", False: "no: ", None: "not judged: "}


def short_time(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("s", 1), ("ms", 1e-3)) if seconds >= size), ("µs", 1e-6))
    return f"{seconds / size:.3g} {unit}" if seconds / size < 999.5 else f"{seconds / size:.0f} {unit}"


def speedup(interval: Interval) -> str:
    digits = 2 if interval.median >= 0.1 else 3 if interval.median >= 0.01 else 5
    return f"{interval.median:.{digits}f}x ({interval.low:.{digits}f} to {interval.high:.{digits}f})"


def timing_answer(timing: Timing) -> Answer:
    parts = [short_time(timing.seconds.median) + " with the forward pass" * (timing.direction == BACKWARD)]
    if timing.speedup:
        parts.append(f"{speedup(timing.speedup)} as fast as the reference")
    if timing.speedup_over_compiled:
        parts.append(f"{speedup(timing.speedup_over_compiled)} as fast as torch.compile")
    if (roof := timing.roofline) and roof.share is not None:
        parts.append(f"{roof.share:.{0 if roof.share >= 0.095 else 1}%} of the {roof.bound} roofline")
    ratio = timing.speedup
    passed = None if ratio is None or ratio.low <= 1 <= ratio.high else ratio.low > 1
    return Answer("fast", timing.direction, passed, ", ".join(parts), binding=False)


def answer_rows(candidate: Candidate) -> Rows:
    rows = []
    for direction in (FORWARD, BACKWARD):
        answers = {answer.question: answer for answer in candidate.answers if answer.direction == direction}
        for answer in (answers[question] for question in QUESTIONS if question in answers):
            text = ("" if answer.question == "fast" else _WORDS[answer.passed]) + answer.summary
            is_all = direction == BACKWARD and len(answers) == 1 and answer.passed is None
            label = answer.question if direction == FORWARD else "backward" + f", {answer.question}" * (not is_all)
            rows.append((label, text))
    return (*rows, *([("on", candidate.platform)] if candidate.platform else []))


def passed_rows(candidate: Candidate) -> Rows:
    """Of a faulty one, to say where not to look."""
    parts = []
    for direction in (FORWARD, BACKWARD):
        answers = [answer for answer in candidate.answers if answer.direction == direction and answer.passed]
        if questions := [answer.question for answer in answers if answer.question != "fast"]:
            parts.append(f"the {direction} pass is {listed(questions)}")
    timed = [("time", timing_answer(timing).summary) for timing in candidate.timings[-1:]]
    return (*([("passed", "; ".join(parts))] if parts else []), *timed)


def fault_rows(finding: Finding) -> Rows:
    fault = finding.fault
    if fault is None:
        return ()
    rows = [("reason", fault.reason + (" (backward)" if fault.direction == BACKWARD else ""))]
    if given := fault.input:
        rows.append(("input", ": ".join(filter(None, [given.summary, ", ".join(given.arguments)]))))
    if worst := fault.mismatch:
        place = f"{worst.result} at {list(worst.index)}" if worst.index else worst.result
        is_repeat = fault.question in ("deterministic", "invariant") or fault.reason == "unfinished"
        values = f"is {worst.got}" + (
            "" if fault.reason == "unwritten" else f", {'against' if is_repeat else 'and should be'} {worst.expected}"
        )
        rows.append(("size", f"{worst.elements:,} of {worst.elements_compared:,} elements; {place} {values}"))
    return tuple(rows)


def ranking_row(candidate: Candidate, is_tied: bool) -> tuple[str, str]:
    timed = [timing_answer(timing).summary for timing in candidate.timings[:1]] or ["not timed"]
    return f"{candidate.rank or '-'}{'=' * is_tied}", f"{candidate.name}: {timed[0]}"


def presented(finding: Finding, name: str, home: tuple[str, int] | None) -> Finding:
    """With its rows, and the user's source. `home` is where the kernel is defined."""
    base, locations = os.getcwd(), finding.locations
    if not locations and home and finding.fault:
        locations = (Location(*home, "the kernel"),)
    return dataclasses.replace(
        finding,
        locations=tuple(
            with_source(dataclasses.replace(at, file=relative_to(at.file, base)), base) for at in locations
        ),
        facts=fault_rows(finding),
        fault=finding.fault and dataclasses.replace(finding.fault, candidate=name),
    )
