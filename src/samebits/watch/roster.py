"""What is known of each process of an attempt."""

from __future__ import annotations

from dataclasses import dataclass

from ..diagnose.catalogue import Catalogue, Signature, load_catalogue
from ..diagnose.jobs.errors import EXCEPTION, signature_of_error
from ..model.pulses import Begun, Dumped, Frame, Parked, Pulse, Raised, Reaped, Seen, Stepped, Still


@dataclass(eq=False)
class Process:
    """`heard` and the like are on the watch's own clock."""

    begun: Begun
    node: str
    heard: float
    is_torchruns: bool = False  # then its launcher ends the others if it fails
    step: int = 0
    stepped: float | None = None
    still: Still | None = None  # since its last step
    stack: tuple[Frame, ...] = ()
    stopped: float | None = None
    was_woken: bool = False  # by us, for its stack; what it does in that moment is no part of the hang
    is_parked: bool = False
    raised: Raised | None = None
    error_kind: Signature = EXCEPTION  # of what it has raised
    status: int | None = None
    ended: float | None = None  # when it was heard to have raised for good, or to be gone
    end_time: float = 0.0  # by its node's clock
    is_gone: bool = False
    after_oom_kill: bool = False

    @property
    def rank(self) -> int:
        return self.begun.rank or 0

    def end(self, now: float, time: float) -> None:
        if self.ended is None:
            self.ended, self.end_time = now, time


class Roster:
    def __init__(self, catalogue: Catalogue | None = None) -> None:
        self._catalogue = catalogue or load_catalogue()
        self.processes: dict[tuple[str, str], Process] = {}  # by node and file
        self.ranks: dict[int, Process] = {}
        self.has_ended: set[Process] = set()
        self.stepped: float | None = None  # when any process last did
        self.generation = 0  # the command may run one training after another

    @property
    def live(self) -> list[Process]:
        return [process for process in self.ranks.values() if not process.is_gone]

    @property
    def others(self) -> list[Process]:
        """Trainers beside the ranks, as in a pool."""
        return [p for p in self.processes.values() if p.begun.is_member and not (p.is_gone or self.is_rank(p))]

    @property
    def has_failures(self) -> bool:
        return any(self.is_rank(process) and (process.status or process.raised) for process in self.has_ended)

    def is_rank(self, process: Process) -> bool:
        """Not so a helper, or one of several trainers that have nothing to do with each other."""
        return self.ranks.get(process.rank) is process

    def take(self, key: tuple[str, str], node: str | None, pulse: Pulse, now: float) -> Process | None:
        if isinstance(pulse, Begun):
            return self._enter(key, node or pulse.host, pulse, now)
        if (process := self.processes.get(key)) is None:
            return None
        match pulse:
            case Still() | Seen(state="running") if process.was_woken:
                pass
            case Stepped():
                process.step, process.still, process.raised = pulse.step, None, None
                process.heard = process.stepped = self.stepped = now
            case Still():
                process.still, process.heard = pulse, now
                process.stack = process.stack if pulse.stack is None else pulse.stack
            case Dumped():
                process.stack, process.was_woken = pulse.stack, process.stopped is not None
            case Parked():
                process.is_parked = True
            case Raised():
                process.raised, process.error_kind = pulse, signature_of_error(pulse.printed, self._catalogue)
                if pulse.is_fatal:
                    process.end(now, pulse.time)
            case Reaped() if process.status is None:
                process.status, process.is_gone = pulse.status, True
                process.end(now, process.raised.time if process.raised else pulse.time)
            case Seen():
                process.stopped = now if pulse.state == "stopped" else None
                if pulse.state == "gone":
                    process.is_gone, process.after_oom_kill = True, pulse.after_oom_kill
                    process.end(now, process.raised.time if process.raised else pulse.time)
        if process.ended is not None:
            self.has_ended.add(process)
        return process

    def _enter(self, key: tuple[str, str], node: str, begun: Begun, now: float) -> Process:
        process = self.processes.get(key)
        if process is None or process.is_gone:
            process = self.processes[key] = Process(begun, node, now, begun.rank is not None and not begun.is_member)
        if self.is_rank(process):
            del self.ranks[process.rank]
        process.begun = begun
        if begun.rank is not None:
            holder = self.ranks.get(begun.rank)
            if holder is not None and holder.begun.is_member and holder.ended is not None:
                self.generation += 1
                self.ranks = {rank: other for rank, other in self.ranks.items() if other.ended is None}
                self.has_ended.clear()
            elif holder is not None and holder.ended is None and (holder.begun.is_member or not begun.is_member):
                return process
            self.ranks[begun.rank] = process
        return process
