"""All that is heard of one start of the job, and the incidents in it. It gives no orders and starts nothing."""

from __future__ import annotations

from dataclasses import replace

from ..diagnose.catalogue import Catalogue
from ..model.findings import Finding
from ..model.pulses import Blind, Closed, Disputed, Pulse, Reaped, Restored, Stepped
from ..model.wording import ranks_in_words
from .course import Course, Wishes
from .detectors.endings import first_failure
from .detectors.hangs import Hangs
from .history import History
from .incidents import Incident, Kind
from .ledger import Ledger
from .roster import Process, Roster
from .storing import Storing

_HANG_LOOK_SECONDS = 0.5
_ALIVE_SECONDS = 3  # since a rank was heard of, if its command has ended without it
_MORE_NEWS_SECONDS = 0.4  # from other nodes, or of a signal that all processes are getting
_WATCHDOGS = ("complaints", "status -6")  # how a job ends when a collective times out, on gloo and on NCCL


class Attempt:
    def __init__(
        self, ledger: Ledger, history: History, hangs: Hangs, wishes: Wishes, catalogue: Catalogue | None = None
    ) -> None:
        self._ledger, self._history, self._hangs, self._wishes = ledger, history, hangs, wishes
        hangs.forget_pause()
        self.roster, self._generation = Roster(catalogue), 0
        self._begin_training()
        self.statuses: dict[str, int | None] = {}  # of each node's command
        self.suspicion: Incident | None = None
        self.with_checkpointer: set[int] = set()
        self._found: list[Incident] = []
        self._failed_at = self._looked = 0.0
        self._blind_until = -1.0

    def _begin_training(self) -> None:
        self.course = Course(self._history, self._ledger, self._wishes)
        self.storing = Storing(self._ledger)

    def status(self, now: float) -> int | None:
        """The command's, once it has failed on any node or ended on all."""
        if failed := next(filter(None, self.statuses.values()), None):
            is_whole_story = len(self.statuses) == 1 and not (self.with_checkpointer and self.roster.live)
            return failed if is_whole_story or now - self._failed_at > _MORE_NEWS_SECONDS else None
        if None in self.statuses.values():
            return None
        return None if any(now - process.heard < _ALIVE_SECONDS for process in self.roster.live) else 0

    def take(self, node: str, is_linked: bool, source: str, pulse: Pulse, now: float) -> Process | None:
        """Returns the process, if it is a rank."""
        if isinstance(pulse, Blind):
            self._blind_until = float("inf") if source else now + 60
            self._ledger.note(f"Part of the job could not be watched, so hangs were only reported: {pulse.reason}.")
        if not source:
            if isinstance(pulse, Reaped):
                self.statuses[node] = pulse.status
                self._failed_at = self._failed_at or now * bool(pulse.status)
            return None
        process = self.roster.take((node, source), node if is_linked else None, pulse, now)
        if process is None or not self.roster.is_rank(process):
            return None
        if self.roster.generation != self._generation:
            self._found += self._judge_steps(now, has_succeeded=True)
            self._generation = self.roster.generation
            self._ledger.saves, self._ledger.has_several_trainings = [], True  # its steps count from 1 again
            self._begin_training()
        if isinstance(pulse, Stepped):
            self.course.take(pulse, process.begun.world_size, now)
        elif isinstance(pulse, Closed):
            self.with_checkpointer.discard(process.rank)
        elif isinstance(pulse, Disputed):
            self._on_dispute(process, pulse, now)
        else:
            if isinstance(pulse, Restored):
                self._on_restore(process, pulse)
            self.storing.take(process, pulse, now)
        return process

    def lose(self, node: str) -> None:
        self.statuses.pop(node, None)
        ranks = tuple(sorted(process.rank for process in self.roster.live if process.node == node))
        summary = f"The watch on {node} has gone" + (f", and with it {ranks_in_words(ranks)}." if ranks else ".")
        finding = Finding("killed", summary, self.course.reached + 1, ranks or None, node=node)
        self._found.append(Incident(Kind.FAILURE, finding, True, f"lost {node}"))

    def look(self, now: float, expects_an_end: bool) -> list[Incident]:
        """What is new. Once the job has been told to end, its endings and pauses are no news."""
        status = self.status(now)
        found, self._found = [*self._judge_steps(now, status == 0), *self._found], []
        if not (expects_an_end or any(incident.is_fatal for incident in found)):
            found += filter(None, [self._failure(now, status) or self._hang(now)])
        for incident in found:
            self._place(incident)
        return found

    def _judge_steps(self, now: float, has_succeeded: bool) -> list[Incident]:
        course, before = self.course, self.course.agreed
        found = course.advance(now, len(self.roster.ranks), has_succeeded)
        if course.agreed > before and course.step_seconds:
            self._hangs.learn_step(course.step_seconds)
        if course.ranks and course.offset is not None and not course.is_spoilt:
            groups = [[course.ranks[place] for place in group] for group in course.replicas.groups]
            if changed := self.storing.changed_before_save(groups, course.offset):
                found.append(changed)
                course.is_spoilt = True
        return found

    def _on_restore(self, process: Process, pulse: Restored) -> None:
        self.with_checkpointer.add(process.rank)
        course, seen = self.course, [save.step for save in self._ledger.saves if save.path == pulse.path]
        if course.restored is None or (pulse.path and not course.restored.path) or (seen and not course.is_label_sure):
            course.restored = replace(pulse, label=seen[-1]) if seen else pulse
            course.is_label_sure = bool(seen) or pulse.path is None

    def _on_dispute(self, process: Process, pulse: Disputed, now: float) -> None:
        self._found += self._judge_steps(now, has_succeeded=False)
        if self.course.is_spoilt:
            return
        self.course.is_spoilt, done = True, (self.course.offset or 0) + process.step
        cause = "unknown" if "does not repeat" in pulse.text else "corruption"
        summary = f"An audit has failed: {pulse.text.rstrip('.')}."
        finding = Finding(cause, summary, done + 1, pulse.ranks or None)
        trusted = max(done - pulse.doubted, 0)
        self._found.append(Incident(Kind.CORRUPTION, finding, True, f"audit {pulse.ranks}", trusted=trusted))

    def _failure(self, now: float, status: int | None) -> Incident | None:
        if not self.roster.has_ended and not status:
            return None
        failure = first_failure(self.roster, now, status, self.course.offset)
        if failure and self.suspicion and self.suspicion.finding.ranks and failure.signature in _WATCHDOGS:
            failure, self.suspicion.is_fatal = self.suspicion, True
            failure.add_fact("evidence", "the waiting ranks' own timeout has ended the job")
        return failure

    def _hang(self, now: float) -> Incident | None:
        if now - self._looked < _HANG_LOOK_SECONDS:
            return None
        self._looked, hang = now, self._hangs.look(self.roster, now, self.course.offset)
        if hang is not None and now < self._blind_until:
            hang.is_fatal = False
        self.suspicion = hang and self._place(hang)
        return hang if hang and hang.is_fatal else None

    def _place(self, incident: Incident) -> Incident:
        blamed = [self.roster.ranks[rank] for rank in incident.finding.ranks or () if rank in self.roster.ranks]
        if len({process.node for process in blamed}) == 1:
            incident.amend(node=blamed[0].node)
            incident.device = blamed[0].begun.local_rank if len(blamed) == 1 else None
        incident.attempt, incident.reached = self._ledger.attempts, self.course.reached
        return incident
