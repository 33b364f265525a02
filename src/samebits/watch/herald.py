"""Enters what an attempt brings in the ledger, and tells of it as it happens."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from ..model.pulses import Drilled
from ..model.wording import ranks_in_words
from . import orders, recoveries
from .attempt import Attempt
from .chronicle import Chronicle
from .course import Course
from .detectors.hangs import Hangs
from .detectors.replicas import settle_first_partings
from .drills import describe
from .fleet import Fleet
from .incidents import Incident, Kind
from .ledger import JobFolder
from .metrics import Gauges
from .policy import Decision
from .summary import presentable
from .telling import Teller, say

_SAVE_LEDGER_SECONDS = 5


class Herald:
    def __init__(
        self, folder: JobFolder, fleet: Fleet, teller: Teller, gauges: Gauges, decide: Callable[[Incident], Decision]
    ) -> None:
        self._folder, self._ledger, self._fleet = folder, folder.ledger, fleet
        self._teller, self._gauges, self._decide = teller, gauges, decide
        self._chronicle = Chronicle(folder.ledger, folder.history)
        self._begun: Course | None = None
        self._suspicion: Incident | None = None
        self._launched, self._is_dirty = 0.0, False

    def on_launch(self) -> None:
        self._launched, self._suspicion = time.time(), None
        self._chronicle.on_launch(self._launched)
        self._teller.event("launch", attempt=self._ledger.attempts)

    def on_drill(self, pulse: Drilled) -> None:
        self._ledger.drilled.append(describe(pulse.drill))
        self._teller.event("drill", drill=describe(pulse.drill), caused=pulse.time)
        self._is_dirty = True

    def on_tick(self, attempt: Attempt, hangs: Hangs, found: list[Incident]) -> None:
        course, ledger = attempt.course, self._ledger
        if course.replay is not None:
            if course is not self._begun:
                self._on_first_step(course, hangs)
            if course.replay.is_over:
                self.prove(course)
        if course.offset is not None:
            self._is_dirty |= attempt.storing.note_in_ledger(course.offset, course.agreed)
            self._chronicle.on_saves(attempt.storing.new_times(), course.offset)
        if ledger.is_running and attempt.statuses:
            self._chronicle.on_tick(course, time.time())
        for incident in found:
            if incident.kind is not Kind.HANG:  # which is told once the stacks of silent ranks are in
                self.tell(incident)
        if course.agreed:
            settle_first_partings(ledger.incidents)
        self._follow_suspicion(attempt)
        self._show(attempt)
        if self._is_dirty and time.time() - ledger.updated > _SAVE_LEDGER_SECONDS:
            self._is_dirty = False
            self._folder.save()

    def tell(self, incident: Incident) -> None:
        known = self._ledger.incidents
        if not incident.ends_attempt and any(
            (i.kind, i.signature) == (incident.kind, incident.signature) for i in known
        ):
            return
        incident.attempt = incident.attempt or self._ledger.attempts
        incident.finding = presentable(replace(incident.finding, time=incident.finding.time or time.time()))
        for earlier in known if incident.kind is Kind.DRIFT else ():
            if (earlier.kind, earlier.finding.step) == (Kind.CORRUPTION, incident.finding.step):
                earlier.amend(cause=incident.finding.cause, advice="It came again, so the program does it.")
        known.append(incident)
        incident.amend(action=self._decide(incident).action)
        self._teller.finding("incident", incident.finding)
        self._folder.save()

    def prove(self, course: Course) -> None:
        if outcome := recoveries.note_proof(self._ledger, course):
            say(f"{outcome.summary}.")
            self._teller.event("replay", **vars(outcome))
            self._is_dirty = True

    def note_the_rest(self, course: Course) -> None:
        if slower := sorted(course.stragglers.with_more_data):
            longer = max(course.stragglers.with_more_data.values())
            self._ledger.note(f"More data may explain why {ranks_in_words(slower)} took up to {longer:.0%} longer.")
        if course.replicas.has_given_up:
            self._ledger.note("The ranks went separate ways by design, so they were not compared to the end.")

    def _on_first_step(self, course: Course, hangs: Hangs) -> None:
        assert course.replay is not None
        is_new_attempt = self._begun is None or self._launched > self._begun.first_time
        self._begun, ledger, offset, self._is_dirty = course, self._ledger, course.replay.offset, True
        if not course.replay.is_placed:  # another training, whose steps say nothing of the earlier checkpoints
            ledger.saves = []
        if not is_new_attempt:
            return
        hangs.learn_start_up(course.first_time - self._launched)
        endings = recoveries.earlier_endings(ledger)
        recoveries.note_time_lost(endings, course.replay.first_time, course.first_time)
        if ledger.start_up is None:
            ledger.start_up = (endings[0].time if endings else course.first_time) - ledger.began
        if ledger.recorded_from is None:
            ledger.recorded_from = offset
        is_placed = course.replay.is_placed
        self._fleet.order(orders.Resumed(offset - ledger.recorded_from if is_placed else -1))
        self._teller.event("training", attempt=ledger.attempts, after=offset, ranks=len(course.last))
        if endings and is_placed:
            restored = course.restored
            source = " from shared memory" if restored and restored.is_in_memory else ""
            say(f"the job goes on after step {offset}{source}." if offset else "the job begins again from step 1.")
            endings[-1].add_fact("resumed", f"after step {offset}{source}" if offset else "from the beginning")

    def _follow_suspicion(self, attempt: Attempt) -> None:
        before, self._suspicion = self._suspicion, attempt.suspicion
        if self._suspicion is not None and before is None and not self._suspicion.is_fatal:
            finding = replace(self._suspicion.finding, time=time.time(), action="none")
            self._teller.finding("suspicion", presentable(finding))
        elif self._suspicion is None and before is not None:
            say("the job has moved again, so it was no hang.")
            self._teller.event("cleared")
            self._ledger.note(f"A pause at step {before.finding.step} looked like a hang, and ended by itself.")

    def _show(self, attempt: Attempt) -> None:
        gauges, course = self._gauges, attempt.course
        gauges.ranks, gauges.is_suspected = len(attempt.roster.live), attempt.suspicion is not None
        if course.last:
            gauges.step, gauges.stepped, gauges.step_seconds = course.reached, course.last[0].time, course.step_seconds
