"""Compares a snapshot with its baseline, and says where they part and how far."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...analysis import explain
from ...analysis.baseline import changes_between
from ...analysis.compare import Difference, Pair, first_difference
from ...analysis.figures import drift, told_apart
from ...model.findings import Entry, Finding, Report, Verdict
from ...model.records import Kind, Record, Slot, Step
from ...model.wording import count, listed, where_in_words
from ...report.facts import SHOWN_ENTRIES
from .snapshot import LOSS, Moment, Snapshot, Taken

_ORDER = {kind: place for place, kind in enumerate(Kind)}
_IF_MEANT = "If the change is meant, store it: pytest --samebits-update."


def compare(stored: Snapshot, now: Snapshot) -> Report | None:
    """None if the bits are the same."""
    pair = _record(stored), _record(now)
    steps = min(stored.steps, now.steps)
    report = Report(guarantee="baseline", verdict=Verdict.DIFFERENT, summary="", steps=steps)
    if difference := first_difference(pair) if now.steps else _values_differ(pair):
        finding = _finding(difference, stored.moments[difference.step], now.moments[difference.step])
        if not now.steps:
            summary, finding = "The value differs from its baseline.", replace(finding, step=None)
        else:
            summary = f"The run differs from its baseline {where_in_words(difference.step)}."
        if steps > difference.step:
            weights = [(steps, _samples(side.moments[steps], Kind.WEIGHT)) for side in (stored, now)]
            report = replace(report, drift=drift(pair, weights))
    elif stored.steps != now.steps:
        summary = f"The run made {count(now.steps, 'step')}, and its baseline {stored.steps}."
        finding = Finding("unknown", "The steps that both made have the same bits.", steps + 1)
    else:
        return None
    return replace(report, summary=summary, findings=(_explained(finding, stored, now),))


def _record(snapshot: Snapshot) -> Record:
    steps = []
    for number, moment in enumerate(snapshot.moments):
        slots = tuple(sorted(moment, key=lambda slot: _ORDER[slot.kind]))
        losses = moment[LOSS].samples if LOSS in moment else ()
        loss = losses[0] if len(losses) == 1 else math.nan
        steps.append(Step(number, slots, [moment[slot].fingerprint for slot in slots], loss))
    return Record("", steps=steps)


def _values_differ(pair: Pair) -> Difference | None:
    """A run's tensors may be renamed by a refactor, but a value's keys are part of it."""
    steps = pair[0].steps[0], pair[1].steps[0]
    ours, theirs = steps[0].by_slot(), steps[1].by_slot()
    slots = tuple(slot for slot in ours | theirs if ours.get(slot) != theirs.get(slot))
    return Difference(pair, 0, steps, slots, ()) if slots else None


def _samples(moment: Moment, *kinds: Kind) -> dict[str, Sequence[float]]:
    return {slot.key: taken.samples for slot, taken in moment.items() if slot.kind in kinds}


def _finding(difference: Difference, stored: Moment, now: Moment) -> Finding:
    alike = {slot: taken for slot, taken in stored.items() if slot in now and taken.type == now[slot].type}
    size = explain.measure(difference, [_samples(alike, *Kind), _samples(now, *Kind)])
    entries = tuple(_entry(slot, stored.get(slot), now.get(slot)) for slot in difference.slots[:SHOWN_ENTRIES])
    return replace(explain.from_records([difference], 1, size), ranks=None, entries=entries)


def _entry(slot: Slot, stored: Taken | None, now: Taken | None) -> Entry:
    name = explain.describe_slot(slot)
    if stored is None or now is None:
        return Entry(name, "not in the baseline" if stored is None else "only in the baseline")
    if stored.type != now.type:
        return Entry(name, f"{stored.type}, then {now.type}")
    if not stored.samples or len(stored.samples) != len(now.samples):
        return Entry(name, "other bits")
    sampled = len(now.samples)
    pairs = [(a, b) for a, b in zip(stored.samples, now.samples, strict=True) if repr(a) != repr(b)]
    if not pairs:
        return Entry(name, f"other bits, though not in {count(sampled, 'sampled value')}", None, 0, sampled)
    furthest = max(pairs, key=lambda pair: abs(pair[0] - pair[1]) if math.isfinite(pair[0] - pair[1]) else math.inf)
    values, gap = ", then ".join(told_apart(*furthest)), abs(furthest[0] - furthest[1])
    summary = values if sampled == 1 else f"{len(pairs)} of {sampled} sampled values; the furthest {values}"
    return Entry(name, summary, None, len(pairs), sampled, largest=gap if math.isfinite(gap) else None)


def _explained(finding: Finding, stored: Snapshot, now: Snapshot) -> Finding:
    """The two have one signature. Of the program, only the test's file and those of its modules are known."""
    changes = changes_between(stored.platform, now.platform)
    facts = (("changed", "; ".join(changes.clauses) or "nothing that is recorded"),)
    if changes.program and not changes.platform:
        summary = f"The program changed ({listed(changes.program)}). {finding.summary}"
        advice = f"{_IF_MEANT} Otherwise, to find the op: samebits check --revisions OLD_COMMIT -- python SCRIPT"
        return replace(finding, cause="code-change", summary=summary, facts=facts, advice=advice)
    advice = (
        f"{_IF_MEANT} Otherwise look at other source files, at data, and at whether the test seeds all that it draws. "
        "To see whether the code repeats itself: samebits check -- python SCRIPT"
    )
    return replace(finding, facts=facts, advice=advice)
