"""Launches the job, and after each attempt does what the policy says."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path

from ..diagnose.catalogue import Catalogue
from ..model.findings import Finding, Report
from ..model.pulses import Control, Drill
from ..model.statuses import shell_status
from ..model.wording import count, duration, listed
from . import DEFAULT_GRACE, DEFAULT_HANG_TIMEOUT, DEFAULT_RESTARTS, orders, policy, recoveries
from .alarms import CANCELLING, Alarms
from .attempt import Attempt
from .course import Wishes
from .detectors.hangs import Hangs, stacks_of
from .drills import describe
from .fleet import Fleet
from .herald import Herald
from .incidents import Incident, Kind
from .launchers import Torchrun
from .ledger import JobFolder
from .metrics import Gauges
from .placement import Placement
from .policy import Decision, Verb
from .setting_aside import distrust, set_aside_cut_short
from .steering import Listener, Steering
from .summary import GAVE_UP, Ending, report_of
from .telling import Teller, say


@dataclass(frozen=True)
class Options:
    max_restarts: int = DEFAULT_RESTARTS
    hang_timeout: float = DEFAULT_HANG_TIMEOUT
    grace: float = DEFAULT_GRACE
    replays: bool = False
    drills: tuple[Drill, ...] = ()
    exclude_file: str | None = None
    compares_replicas: bool = True
    catalogue: Catalogue | None = None


class Loop:
    def __init__(
        self,
        options: Options,
        torchrun: Torchrun | None,
        folder: JobFolder,
        fleet: Fleet,
        alarms: Alarms,
        teller: Teller,
        gauges: Gauges,
        aside: Path,
    ) -> None:
        self._options, self._folder, self._ledger = options, folder, folder.ledger
        self._fleet, self._alarms, self._teller, self._aside = fleet, alarms, teller, aside
        self._herald, self._hangs = Herald(folder, fleet, teller, gauges, self._decide), Hangs(options.hang_timeout)
        self._placement = Placement(torchrun, folder, fleet, options.exclude_file)
        self._prepare()

    def run(self) -> Report:
        self._note_interruption()
        ending = self._pause()
        while ending is None:
            self._launch()
            self._steering.run()
            ending = self._conclude() or self._pause()
        return self._report(ending)

    def _prepare(self) -> None:
        """Between attempts, there is one without processes, so that signals and nodes are still heard."""
        ledger, options = self._ledger, self._options
        self._attempt = attempt = Attempt(
            ledger,
            self._folder.history,
            self._hangs,
            Wishes(self._replays, options.compares_replicas),
            options.catalogue,
        )
        drills = tuple(d for d in options.drills if d.fault == "slow" or describe(d) not in ledger.drilled)
        control = Control(ledger.attempts, drills=drills, distrusted=tuple(ledger.distrusted))
        listener = Listener(self._on_join, self._herald.on_drill, lambda found: self._on_tick(attempt, found))
        self._steering = Steering(attempt, self._fleet, self._alarms, control, options.grace, listener)
        self._steering.is_always_gated, self._steering.is_stopping = options.replays, True

    def _on_tick(self, attempt: Attempt, found: list[Incident]) -> None:
        self._herald.on_tick(attempt, self._hangs, found)

    def _launch(self) -> None:
        self._ledger.attempts += 1
        self._ledger.is_running, self._ledger.has_given_up = True, False
        self._prepare()
        self._steering.is_stopping = False
        self._herald.on_launch()
        for name in reversed(self._fleet.names):
            self._launch_on(name)
        self._folder.save()

    def _on_join(self, name: str) -> None:
        """A job that has shrunk does not expect it, and takes it in at its next restart."""
        if not self._placement.has_fewer_nodes:
            self._launch_on(name)

    def _launch_on(self, name: str) -> None:
        shape, ledger = self._placement.shape_on(name), self._ledger
        self._attempt.statuses[name] = None
        launch = orders.Launch(self._steering.control, shape, self._options.max_restarts > 0, ledger.attempts > 1)
        self._fleet.order(launch, name)

    def _replays(self, step: int) -> bool:
        done = [incident.finding.step for incident in self._ledger.incidents if incident.kind is Kind.LOSS]
        return self._options.replays and step not in done and len(done) < self._options.max_restarts

    def _decide(self, incident: Incident) -> Decision:
        rules = self._placement.rules_for(incident, self._options.max_restarts, len(self._attempt.roster.ranks))
        return policy.decide([*(other for other in self._ledger.incidents if other is not incident), incident], rules)

    def _conclude(self) -> Ending | None:
        """Ends the attempt. None if another is to follow."""
        steering, attempt = self._steering, self._attempt
        for hang in [incident for incident in steering.fatal if incident.kind is Kind.HANG]:
            steering.ask(orders.Dump())
            hang.amend(stacks=stacks_of(attempt.roster.ranks.values()))
            self._herald.tell(hang)
        if attempt.suspicion is not None and not steering.fatal and steering.making_way is not None:
            self._herald.tell(attempt.suspicion)
        verbs = {self._decide(incident).verb for incident in steering.fatal}
        status = steering.stop(is_last=not verbs.isdisjoint((Verb.EXIT, Verb.GIVE_UP, Verb.MOVE)))
        way, course, self._ledger.is_running = steering.making_way, attempt.course, False
        if course.replay is not None or not (steering.fatal or way):
            self._herald.prove(course)
        self._herald.note_the_rest(course)
        if steering.fatal or way:
            self._set_aside(steering.fatal)
        has_made_way = way is not None and (way.is_passed_on or way.saved_step(attempt.storing) is not None)
        if status == 0 and not steering.fatal and not has_made_way:
            how = f"finished {count(course.reached, 'step')}" if course.last else "ended"
            return Ending(0, f"The job {how}", is_finished=True)
        if way is not None and (way.is_for_the_job or not steering.fatal):
            incident = way.incident(attempt.storing, course.offset, course.reached)
            incident.reached = course.reached
            self._herald.tell(incident)
            if way.is_for_the_job:
                return self._made_way(incident, status)
            steering.fatal.append(incident)
        return self._recover(max(reversed(steering.fatal), key=lambda i: i.kind is not Kind.LOSS), status)

    def _made_way(self, incident: Incident, status: int | None) -> Ending:
        way = self._steering.making_way
        assert way is not None
        status = shell_status(status if status is not None and way.is_passed_on else -way.signal)
        if any(other.trusted is not None for other in self._steering.fatal):
            status = status or 128 + way.signal
        if way.signal in CANCELLING:
            incident.amend(action="none")
            return Ending(status, "The job was cancelled", is_finished=True)
        return Ending(status, "The job has made way. The same command goes on with it")

    def _set_aside(self, incidents: list[Incident]) -> None:
        places = set_aside_cut_short(self._attempt.storing.unfinished, self._aside)
        for incident in incidents:
            if incident.trusted is not None:
                self._folder.history.distrust_after(incident.trusted)
                places += distrust(self._ledger, incident.trusted, self._aside)
        if places:
            text = listed([place if "://" in place else os.path.relpath(place) for place in places])
            if incidents:
                incidents[0].add_fact("set aside", text)
            say(f"set aside, as cut short or not to be trusted: {text}")

    def _recover(self, incident: Incident, status: int | None) -> Ending | None:
        self._placement.ask_the_kernels(incident, self._steering, self._options.hang_timeout)
        if self._options.max_restarts:
            self._placement.examine(incident, self._steering)
        decision = self._decide(incident)
        incident.amend(action=decision.action)
        self._teller.event("decision", verb=decision.verb.value, reason=decision.reason, delay=decision.delay)
        own_status = shell_status(1 if status is None else status)
        if decision.verb in (Verb.SHRINK, Verb.MOVE):
            self._placement.exclude(incident, decision)
        if decision.verb is Verb.MOVE:
            return Ending(own_status or 1, f"The job must go on elsewhere: {decision.reason}")
        if decision.verb is Verb.EXIT and incident.kind is Kind.FAILURE:
            return Ending(own_status, f"The job failed, and {decision.reason}")
        if decision.verb in (Verb.EXIT, Verb.GIVE_UP):
            self._ledger.has_given_up = True
            return Ending(GAVE_UP, f"samebits gave up: {decision.reason}")
        self._ledger.not_before = time.time() + decision.delay
        self._folder.save()
        after = f" in {duration(decision.delay)}" * bool(decision.delay)
        say(f"restarting{after}" + (f": {decision.reason}." if decision.reason else "."))
        return None

    def _pause(self) -> Ending | None:
        """The back-off. A signal ends it, and the watch."""
        steering = self._steering
        steering.wait(lambda: steering.is_told_to_end, min(self._ledger.not_before - time.time(), policy.LONGEST_DELAY))
        if (way := steering.making_way) is None or not way.is_for_the_job:
            return None
        self._herald.tell(incident := way.incident(self._attempt.storing, None, 0))
        return self._made_way(incident, None)

    def _note_interruption(self) -> None:
        ledger, history = self._ledger, self._folder.history
        if ledger.attempts:
            say(f"going on with an earlier job, which has had {count(ledger.attempts, 'start')}.")
        if ledger.is_running:
            self._set_aside([incident for incident in ledger.incidents if incident.attempt == ledger.attempts])
            last = history.get(history.end - 1)
            summary = "The watch itself was ended without warning, as when its node fails."
            finding = Finding("killed", summary, history.end or None, action="restart", time=last and last.time)
            self._herald.tell(Incident(Kind.INTERRUPTION, finding))

    def _report(self, ending: Ending) -> Report:
        ledger, course, history, now = self._ledger, self._attempt.course, self._folder.history, time.time()
        last = history.get(history.end - 1)
        for drill in self._options.drills:
            if describe(drill) not in ledger.drilled and ending.is_finished:
                ledger.note(f"The drill {describe(drill)} never came about.")
        compared = "replicas compared at each step" if course.replicas.groups else "no replicas to compare"
        covered = f"{count(len(course.last), 'rank')}, {compared}" if course.last else ""
        self._folder.save()
        # After the ledger is saved, since a requeue will know better.
        recoveries.note_time_lost([i for i in ledger.incidents if i.ends_attempt], last.time if last else 0, now)
        self._teller.event("end", status=ending.status, summary=ending.how)
        self._folder.is_finished = ending.is_finished
        return report_of(ledger, ending, course.reached if course.last else max(history.end - 1, 0), now, covered)
