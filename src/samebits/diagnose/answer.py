"""Makes one report of the evidence, with the root cause first."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace

from ..model.findings import Finding, Report, Verdict
from ..model.wording import count, listed, printable
from . import folding
from .evidence import ACTIONS, HARDWARE, Evidence, Failure, Fault
from .joining import explained, explanation, is_of_its_nodes, with_dumps
from .naming import clause_of, devices_of, sentence_of
from .tally import tally_facts, tally_of
from .text.clocks import has_year
from .timeline import pictures_of

_MOST_NOTES = 8
_COLLECT = (
    "Add the standard error of every rank, `dmesg -T` and `nvidia-smi -q` of the nodes, and the scheduler's word: "
    "`sacct -j JOB` or `kubectl describe pod`."
)


def answer(evidence: Evidence) -> Report:
    known = evidence.gpus.union(*(failure.gpus.values() for failure in evidence.failures))
    incidents = folding.one_for_each_incident(folding.named_by_index(evidence.faults, known))
    failures, faults = _joined(evidence, incidents)
    grave, minor = [f for f in faults if not f.is_minor], folding.told_once(f for f in faults if f.is_minor)
    findings, tally = _ordered(failures, folding.told_once(grave)), tally_of(failures, grave)
    gaps = [*evidence.gaps, *(_remark(fault) for fault in minor if fault.is_doubtful)]
    gaps += () if failures else evidence.unended
    notes = [f"{_remark(fault)} That alone needs no action." for fault in minor if not fault.is_doubtful]
    read = listed([count(number, kind) for kind, number in collections.Counter(evidence.kinds).items()] or [""], 8)
    if findings:
        verdict, summary = Verdict.FAULTY, f"{_counted(len(failures), len(findings) - len(failures))}, from {read}."
    elif gaps or not evidence.kinds:
        verdict, summary = Verdict.INCONCLUSIVE, "There is too little evidence to name a cause."
        findings = [Finding("unknown", printable(gaps.pop(0) if gaps else "Nothing was read."), advice=_COLLECT)]
    else:
        verdict, summary = Verdict.HEALTHY, f"There is no sign of a fault in {read}."
    return Report(
        guarantee=None,
        verdict=verdict,
        summary=summary,
        findings=tuple(findings),
        notes=_fewer([*gaps, *notes, *evidence.notes]),
        facts=tally_facts(tally) if tally else (),
        tally=tally,
        pictures=pictures_of(evidence, incidents, findings),
    )


def _joined(evidence: Evidence, faults: Sequence[Fault]) -> tuple[list[Failure], list[Fault]]:
    """The failures, the latest first, and the faults that explain none."""
    failures, used = with_dumps(folding.without_copies(evidence.failures)), set[int]()
    for place, failure in enumerate(failures):
        if fault := explanation(failure, faults):
            failures[place] = explained(failure, fault)
            used.add(id(fault))
    failures.sort(key=lambda failure: failure.time or 0)
    return failures[::-1], [fault for fault in faults if id(fault) not in used]


def _ordered(failures: Sequence[Failure], faults: Sequence[Fault]) -> list[Finding]:
    """If the latest failure has no cause, a fault that may be its cause comes before it."""
    faults = sorted(faults, key=lambda f: (f.cause not in HARDWARE, f.cause == "unknown", -ACTIONS.index(f.action)))
    findings = [_dated(failure.finding, failure.time) for failure in failures]
    if failures and (suspect := _suspect(failures[0], faults)):
        when = "it is not known since when" if suspect.is_state else "their times cannot be compared"
        advice = f"It may be because {clause_of(suspect)}, but {when}. Add the output of `dmesg -T`."
        findings[0] = replace(findings[0], advice=advice)
        if findings[0].cause == "unknown":
            return [_finding(suspect), *findings, *(_finding(fault) for fault in faults if fault is not suspect)]
    return [*findings, *map(_finding, faults)]


def _suspect(failure: Failure, faults: Sequence[Fault]) -> Fault | None:
    if not failure.is_symptom or failure.finding.cause not in ("hang", "unknown", "killed", "crash"):
        return None
    untimed = (fault for fault in faults if fault.time is None or failure.time is None or fault.is_state)
    return next((f for f in untimed if f.cause in (*HARDWARE, "out-of-memory") and is_of_its_nodes(f, failure)), None)


def _finding(fault: Fault) -> Finding:
    finding = Finding(
        fault.cause,
        sentence_of(fault),
        locations=fault.cited,
        advice=fault.advice,
        facts=fault.facts,
        action=fault.action,
        node=fault.host,
        xids=fault.xids,
        gpus=devices_of(fault),
        gpu_hours=fault.lost and round(fault.lost / 3600, 2),
    )
    return _dated(finding, fault.time)


def _dated(finding: Finding, time: float | None) -> Finding:
    return replace(finding, time=time if time and has_year(time) else None)


def _counted(failures: int, others: int) -> str:
    of_jobs = count(failures, "failure of a job", "failures of jobs")
    if failures and others:
        return f"{of_jobs} and {count(others, 'further finding')}"
    return of_jobs if failures else count(others, "finding")


def _remark(fault: Fault) -> str:
    first, codes = fault.cited[0], f"code {', '.join(map(str, fault.xids))}, " * bool(fault.xids)
    return f"{sentence_of(fault)[:-1]} ({codes}{first.file}{f':{first.line}' * bool(first.line)})."


def _fewer(notes: list[str]) -> tuple[str, ...]:
    notes = [printable(note) for note in dict.fromkeys(notes)]
    return (*notes[:_MOST_NOTES], *[f"There are {len(notes) - _MOST_NOTES} more notes."] * (len(notes) > _MOST_NOTES))
