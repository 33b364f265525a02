"""Which nodes and devices the job runs on, whether it can do without one, and whether one is fit."""

from __future__ import annotations

import time

from ..diagnose.own import failure_of
from . import orders, policy
from .fleet import Fleet
from .incidents import Incident
from .kernel_log import with_its_cause
from .launchers import Shape, Torchrun
from .ledger import JobFolder
from .policy import Decision, Rules, Verb
from .steering import Steering
from .summary import Ending, report_of
from .telling import say

_REJOIN_SECONDS = 60  # for a lost node's watch to come back, as a new pod would


class Placement:
    def __init__(self, torchrun: Torchrun | None, folder: JobFolder, fleet: Fleet, exclude_file: str | None) -> None:
        self._torchrun, self._history, self._ledger = torchrun, folder.history, folder.ledger
        self._fleet, self._exclude_file = fleet, exclude_file
        self.has_fewer_nodes = False

    def shape_on(self, name: str) -> Shape:
        if self.has_fewer_nodes:
            return Shape(len(self._fleet.names), self._fleet.names.index(name))
        devices = (device for node, device in self._ledger.excluded if node == name and device is not None)
        return Shape(without=tuple(devices))

    def rules_for(self, incident: Incident, max_restarts: int, ranks: int) -> Rules:
        torchrun, last = self._torchrun, self._history.get(self._history.end - 1)
        if self._fleet.is_linked:  # the leader's node has the rendezvous
            can_go = incident.finding.node not in (None, self._fleet.own_name)
        else:
            is_one_of_several = incident.device is not None and ranks > 1
            can_go = is_one_of_several and not incident.failed_test and torchrun is not None and torchrun.nodes == 1
        can_shrink = can_go and torchrun is not None and last is not None and last.is_invariant
        return Rules(max_restarts, not self._fleet.is_linked, can_shrink, can_move=self._exclude_file is not None)

    def ask_the_kernels(self, incident: Incident, steering: Steering, hang_timeout: float) -> None:
        before = incident.finding
        if failure_of(before).is_symptom:
            told = {node: done.problems for node, done in steering.ask(orders.ReadKernelLog()).items()}
            incident.finding = with_its_cause(before, told, hang_timeout * (before.cause == "hang"))
            if incident.finding is not before:
                say(f"{incident.finding.cause}, by the kernel's log: {incident.finding.summary}")

    def examine(self, incident: Incident, steering: Steering) -> None:
        """Wait for a node that has gone, or test one that has failed before."""
        node, fleet = incident.finding.node, self._fleet
        if node is None:
            return
        if fleet.is_linked and node not in fleet.names:

            def is_back() -> bool:
                return len(fleet.names) > len(steering.attempt.statuses)

            steering.wait(lambda: is_back() or steering.is_told_to_end, _REJOIN_SECONDS)
            incident.failed_test = () if is_back() or steering.is_told_to_end else ("it has not come back",)
        elif node in fleet.names and policy.wants_self_test(self._ledger.incidents):
            done = steering.ask(orders.SelfTest(), node).get(node)
            incident.failed_test = ("it does not answer",) if done is None else done.problems
            incident.add_fact("self-test", "; ".join(incident.failed_test) or "passed")

    def exclude(self, incident: Incident, decision: Decision) -> None:
        node, incident.has_shrunk = incident.finding.node or "", decision.verb is Verb.SHRINK
        is_device = incident.has_shrunk and not self._fleet.is_linked
        self._ledger.excluded.append((node, incident.device if is_device else None))
        incident.add_fact("excluded", decision.reason + "; the job goes on without it" * incident.has_shrunk)
        if self._exclude_file and not is_device:
            try:
                with open(self._exclude_file, "a", errors="replace") as file:
                    print(node, file=file)
            except OSError as error:
                say(f"cannot write {self._exclude_file}: {error.strerror}. Keep the job off {node} in another way.")
        if incident.has_shrunk and not is_device:
            self.has_fewer_nodes = True
            ending = Ending(0, f"The job goes on without this node: {decision.reason}")
            report = report_of(self._ledger, ending, incident.reached, time.time(), "")
            self._fleet.dismiss(orders.Finish(0, report), node)
