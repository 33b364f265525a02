"""Reads what samebits itself has left: a record, the events of a watch, a report."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from ..model.errors import FormatError
from ..model.findings import EVENTS_FORMAT, Finding, Verdict
from ..model.numbers import is_time
from ..model.wording import count, printable, ranks_in_words
from ..runs.recording import open_recording
from ..runs.reports import parse_report
from ..runs.streams import Stream
from .catalogue import Catalogue
from .evidence import Evidence, Failure, cite
from .jobs.errors import signature_of_error

MAX_REPORT_BYTES = 16 << 20
_MOST_LINE_BYTES, _MOST_INCIDENTS = 1 << 20, 10_000
_SYMPTOMS = ("hang", "crash", "killed", "unknown", "gpu-fault", "link-fault", "corruption")
_SAYS_NOTHING = re.compile(
    r"exited|raised (?:Runtime|Dist\w*|Accelerator|OS|Parallel|Checkpoint|Connection\w*|BrokenPipe)Error"
)
_EVENT = re.compile(rb'\s*\{"format": ?\d+, ?"event": ?"')
_REPORT = re.compile(rb'\s*\{\s*"format": ?\d+,\s*"guarantee":')


def is_events(head: bytes) -> bool:
    return _EVENT.match(head) is not None


def is_report(head: bytes) -> bool:
    return _REPORT.match(head) is not None


def failure_of(finding: Finding) -> Failure:
    """An incident of a watch, to be joined with what its node has logged."""
    who = ranks_in_words(finding.ranks) if finding.ranks else "the job"
    happened = f"{who} {'hung' if finding.cause == 'hang' else 'failed'}"
    is_symptom = finding.cause in _SYMPTOMS or "CUDA error" in finding.summary
    hosts = frozenset([finding.node] if finding.node else ())
    return Failure(
        finding, happened, is_symptom, time=finding.time, waited=900 * (finding.cause == "hang"), hosts=hosts
    )


def read_events(pieces: Iterable[bytes], name: str, evidence: Evidence) -> None:
    number, held, found, last = 0, b"", list[Finding](), dict[str, object]()
    for piece in pieces:
        *rows, held = (held[:_MOST_LINE_BYTES] + piece).split(b"\n")
        for number, row in enumerate(rows, number + 1):  # noqa: B020
            last = _take_event(row, name, number, found) or last
    last = _take_event(held, name, number + 1, found) or last
    incidents = [finding for finding in found if finding.action != "suspected"]
    if last.get("event") == "suspicion" and found:
        incidents.append(replace(found[-1], action="restart"))
    evidence.failures += map(failure_of, incidents)
    if last.get("event") != "end":
        evidence.gaps.append(f"The events in {name} have no end: the job still runs, or its watch was killed.")


def _take_event(row: bytes, name: str, number: int, found: list[Finding]) -> dict[str, object] | None:
    try:
        event = json.loads(row)
        if event["format"] > EVENTS_FORMAT:
            raise FormatError(f"{name} was written by a newer samebits; upgrade to read it")
        if event["event"] in ("incident", "suspicion"):
            finding = msgspec.convert(event, Finding)
            finding = finding if is_time(finding.time or 0) else replace(finding, time=None)
            cited = cite(name, number, f"{event['event']}: {finding.summary}")
            action = "suspected" if event["event"] == "suspicion" else finding.action
            found.append(replace(finding, locations=(*finding.locations, cited), action=action))
            del found[:-_MOST_INCIDENTS]
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError, msgspec.ValidationError):
        return None  # a line that is cut off
    return dict(event)


def read_report(data: bytes, name: str, evidence: Evidence) -> None:
    try:
        report = parse_report(data, name)
    except ValueError as error:
        raise FormatError(f"{name} is a report that is cut off or damaged: {error}") from None
    if report.job is None or report.verdict is Verdict.INCONCLUSIVE:
        evidence.gaps.append(f"{name} is a report that says nothing of how a watched job ended.")
        return
    for finding in report.findings:
        evidence.failures.append(
            failure_of(replace(finding, locations=(*finding.locations, cite(name, 0, finding.summary))))
        )


def read_record(path: str, name: str, catalogue: Catalogue, evidence: Evidence) -> None:
    with open_recording(path) as recording:
        streams = list({stream.record.rank: stream for stream in (*recording.streams, *recording.resumed)}.values())
        evidence.notes += [note.replace(path, name) for note in recording.notes]
        if not streams:
            evidence.gaps.append(f"{name} is a record without a step.")
        elif finding := _ending(streams, name, catalogue) or _bad_loss(streams, name):
            evidence.failures.append(failure_of(finding))
        elif any(stream.is_cut_off for stream in streams):
            reached = min(stream.last_step for stream in streams)
            evidence.gaps.append(
                f"{name} has no end after {count(reached, 'step')}: the job still runs, or was killed."
            )


def _ending(streams: list[Stream], name: str, catalogue: Catalogue) -> Finding | None:
    """A record has only the type of an error, and a RuntimeError may be a mere complaint about a peer."""
    errors = {s.record.rank: s.record.exit for s in streams if s.record.exit and not s.is_stopped}
    if not errors:
        return None
    telling = [rank for rank, text in errors.items() if not _SAYS_NOTHING.match(text)]
    first, step = min(telling or errors), min(stream.last_step for stream in streams) + 1
    alike = tuple(sorted(rank for rank, text in errors.items() if text == errors[first]))
    summary = printable(f"{ranks_in_words(alike).capitalize()} {errors[first][:200]}.")
    cited = (cite(name, 0, f"rank {first} {errors[first]}"),)
    finding = Finding("unknown", summary, step, locations=cited, advice="Add the job's log, which has the whole error.")
    signature = signature_of_error(f"{errors[first].removeprefix('raised ')}: ", catalogue)
    if telling and signature.role in ("fault", "outside"):
        return replace(finding, cause=signature.cause, ranks=alike, action=signature.what_to_do)
    silent = tuple(stream.record.rank for stream in streams if stream.record.exit is None)
    if len(silent) == 1 and len(errors) > 1:  # a launcher ends survivors without a word too, but seldom just one
        finding = replace(finding, summary=f"Rank {silent[0]} ended without a word. {summary}", ranks=silent)
    return replace(finding, action="restart")


def _bad_loss(streams: list[Stream], name: str) -> Finding | None:
    """Only a loss that has been finite, since NaN also stands for none."""
    for stream in streams:
        if stream.last_step > 1 and math.isfinite(stream.step(max(stream.first_step, 1)).loss):
            steps = range(stream.last_step, max(stream.first_step, 1) - 1, -1)
            good = next(number for number in steps if math.isfinite(stream.step(number).loss))
            if good < stream.last_step:
                cited = (cite(name, 0, f"rank {stream.record.rank} has the loss {stream.step(good + 1).loss}"),)
                summary = f"The loss was not finite from step {good + 1} to the end."
                advice = "`samebits watch --replay` tells the data or the code from the hardware."
                return Finding("unknown", summary, good + 1, locations=cited, advice=advice, action="fix-job")
    return None
