"""Suspects a hang early, and calls it one only on proof or after the user's timeout."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median

from ...model.findings import Finding, Stack
from ...model.pulses import Lines, Pending, Still
from ...model.wording import capitalised, duration, ranks_in_words
from ..incidents import Incident, Kind, locations_of
from ..roster import Process, Roster

PROOF_SECONDS = 10.0  # for which a proof must hold
_LEAST_LIMIT, _STEPS_IN_LIMIT = 25.0, 20
_SLOW_LIMIT = 300.0  # for what is known to take long
_SLOW_DOINGS = ("compiling", "saving")
_FIRST_START_UP, _LEAST_START_UP = 60.0, 15.0
_SILENT_SECONDS = 5.0
_SAME_EVERYWHERE = ("all_reduce", "broadcast")  # other collectives may be given other sizes on each rank


class Hangs:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._steps: deque[float] = deque(maxlen=64)
        self._harmless: dict[Lines, float] = {}  # the longest pause at each place that ended well
        self._pause: tuple[Lines, float] | None = None
        self._start_up: float | None = None

    def learn_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def forget_pause(self) -> None:
        """One that a restart has ended was not harmless."""
        self._pause = None

    def learn_start_up(self, seconds: float) -> None:
        self._start_up = seconds

    def look(self, roster: Roster, now: float, offset: int | None) -> Incident | None:
        """A suspicion is an incident that is not fatal."""
        live = roster.live
        quiet = min((_quiet_for(process, now) for process in (*live, *roster.others)), default=0.0)
        if self._pause is not None and quiet < self._pause[1]:
            place, seconds = self._pause
            self._harmless[place], self._pause = max(seconds, self._harmless.get(place, 0)), None
        stalled = now - (roster.stepped or 0.0) if live else 0.0
        if stalled < min(PROOF_SECONDS, self._timeout):
            return None
        awaited = _awaited(live, now)
        place = next((p.still.lines[:1] for p in (*awaited, *live) if p.still), ())
        self._pause = place, quiet
        if proof := _proof(roster, live, now, quiet):
            return self._incident(roster, now, offset, *proof, is_fatal=True)
        is_starting = any(process.stepped is None for process in live)
        start_up = max(3 * self._start_up, _LEAST_START_UP) if self._start_up else _FIRST_START_UP
        timeout = max(self._timeout, start_up * is_starting)
        is_slow = is_starting or any(process.still and process.still.doing in _SLOW_DOINGS for process in live)
        usual = _STEPS_IN_LIMIT * median(self._steps) if self._steps else 0.0
        limit = max(_SLOW_LIMIT if is_slow else _LEAST_LIMIT, usual, 2 * self._harmless.get(place, 0))
        if len(roster.ranks) < live[0].begun.world_size and all(p.still and p.still.doing == "waiting" for p in live):
            limit, timeout = max(limit, timeout), math.inf  # those that we cannot see may well be at work
        if quiet < min(limit, timeout):
            return None
        who = f"{ranks_in_words([p.rank for p in awaited])}, for which the others wait," if awaited else "the job"
        summary = f"{capitalised(who)} {'have' if len(awaited) > 1 else 'has'} done nothing for {duration(quiet)}."
        evidence = (
            f"--hang-timeout is {duration(self._timeout)}" if quiet >= timeout else f"the limit is {duration(limit)}"
        )
        return self._incident(roster, now, offset, summary, evidence, awaited, is_fatal=quiet >= timeout)

    def _incident(
        self,
        roster: Roster,
        now: float,
        offset: int | None,
        summary: str,
        evidence: str,
        blamed: Sequence[Process],
        is_fatal: bool,
    ) -> Incident:
        subject = (blamed or roster.live)[0]
        lines = subject.still.lines if subject.still and not _is_silent(subject, now) else ()
        finding = Finding(
            "hang",
            summary,
            None if offset is None else offset + subject.step + 1,
            tuple(sorted(process.rank for process in blamed)) or None,
            locations=locations_of(lines, f"rank {subject.rank} is here"),
            facts=(("evidence", evidence),),
            stacks=stacks_of(roster.ranks.values()),
        )
        return Incident(Kind.HANG, finding, is_fatal, f"hang {lines[:1]}")


def stacks_of(processes: Iterable[Process]) -> tuple[Stack, ...]:
    """Ranks that are at one place share an entry, and the rarest place comes first."""
    groups: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for process in processes:
        doing = process.still.doing if process.still else ""
        state = "stopped" if process.stopped is not None else doing or "in its own code"
        frames = tuple(f"{file}:{line} in {function}" for file, line, function in process.stack)
        groups[state if frames or not process.is_gone else "gone", frames].append(process.rank)
    stacks = (Stack(tuple(sorted(ranks)), *where) for where, ranks in groups.items())
    return tuple(sorted(stacks, key=lambda stack: (len(stack.ranks), stack.state == "waiting", stack.ranks)))


def _quiet_for(process: Process, now: float) -> float:
    if process.still is None and not process.begun.is_member:
        return 0.0  # it has not imported torch, so nothing speaks for it
    if process.still is None or _is_silent(process, now):
        return now - process.heard + (process.still.quiet if process.still else 0.0)
    return process.still.quiet


def _is_silent(process: Process, now: float) -> bool:
    return now - process.heard > _SILENT_SECONDS


def _awaited(live: Sequence[Process], now: float) -> list[Process]:
    """By three kinds of evidence. None if they are all alike."""
    stills = {process: process.still for process in live if process.still and not _is_silent(process, now)}
    if 0 < len(stills) < len(live):
        return [process for process in live if process not in stills]
    furthest: dict[str, int] = defaultdict(int)
    for still in stills.values():
        for group, number in still.counts.items():
            furthest[group] = max(furthest[group], number)
    behind = {p for p, still in stills.items() if any(number < furthest[g] for g, number in still.counts.items())}
    busy = {process for process, still in stills.items() if still.doing != "waiting" and not still.pending}
    for suspects in (behind & busy, busy, behind):
        if 0 < len(suspects) < len(live):
            return sorted(suspects, key=lambda process: process.rank)
    return []


def _proof(roster: Roster, live: Sequence[Process], now: float, quiet: float) -> tuple[str, str, list[Process]] | None:
    stopped = [process for process in live if process.stopped is not None]
    if stopped and (len(live) == 1 or len(stopped) < len(live)):  # all at once is somebody's wish
        if (seconds := now - min(process.stopped or 0 for process in stopped)) < PROOF_SECONDS:
            return None
        who = ranks_in_words(sorted(process.rank for process in stopped)).capitalize()
        summary = f"{who} {'have' if len(stopped) > 1 else 'has'} been stopped for {duration(seconds)}."
        return summary, "the system shows it as stopped, as by SIGSTOP", stopped
    stills = {p: p.still for p in live if p.still and p.still.doing == "waiting" and p.still.pending}
    if quiet < PROOF_SECONDS or len(stills) < len(live) or any(_is_silent(process, now) for process in live):
        return None
    if gone := [process for process in roster.ranks.values() if process.is_gone and process.begun.is_member]:
        if all(op.group.startswith("0/") for still in stills.values() for op in still.pending):  # that of all ranks
            who = ranks_in_words(sorted(process.rank for process in gone))
            return f"The others wait for {who}, which has ended.", "they are in a collective of all ranks", gone
        return None
    return _mismatch(stills) if len(live) == live[0].begun.world_size else None


def _mismatch(stills: dict[Process, Still]) -> tuple[str, str, list[Process]] | None:
    """Every rank waits in a collective, and none of these can ever end."""
    for group in {op.group for still in stills.values() for op in still.pending}:
        members = [still for still in stills.values() if group in still.counts]
        ops = [op for still in members for op in still.pending if op.group == group]
        lacks_a_rank = len(ops) < len(members) and len({still.counts[group] for still in members}) > 1
        first = min(op.number for op in ops)
        if not lacks_a_rank and len({_described(op) for op in ops if op.number == first}) == 1:
            return None
    camps: dict[str, list[Process]] = defaultdict(list)
    for process, still in sorted(stills.items(), key=lambda entry: entry[0].rank):
        camps[_described(still.pending[0])].append(process)
    most = max(camps.values(), key=len)
    odd = [process for process in stills if process not in most] if 2 * len(most) > len(stills) else []
    evidence = "; ".join(f"{ranks_in_words([p.rank for p in camp])} in {op}" for op, camp in list(camps.items())[:4])
    return "The ranks wait in collectives that do not match.", evidence, odd


def _described(op: Pending) -> str:
    given = f" of {op.sizes}" if op.name in _SAME_EVERYWHERE else ""
    return f"{op.name}{given}, number {op.number} of group {op.group.partition('/')[0]}"
