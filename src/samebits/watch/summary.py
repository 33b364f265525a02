"""The one report of a watched job."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from ..analysis.locations import relative_to
from ..model.findings import Finding, Job, Report, Verdict
from ..model.pictures import Pictures
from ..model.wording import count, duration, listed
from ..runs.sources import with_source
from .incidents import Incident
from .ledger import Ledger

GAVE_UP = 86  # the one exit status of our own: do not requeue
_UNSEEN = "No step was seen, so only the command's status was watched. `samebits check -- COMMAND` tells why."


@dataclass(frozen=True)
class Ending:
    status: int
    how: str  # a sentence without its full stop
    is_finished: bool = False  # nothing of the job needs keeping for a requeue


def productive_share(ledger: Ledger, now: float) -> float | None:
    if ledger.start_up is None:
        return None
    wasted = ledger.start_up + sum(incident.finding.lost or 0 for incident in list(ledger.incidents))
    return round(max(1 - wasted / max(now - ledger.began, 1e-9), 0), 4)


def presentable(finding: Finding) -> Finding:
    base = os.getcwd()
    places = (replace(place, file=relative_to(place.file, base)) for place in finding.locations)
    stacks = (replace(s, frames=tuple(_shortened(frame, base) for frame in s.frames)) for s in finding.stacks)
    return replace(finding, locations=tuple(with_source(place, base) for place in places), stacks=tuple(stacks))


def _shortened(frame: str, base: str) -> str:
    return frame.rpartition("-packages/")[2].removeprefix(base + os.sep)


def report_of(ledger: Ledger, ending: Ending, steps: int, now: float, covered: str) -> Report:
    incidents = sorted(ledger.incidents, key=lambda incident: incident.time)
    seconds, share, restarts = now - ledger.began, productive_share(ledger, now), max(ledger.attempts - 1, 0)
    excluded = tuple(node if device is None else f"{node}:{device}" for node, device in ledger.excluded)
    lost = sum(incident.finding.lost or 0 for incident in incidents)
    facts = {
        "watched": covered,
        "time": f"{duration(seconds)}, {share or 0:.0%} of it productive"
        + (f"; {duration(ledger.start_up)} to start" if ledger.start_up else "")
        + f", {duration(lost)} lost to incidents" * bool(lost),
        "excluded": ", ".join(excluded),
    }
    is_unseen = ledger.start_up is None and not incidents
    after = f", with {count(len(incidents), 'incident')}" if incidents else ", without an incident" * (not is_unseen)
    after += f" and {count(restarts, 'restart')}" * bool(restarts)
    return Report(
        guarantee=None,
        verdict=Verdict.FAULTY if incidents else Verdict.INCONCLUSIVE if is_unseen else Verdict.HEALTHY,
        summary=f"{ending.how}{after * ending.is_finished}. {_proof(incidents)}".strip(),
        steps=steps,
        launches=ledger.attempts,
        findings=tuple(incident.finding for incident in incidents),
        notes=(*ledger.notes, *[_UNSEEN] * is_unseen),
        facts=tuple((label, text) for label, text in facts.items() if text and ledger.start_up is not None),
        job=Job(ending.status, restarts, round(seconds, 3), share, excluded),
        pictures=Pictures(spans=tuple(ledger.spans), left_out=ledger.spans_left_out),
    )


def _proof(incidents: list[Incident]) -> str:
    outcomes = list(dict.fromkeys(i.finding.replayed for i in incidents if i.finding.replayed is not None))
    if differing := [outcome for outcome in outcomes if outcome.matched is False]:
        return f"{differing[0].summary.capitalize()}."
    if matched := [outcome for outcome in outcomes if outcome.matched]:
        if len(matched) == 1:
            return f"{matched[0].summary.capitalize()}."
        spans = [f"{o.first} to {o.last}" if o.first != o.last else str(o.first) for o in matched]
        return f"Steps {listed(spans)} were replayed and matched."
    return "There was nothing to compare." if outcomes else ""
