"""Makes one report of the evidence, with the root cause first."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace

from ..model.findings import Finding, Report, Verdict
from ..model.wording import count, listed, printable
from .evidence import ACTIONS, HARDWARE, Evidence, Failure, Fault
from .joining import explained, explanation, is_of_its_nodes, named_by_index, with_dumps
from .naming import clause_of, devices_of
from .tally import tally_facts, tally_of
from .text.clocks import has_year

_MOST_NOTES, _SAME_INCIDENT_SECONDS = 8, 300
_PLURALS = {"file of events": "files of events", "source of metrics": "sources of metrics"}
_COLLECT = (
    "Add the standard error of every rank, `dmesg -T` and `nvidia-smi -q` of the nodes, and the scheduler's word: "
    "`sacct -j JOB` or `kubectl describe pod`."
)


def answer(evidence: Evidence) -> Report:
    known = evidence.gpus.union(*(failure.gpus.values() for failure in evidence.failures))
    faults = _one_for_each_incident(named_by_index(evidence.faults, known))
    failures, used = [], set[int]()
    for failure in with_dumps(_without_copies(evidence.failures)):
        if fault := explanation(failure, faults):
            failure = explained(failure, fault)
            used.add(id(fault))
        failures.append(failure)
    failures = sorted(reversed(failures), key=lambda failure: -(failure.time or 0))
    rest = [fault for fault in faults if id(fault) not in used]
    grave = [fault for fault in rest if not fault.is_minor]
    findings = _ordered(failures, _folded(grave))
    tally = tally_of(failures, grave)
    read = listed(
        [count(n, kind, _PLURALS.get(kind, "")) for kind, n in collections.Counter(evidence.kinds).items()]
        or ["nothing"],
        8,
    )
    notes = [
        f"{_sentence(clause_of(fault))[:-1]}{_codes(fault)}, at {_place(fault)}. That alone needs no action."
        for fault in _folded([f for f in rest if f.is_minor])
    ]
    gaps = [gap for gap in evidence.gaps if not (failures and "neither a failure nor an end" in gap)]
    gaps += [f"{_sentence(clause_of(f))} See {_place(f)}." for f in _folded(rest) if f.is_minor and f.is_doubtful]
    if findings:
        verdict, summary, notes = Verdict.FAULTY, _summary(failures, findings, read), [*gaps, *notes]
    elif gaps or not evidence.kinds:
        verdict, summary, notes = (
            Verdict.INCONCLUSIVE,
            "There is too little evidence to name a cause.",
            [*gaps[1:], *notes],
        )
        findings = [Finding("unknown", printable(gaps[0] if gaps else "Nothing was read."), advice=_COLLECT)]
    else:
        verdict, summary = Verdict.HEALTHY, f"There is no sign of a fault in {read}."
    return Report(
        guarantee=None,
        verdict=verdict,
        summary=summary,
        findings=tuple(findings),
        notes=_fewer([*notes, *evidence.notes]),
        facts=tally_facts(tally) if tally else (),
        tally=tally,
    )


def _summary(failures: Sequence[Failure], findings: Sequence[Finding], read: str) -> str:
    others = len(findings) - len(failures)
    parts = [count(len(failures), "failure of a job", "failures of jobs")] * bool(failures)
    parts += [f"{count(others, 'further finding' if failures else 'finding')}"] * bool(others)
    return f"{listed(parts)}, from {read}."


def _without_copies(failures: Sequence[Failure]) -> list[Failure]:
    """A watch's report holds its events again, with what was learnt later."""
    kept: list[Failure] = []
    for failure in failures:
        is_copy = (
            n
            for n, other in enumerate(kept[-200:], max(len(kept) - 200, 0))
            if other.finding.summary == failure.finding.summary and failure.finding.step is not None
            if failure.time and other.time and abs(other.time - failure.time) < 1
        )
        if (place := next(is_copy, None)) is None:
            kept.append(failure)
        elif failure.finding.lost is not None:
            kept[place] = failure
    return kept


def _one_for_each_incident(faults: Sequence[Fault]) -> list[Fault]:
    """What nvidia-smi or a metric shows of a GPU is put with the gravest that is known of it."""
    kept: list[Fault] = []
    places: dict[object, list[int]] = collections.defaultdict(list)
    for fault in sorted(
        faults, key=lambda f: (f.is_minor, f.is_state or f.time is None, -ACTIONS.index(f.action), not f.cited[0].line)
    ):
        keys = [gpu.pci or gpu for gpu in fault.gpus]
        is_omen = fault.is_minor and fault.cause == "unknown" and fault.is_state
        near = (
            n
            for key in keys
            for n in places[key][-20:]
            if (fault.cause in HARDWARE or is_omen) and _is_part(fault, kept[n])
        )
        if (place := next(near, None)) is None:
            for key in keys if fault.cause in HARDWARE and not fault.is_minor else ():
                places[key].append(len(kept))
            kept.append(fault)
            continue
        lead = kept[place]
        facts = (("before" if is_omen else "also", f"it {fault.what}"),) * (not set(fault.xids) & set(lead.xids))
        lead = replace(
            lead,
            cited=(*lead.cited, *fault.cited)[:6],
            facts=(*lead.facts, *facts, *fault.facts),
            host=lead.host or fault.host,
        )
        kept[place] = replace(
            lead,
            xids=tuple(sorted({*lead.xids, *fault.xids})),
            action=max(lead.action, fault.action, key=ACTIONS.index),
        )
    return kept


