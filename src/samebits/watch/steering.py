"""Steers one attempt from its launch until all its processes have ended."""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..model.pulses import PREEMPTING, Control, Done, Drilled, Holding, Pulse, Signalled
from ..model.statuses import signal_name
from ..model.wording import duration
from . import orders
from .alarms import CANCELLING, Alarms
from .attempt import Attempt
from .fleet import Fleet, Joined, Lost
from .incidents import Incident, Kind
from .making_way import MakingWay
from .roster import Process
from .telling import say

_CALM_TICK, _ALERT_TICK, _SAVE_TICK = 0.25, 0.02, 0.004  # ranks also wake us
_SAVE_PATIENCE_SECONDS = 1
_CULPRIT_SECONDS = 10  # for a failed rank's traceback and exit handlers
_OWN_END_SECONDS = 10  # for a command that will not be restarted to end by itself, with its own status
_SAVE_SECONDS, _ORDER_SECONDS, _SELF_TEST_SECONDS = 600, 90, 180


@dataclass(frozen=True)
class Listener:
    """The loop's part."""

    on_join: Callable[[str], None]
    on_drill: Callable[[Drilled], None]
    on_tick: Callable[[list[Incident]], None]


class Steering:
    def __init__(
        self, attempt: Attempt, fleet: Fleet, alarms: Alarms, control: Control, grace: float, listener: Listener
    ) -> None:
        self.attempt, self._fleet, self._alarms, self._listener = attempt, fleet, alarms, listener
        self.control, self._grace = control, grace
        self.making_way: MakingWay | None = None
        self.fatal: list[Incident] = []
        self.is_stopping = self._is_insistent = False
        self.is_always_gated = False
        self._done: dict[str, Done] = {}

    @property
    def status(self) -> int | None:
        return self.attempt.status(self._alarms.now)

    @property
    def is_told_to_end(self) -> bool:
        return self.making_way is not None and self.making_way.is_for_the_job

    def run(self) -> None:
        """Until the job has ended, or must."""
        self.wait(lambda: self.fatal or self._has_ended(), float("inf"))

    def stop(self, is_last: bool) -> int | None:
        """End what is left of the job, without cutting a save short. Returns the command's own status, if any."""
        self.is_stopping, attempt = True, self.attempt
        if self.status is None:
            self._steer(stop="halt")
            if any(incident.kind is Kind.FAILURE for incident in self.fatal):
                blamed = {rank for incident in self.fatal for rank in incident.finding.ranks or ()}
                failing = [process for process in attempt.roster.has_ended if process.begun.rank in blamed]
                self.wait(lambda: all(process.is_gone for process in failing), _CULPRIT_SECONDS)
                self.wait(lambda: self.status is not None, _OWN_END_SECONDS * is_last)
        if self.status != 0:
            self._steer(stop="halt")
            self.tick(0)
            patience = _OWN_END_SECONDS if any(each.kind is Kind.HANG for each in self.fatal) else _SAVE_SECONDS
            self.wait(lambda: not attempt.storing.is_script_busy(self._alarms.now), patience)
        status = self.status
        self.ask(orders.Stop(kills=bool(self.fatal) or status != 0))
        return status

    def ask(self, order: orders.Order, *names: str) -> dict[str, Done]:
        """Give an order, and wait until it is carried out."""
        self._done, asked = {}, names or self._fleet.names
        self._fleet.order(order, *names)
        self.tick(0)
        patience = _SELF_TEST_SECONDS if isinstance(order, orders.SelfTest) else _ORDER_SECONDS
        self.wait(lambda: all(name in self._done or name not in self._fleet.names for name in asked), patience)
        return self._done

    def wait(self, is_met: Callable[[], object], seconds: float) -> None:
        deadline = self._alarms.now + seconds
        while not (is_met() or self._is_insistent) and self._alarms.now < deadline:
            self.tick(min(self._tick_seconds(), deadline - self._alarms.now))

    def _tick_seconds(self) -> float:
        storing, now = self.attempt.storing, self._alarms.now
        if (
            self.control.gated
            and storing.asked > self.control.agreed
            and now - storing.asked_at < _SAVE_PATIENCE_SECONDS
        ):
            return _SAVE_TICK  # a rank waits to save until the slowest has ended the step
        is_ending = self.is_stopping and self.attempt.statuses
        return _ALERT_TICK if is_ending or self.making_way or self.attempt.roster.has_failures else _CALM_TICK

    def tick(self, seconds: float) -> None:
        self._alarms.sleep(seconds, self._fleet.sockets())
        now, attempt = self._alarms.now, self.attempt
        for number in self._alarms.take():
            self._on_signal(number, None)
        for node, source, pulse in self._fleet.news():
            process = attempt.take(node, self._fleet.is_linked, source, pulse, now)
            if process is not None or not source:
                self._on_pulse(node, process, pulse)
        found = attempt.look(now, expects_an_end=self.is_stopping or bool(self.fatal) or self.is_told_to_end)
        self.fatal += [incident for incident in found if incident.is_fatal]
        if not self.is_stopping:
            self._make_way()
        self._answer_saves()
        self._listener.on_tick(found)

    def _on_pulse(self, node: str, process: Process | None, pulse: Pulse) -> None:
        match pulse:
            case Done():
                self._done[node] = pulse
            case Joined() if not self.is_stopping:
                self._listener.on_join(node)
            case Lost() if not self.is_stopping and self.attempt.statuses.get(node, 0) is None:
                self.attempt.lose(node)
            case Signalled():
                self._on_signal(pulse.number, process)
            case Holding() if process and self.making_way:
                self.making_way.limits[process.rank] = pulse.step
            case Drilled():
                self._listener.on_drill(pulse)

    def _on_signal(self, number: int, process: Process | None) -> None:
        if number not in (*PREEMPTING, *CANCELLING):
            self._fleet.order(orders.Signal(number))
            return
        if process is not None and (self.is_stopping or self.fatal or self.attempt.roster.has_failures):
            return  # the launcher is ending the survivors
        way = self.making_way = self.making_way or MakingWay(number, self._alarms.now, self._grace)
        if process is not None:
            way.ranks.add(process.rank)
            return
        self._is_insistent |= number == signal.SIGINT and way.is_for_the_job
        way.is_for_the_job = True
        if number in CANCELLING:
            way.signal, way.is_passed_on = number, False
        elif way.is_passed_on and number != way.signal:
            self._fleet.order(orders.Signal(number))

    def _make_way(self) -> None:
        if (way := self.making_way) is None:
            return
        if way.signal in PREEMPTING and self.attempt.with_checkpointer and not way.is_saving:
            way.is_saving = True
            say(f"got {signal_name(way.signal)}; the job has {duration(self._grace)} to come to a save.")
        elif not way.is_passed_on and (way.signal in CANCELLING or not way.is_saving):
            way.is_passed_on = True
            self._fleet.order(orders.Signal(way.signal))
        elif (
            way.signal == signal.SIGUSR1
            and not way.is_saving
            and (self.attempt.roster.stepped or 0) > way.since + way.grace
        ):
            self.making_way = None  # to this job, the signal means something else
        elif self.status and not (way.is_saving or way.has_reached_ranks):  # a shell has died of it, and told nobody
            way.has_reached_ranks = True
            self._fleet.order(orders.Signal(way.signal, is_for_ranks=True))
        if way.is_saving:
            way.choose_target(self.attempt.roster)
            self._steer(stop="save", signal=way.signal, target=way.target)

    def _has_ended(self) -> bool:
        """The signal may have ended the launcher too, and the ranks can save without it."""
        way, attempt = self.making_way, self.attempt
        if way is None or way.signal in CANCELLING:
            return self.status is not None
        if not way.is_saving:
            is_overdue = self._alarms.now > way.since + way.grace
            return self.status is not None and (not attempt.roster.live or is_overdue)
        is_beyond_saving = self.status is not None and (attempt.roster.has_failures or not attempt.roster.live)
        return is_beyond_saving or way.is_done(attempt.storing, attempt.course.agreed, self._alarms.now)

    def _answer_saves(self) -> None:
        """The control file is only rewritten when some rank is waiting for it."""
        course, control = self.attempt.course, self.control
        is_gated = self.is_always_gated or course.is_spoilt or course.replicas.is_comparing
        is_awaited = self.attempt.storing.asked > control.agreed or course.agreed < control.agreed
        offset = course.replay.offset if course.replay else None
        self._steer(gated=is_gated, agreed=course.agreed if is_awaited else control.agreed, offset=offset)

    def _steer(self, **changes: object) -> None:
        if any(getattr(self.control, name) != value for name, value in changes.items()):
            self.control = replace(self.control, **changes)  # type: ignore[arg-type]
            self._fleet.order(orders.Steer(self.control))
