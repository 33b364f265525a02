"""Follows who waits for whom, from group to group, down to the ranks that wait for nobody."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from ...model.findings import Finding, Location
from ...model.wording import capitalised, printable, ranks_in_words
from ..evidence import Failure, cite
from ..naming import MEND_THE_MISMATCH
from .jobs import ranks_in
from .reading import Call, Dump

# No rank can finish one of these before all have joined, and all give it the same shape.
_SYMMETRIC = (
    *("all_reduce", "allreduce", "all_reduce_barrier", "barrier"),
    *("_all_gather_base", "_reduce_scatter_base", "all_gather_single", "reduce_scatter_single"),
)
_SAME_SHAPE = (*_SYMMETRIC, "broadcast", "reduce")
_LOOK = "Look at the end of its own log, and at its node's kernel log."


@dataclass(frozen=True)
class _Wait:
    call: Call
    waiting: tuple[int, ...]
    absent: frozenset[int]


class Hang:
    """The dumps of one job, by rank."""

    def __init__(self, dumps: dict[int, Dump]) -> None:
        self._dumps = dumps
        self._members: dict[str, tuple[int, ...]] = {}
        self._calls = defaultdict[tuple[str, int], dict[int, Call]](dict)  # collectives, by group and number
        self._reached = defaultdict[str, dict[int, int]](dict)  # the last number of each rank in each group
        for rank, dump in sorted(dumps.items()):
            self._members |= {group: ranks for group, text in dump.members.items() if (ranks := ranks_in(text))}
            for call in dump.calls:
                if call.peer is None:
                    self._calls[call.group, call.number][rank] = call
                    self._reached[call.group][rank] = max(call.number, self._reached[call.group].get(rank, 0))
        everyone = {rank for ranks in self._members.values() for rank in ranks} or set(range(max(dumps) + 1))
        self.missing = sorted(everyone - dumps.keys())
        self._open = {key: calls for key, calls in sorted(self._calls.items()) if self._is_open(*key)}
        self._busy = {rank for rank, dump in dumps.items() if any(not call.is_done for call in dump.calls)}

    @property
    def has_calls(self) -> bool:
        return any(dump.calls or dump.counts for dump in self._dumps.values())

    def failure(self) -> Failure | None:
        if mismatch := self._mismatch():
            return mismatch
        waits, stuck = self._collective_waits(), self._left_behind()
        waits += self._pair_waits(stuck)
        if not waits and not self._busy:
            return None
        blocked = {rank for wait in waits for rank in wait.waiting if wait.absent} - stuck
        awaited = {rank for wait in waits for rank in wait.absent}
        culprits = (awaited - blocked) | stuck
        if 2 * len(self.missing) > len(self._dumps) + 1:  # then they were not collected
            culprits -= set(self.missing)
        if culprits and (first := self._first(waits, culprits)):
            return self._of_culprits(first, sorted(culprits))
        rank = min(self._busy or blocked)
        call = next((c for c in self._dumps[rank].calls if not c.is_done), self._dumps[rank].calls[-1])
        if awaited and awaited <= blocked:
            summary = f"{ranks_in_words(sorted(awaited)).capitalize()} wait for each other, in different groups."
            return self._failure(summary, None, call, rank, MEND_THE_MISMATCH, "fix-job")
        why = "The dumps of too many ranks are missing to say why" if awaited else "Every rank had joined it"
        advice = (
            "Add the other dumps."
            if awaited
            else "If the dumps are of a timeout, suspect the network or a GPU: add the kernel logs."
        )
        return self._failure(
            f"{capitalised(self._title(call, rank))} had not finished. {why}.", None, call, rank, advice
        )

    def _is_open(self, group: str, number: int) -> bool:
        """Gloo marks a collective as done when it has timed out, but then some rank has never begun it."""
        calls, reached = self._calls[group, number], self._reached[group].values()
        if any(not call.is_done for call in calls.values()):
            return True
        is_gloo = self._dumps[next(iter(calls))].is_gloo
        return is_gloo and number == max(reached) and min(reached) == number - 1

    def _group(self, group: str) -> tuple[int, ...]:
        """Gloo lists no members. Then they are those that have called it, and perhaps those without a dump."""
        if group in self._members:
            return self._members[group]
        callers = self._reached[group].keys()
        return (*callers, *self.missing) if callers == self._dumps.keys() else tuple(callers)

    def _absent(self, group: str, number: int) -> frozenset[int]:
        reached, known = self._reached[group], self._dumps[next(iter(self._calls[group, number]))].ids[group]
        return frozenset(rank for rank in self._group(group) if reached.get(rank, self._counted(rank, known)) < number)

    def _counted(self, rank: int, known: str) -> int:
        """A dump may hold only unfinished calls. Its counts are under an id that a group's ranks mostly share."""
        dump = self._dumps.get(rank)
        return -1 if dump is None or known in dump.ids.values() else dump.counts.get(known, (-1, -1))[0]

    def _collective_waits(self) -> list[_Wait]:
        waits = []
        for (group, number), calls in self._open.items():
            waiting = [rank for rank, call in calls.items() if not call.is_done] or list(calls)
            if absent := self._absent(group, number):
                waits.append(_Wait(calls[waiting[0]], tuple(waiting), absent))
        return waits

    def _left_behind(self) -> set[int]:
        """Ranks whose device never finished what the others have finished with them. Once may be the dump's timing."""
        behind = defaultdict[int, int](int)
        for (group, number), calls in self._open.items():
            waiting = [rank for rank, call in calls.items() if not call.is_done]
            others = set(self._group(group)).difference(waiting, self._absent(group, number))
            if others and waiting and calls[waiting[0]].op in _SYMMETRIC:
                for rank in waiting:
                    behind[rank] += 1
        return {rank for rank, times in behind.items() if times > 1}

    def _pair_waits(self, stuck: set[int]) -> list[_Wait]:
        waits = []
        for rank in sorted(self._busy - stuck):
            for call in self._dumps[rank].calls:
                members = self._members.get(call.group, ())
                if not call.is_done and call.peer is not None and 0 <= call.peer < len(members):
                    waits.append(_Wait(call, (rank,), frozenset([members[call.peer]])))
        return waits

    def _first(self, waits: list[_Wait], culprits: set[int]) -> _Wait | None:
        if direct := [wait for wait in waits if wait.absent & culprits]:
            return min(
                direct, key=lambda wait: (wait.call.peer is not None, -len(wait.absent & culprits), wait.call.time)
            )
        rank = min(culprits)
        return next((_Wait(call, (rank,), frozenset()) for call in self._dumps[rank].calls if not call.is_done), None)

    def _of_culprits(self, wait: _Wait, culprits: list[int]) -> Failure:
        title, absent = self._title(wait.call, wait.waiting[0]), sorted(wait.absent.intersection(culprits))
        if absent:
            waiting = ranks_in_words(wait.waiting)
            summary = f"{ranks_in_words(absent).capitalize()} never joined {title}, in which {waiting} waited."
        else:
            summary = f"{ranks_in_words(wait.waiting).capitalize()} never finished {title}, though the others did."
        if others := sorted(set(culprits).difference(absent or wait.waiting)):
            summary += f" {ranks_in_words(others).capitalize()} stopped too."
        failure = self._failure(summary, tuple(culprits), wait.call, wait.waiting[0], _LOOK)
        cited = [self._last_words(rank) for rank in culprits[:3] if rank in self._dumps]
        return replace(failure, finding=replace(failure.finding, locations=(*failure.finding.locations, *cited)))

    def _mismatch(self) -> Failure | None:
        for calls in sorted(self._open.values(), key=lambda calls: next(iter(calls.values())).time):
            kinds = defaultdict[str, list[int]](list)
            for rank, call in calls.items():
                kinds[f"{call.op} on {call.shape}" if call.op in _SAME_SHAPE else call.op].append(rank)
            if len(kinds) > 1:
                (usual, most), *_, (odd, fewest) = sorted(kinds.items(), key=lambda kind: -len(kind[1]))
                call = calls[fewest[0]]
                summary = (
                    f"As collective {call.number} of group {self._name(call, fewest[0])}, {ranks_in_words(fewest)} "
                    f"called {odd}, but {ranks_in_words(most)} called {usual}."
                )
                culprits = tuple(sorted(calls.keys() - most)) if 2 * len(most) > len(calls) else None
                return self._failure(summary, culprits, call, fewest[0], MEND_THE_MISMATCH, "fix-job")
        return None

    def _name(self, call: Call, rank: int) -> str:
        title = self._dumps[rank].titles.get(call.group, "")
        return call.group if title in ("", "undefined") else f"{call.group} ({title})"

    def _title(self, call: Call, rank: int) -> str:
        return f"{call.op} {call.number} of group {self._name(call, rank)}"

    def _last_words(self, rank: int) -> Location:
        dump = self._dumps[rank]
        if pending := [call for call in dump.calls if not call.is_done]:
            return cite(dump.file, 0, f"never finished {self._title(pending[0], rank)}", f"rank {rank}")
        last = f"its last call was {self._title(dump.calls[-1], rank)}" if dump.calls else "it was in no collective"
        return cite(dump.file, 0, last, f"rank {rank}")

    def _failure(
        self, summary: str, ranks: tuple[int, ...] | None, call: Call, rank: int, advice: str, action: str = "restart"
    ) -> Failure:
        frames = tuple(Location(printable(file), line, f"rank {rank} is here") for file, line in call.frames)
        cited = cite(self._dumps[rank].file, 0, f"in {self._title(call, rank)}, on {call.shape}", f"rank {rank}")
        facts = (("no dump", ranks_in_words(self.missing)),) if self.missing else ()
        finding = Finding(
            "hang", printable(summary), None, ranks, locations=(*frames, cited), advice=advice, facts=facts
        )
        finding = replace(finding, action=action, op=printable(call.op), time=call.time or None)
        happened = f"{ranks_in_words(ranks)} stopped" if ranks else "the job hung"
        return Failure(finding, happened, action == "restart", time=call.time or None, is_from_dumps=True)