def _is_part(fault: Fault, lead: Fault) -> bool:
    is_same_file = fault.cited[0].file == lead.cited[0].file
    if fault.host and lead.host and fault.host.partition(".")[0] != lead.host.partition(".")[0]:
        return False
    if not (fault.host and lead.host) and not is_same_file and fault.is_state == lead.is_state:
        return False  # two logs without a host are of two nodes
    if fault.is_state or fault.time is None or lead.time is None:
        return fault.is_state or not fault.facts
    return abs(fault.time - lead.time) <= _SAME_INCIDENT_SECONDS and not (is_same_file and fault.facts and lead.facts)


def _folded(faults: Sequence[Fault]) -> list[Fault]:
    """A fault that comes again, or that several GPUs of a node have, is told once."""
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        where = fault.host or fault.cited[0].file
        groups.setdefault((where, fault.what, fault.action, () if fault.is_state else fault.gpus), []).append(fault)
    folded = []
    for first, *later in groups.values():
        every = (first, *later)
        again = (("bursts", str(len(every))),) * (bool(later) and not first.is_state)
        facts = tuple(fact for fact in first.facts if not (again and fact[0] == "lines"))
        gpus, xids = dict.fromkeys(g for f in every for g in f.gpus), sorted({x for f in every for x in f.xids})
        cited = (*first.cited, *(fault.cited[0] for fault in later[-1:]))
        folded.append(replace(first, gpus=tuple(gpus), xids=tuple(xids), facts=facts + again, cited=cited))
    return folded


def _ordered(failures: Sequence[Failure], faults: Sequence[Fault]) -> list[Finding]:
    """The latest failure first. If it has no cause, a fault that may be its own but has no time comes before it."""
    faults = sorted(
        faults, key=lambda f: (f.cause not in HARDWARE, f.cause in ("idle", "unknown"), -ACTIONS.index(f.action))
    )
    of_jobs = [_dated(failure.finding, failure.time) for failure in failures]
    first = failures[0] if failures else None
    if first is None or not first.is_symptom or first.finding.cause not in ("hang", "unknown", "killed", "crash"):
        return [*of_jobs, *map(_finding, faults)]
    untimed = [f for f in faults if (f.time is None or first.time is None or f.is_state) and is_of_its_nodes(f, first)]
    if suspect := next((f for f in untimed if f.cause in (*HARDWARE, "out-of-memory")), None):
        advice = f"It may be because {clause_of(suspect)}, but the times of the two cannot be compared. `dmesg -T` gives the kernel's."
        of_jobs[0] = replace(of_jobs[0], advice=advice)
        if first.finding.cause == "unknown":
            return [_finding(suspect), *of_jobs, *(_finding(fault) for fault in faults if fault is not suspect)]
    return [*of_jobs, *map(_finding, faults)]


def _finding(fault: Fault) -> Finding:
    finding = Finding(fault.cause, _sentence(clause_of(fault)), locations=fault.cited, advice=fault.advice)
    hours = fault.lost and round(fault.lost / 3600, 2)
    finding = replace(finding, action=fault.action, node=fault.host, facts=fault.facts, gpu_hours=hours)
    return _dated(replace(finding, xids=fault.xids, gpus=devices_of(fault)), fault.time)


def _dated(finding: Finding, time: float | None) -> Finding:
    return replace(finding, time=time if time and has_year(time) else None)


def _sentence(clause: str) -> str:
    """A host's name keeps its case."""
    return printable(f"{clause[0].upper() if clause.startswith(('the ', 'a ')) else clause[0]}{clause[1:]}.")


def _codes(fault: Fault) -> str:
    return f" (code {', '.join(map(str, fault.xids))})" * bool(fault.xids)


def _place(fault: Fault) -> str:
    return fault.cited[0].file + f":{fault.cited[0].line}" * bool(fault.cited[0].line)


def _fewer(notes: list[str]) -> tuple[str, ...]:
    notes = [printable(note) for note in dict.fromkeys(notes)]
    return (*notes[:_MOST_NOTES], *[f"There are {len(notes) - _MOST_NOTES} more notes."] * (len(notes) > _MOST_NOTES))
