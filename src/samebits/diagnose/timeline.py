"""Puts what the sources tell in the order of time, node by node, for the report's timeline."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..model.findings import Finding
from ..model.pictures import FAULT, REMARK, SYMPTOM, Event, Pictures
from ..model.statuses import signal_name
from ..model.wording import printable, ranks_in_words
from .evidence import Evidence, Fault, Sighting, short_host
from .jobs.signs import Episode
from .naming import sentence, sentence_of
from .text.clocks import has_year

_MOST_EVENTS, _MOST_OF_AN_EPISODE, _MOST_ALIKE = 150, 40, 8
_KINDS = {"fault": FAULT, "vague": FAULT, "outside": FAULT, "hint": REMARK}
_USUAL_WORDS = {"timeout": "timed out", "echo": "noticed a failure elsewhere"}
_GRAVITY = (FAULT, SYMPTOM, REMARK)


def sightings_in(episode: Episode) -> Iterator[Sighting]:
    """A sign stands where and when it was first seen, with the number of those that repeated it."""
    if not episode.has_failed:
        return
    for sign in list(episode.signs.values())[:_MOST_OF_AN_EPISODE]:
        rank = episode.rank_of(sign.first_speaker)
        gpu = None if rank is None else episode.gpus.get(rank)
        ranks = sorted(episode.ranks_of(sign))
        who = ranks_in_words(ranks) if ranks else "the job"
        what = sign.signature.says or _USUAL_WORDS.get(
            sign.role, "raised an exception" if sign.is_exception else "said"
        )
        summary = what if sign.role in ("outside", "hint") and sign.signature.says else f"{who} {what}"
        hosts = {*sign.hosts, *(episode.gpus[rank].host for rank in ranks if rank in episode.gpus)} - {None}
        summary += f", on {len(hosts)} nodes; this is the first such line" * (len(hosts) > 1)
        host = sign.first_speaker[2] or (gpu.host if gpu else None)
        yield Sighting(_KINDS.get(sign.role, SYMPTOM), sentence(summary), sign.cited, sign.time, host)
    for end in list(episode.exits.values())[:_MOST_ALIKE]:
        who = ranks_in_words(of_exit) if (of_exit := episode.ranks_of_exits([end])) else "a process"
        how = f"was ended by {signal_name(-end.status)}" if end.status < 0 else f"ended with status {end.status}"
        yield Sighting(SYMPTOM, sentence(f"{who} {how}"), end.cited, end.time, end.host)


def pictures_of(evidence: Evidence, faults: Sequence[Fault], findings: Sequence[Finding]) -> Pictures:
    sightings = [*(seen for fault in faults for seen in _of_fault(fault)), *evidence.sightings]
    for failure in evidence.failures:  # those of dumps and of our own files, which have no signs
        cited = [place for place in failure.finding.locations if place.is_evidence][:1]
        sightings += [Sighting(FAULT, failure.finding.summary, c, failure.time, failure.finding.node) for c in cited]
    numbers = {
        (place.file, place.line, place.source): number
        for number, finding in reversed(list(enumerate(findings)))
        for place in finding.locations
    }
    events: dict[object, Event] = {}
    for seen in sightings:
        key = seen.cited.file, seen.cited.line, seen.cited.source
        events.setdefault(key, replace(_event(seen), finding=numbers.get(key)))
    kept = _most_telling(list(events.values()))
    kept.sort(key=lambda event: (event.time is None, event.time or 0))
    return Pictures(events=tuple(kept), left_out=len(events) - len(kept))


def _of_fault(fault: Fault) -> Iterator[Sighting]:
    summary = sentence_of(fault) + " It may have begun before." * fault.is_state
    for cited in fault.cited[:1]:
        yield Sighting(REMARK if fault.is_minor else FAULT, summary, cited, fault.time, fault.host)


def _event(seen: Sighting) -> Event:
    cited = seen.cited
    return Event(
        seen.kind,
        printable(short_host(seen.host)) if seen.host else cited.file,
        seen.summary,
        seen.time or None,
        has_year=bool(seen.time) and has_year(seen.time or 0),
        place=f"{cited.file}:{cited.line}" if cited.line else cited.file,
        text=cited.source[0][1] if cited.source else None,
    )


def _most_telling(events: list[Event]) -> list[Event]:
    """What the first findings cite comes first, and many like events do not crowd out a rare one."""
    alike: collections.Counter[str] = collections.Counter()

    def weight(event: Event) -> tuple[bool, int, bool, int]:
        alike[event.summary] += 1
        is_common = alike[event.summary] > _MOST_ALIKE
        return event.finding is None, event.finding or 0, is_common, _GRAVITY.index(event.kind)

    chosen = set(sorted(events, key=weight)[:_MOST_EVENTS])
    return [event for event in events if event in chosen]
