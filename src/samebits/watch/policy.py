"""What to do about a job, as a pure function of its incidents (docs/reference/recovery.md)."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.wording import count
from . import DEFAULT_RESTARTS
from .incidents import Incident, Kind

DAY, WEEK = 86_400, 7 * 86_400
_REPEATS = 3  # of one fault at one step, after which it counts as the program's
LONGEST_DELAY = 300
# What a fault says against its node. Errors of the program say nothing, and they are most failures.
_STRIKES = {"killed": 2, "crash": 2, "hang": 2, "corruption": 3, "gpu-fault": 3, "link-fault": 3}
_TESTED_FROM, _UNFIT_FROM = 3, 6


class Verb(str, enum.Enum):
    GO_ON = "go-on"
    RESTART = "restart"
    SHRINK = "shrink"  # restart without the node, or on a single node without the device
    MOVE = "move"  # exit, for the scheduler to start the job elsewhere
    EXIT = "exit"  # with the job's own status
    GIVE_UP = "give-up"


@dataclass(frozen=True)
class Rules:
    max_restarts: int = DEFAULT_RESTARTS
    is_one_node: bool = True
    can_shrink: bool = False
    can_move: bool = False


@dataclass(frozen=True)
class Decision:
    verb: Verb
    action: str  # as reports name it
    reason: str = ""
    delay: float = 0.0


def decide(history: Sequence[Incident], rules: Rules) -> Decision:
    """About the last incident."""
    last = history[-1]
    if last.kind is Kind.PREEMPTION:
        return Decision(Verb.EXIT, "restart")
    if not last.is_fatal:
        return Decision(Verb.GO_ON, last.finding.action or "none")
    if last.kind is Kind.LOSS:
        return Decision(Verb.RESTART, "restart", "to replay the step")
    if last.kind is Kind.BAD_RESUME:
        return Decision(Verb.GIVE_UP, "fix-job", "each restart would resume from a corrupted checkpoint")
    failures = _failures(history, DAY)
    alike = [other for other in failures if _is_repeat(other, last)]
    is_programs = len(alike) >= _REPEATS
    blame = "fix-job" if is_programs or last.finding.cause in ("user-code", "environment") else "restart"
    if not rules.max_restarts:
        return Decision(Verb.EXIT, blame, "--max-restarts is 0")
    has_budget = len(failures) <= rules.max_restarts
    complaint = _complaint(history, on_device=rules.can_shrink and rules.is_one_node)
    if complaint and has_budget and rules.can_shrink:
        return Decision(Verb.SHRINK, "exclude-node", complaint)
    if is_programs and not last.failed_test:
        where = "before the first step" if last.finding.step is None else f"at step {last.finding.step}"
        return Decision(Verb.GIVE_UP, blame, f"the same fault came {len(alike)} times {where}")
    if not has_budget:
        spent = f"{count(rules.max_restarts, 'restart')} within a day, which is all that --max-restarts allows"
        return Decision(Verb.GIVE_UP, "exclude-node" if complaint else blame, f"the job has had {spent}")
    if complaint and (rules.can_move or last.failed_test):
        return Decision(Verb.MOVE, "exclude-node", complaint)
    return Decision(Verb.RESTART, "restart", delay=_delay(failures))


def wants_self_test(history: Sequence[Incident]) -> bool:
    """It takes seconds, so a first fault that any job can have is not worth one."""
    return _strikes(_on_same_node(history)) >= _TESTED_FROM


def _failures(history: Sequence[Incident], seconds: float) -> list[Incident]:
    """One for each attempt that failed lately."""
    last = history[-1]
    recent = (i for i in history if i.is_fatal and i.kind is not Kind.LOSS and last.time - i.time < seconds)
    return list({incident.attempt: incident for incident in recent}.values())


def _is_repeat(one: Incident, other: Incident) -> bool:
    return (one.finding.step, one.signature) == (other.finding.step, other.signature)


def _on_same_node(history: Sequence[Incident]) -> list[Incident]:
    last = history[-1].finding
    if last.node is None or last.cause not in _STRIKES:
        return []
    return [i for i in _failures(history, WEEK) if i.finding.node == last.node and i.finding.cause in _STRIKES]


def _strikes(incidents: Sequence[Incident]) -> int:
    return sum(_STRIKES[incident.finding.cause] for incident in incidents)


def _complaint(history: Sequence[Incident], on_device: bool) -> str:
    """Why the last incident's node, or its device, should not be used again; or nothing."""
    last, faults = history[-1], _on_same_node(history)
    if last.failed_test:
        return f"{last.finding.node} failed its self-test"
    if on_device:  # local ranks are numbered anew each time that one is left out
        renumbered = max((i.attempt for i in history[:-1] if i.has_shrunk), default=0)
        faults = [i for i in faults if i.attempt > renumbered and i.device == last.device and i.device is not None]
    what = f"local rank {last.device} of " * on_device + str(last.finding.node)
    return f"{what} has failed {len(faults)} times" if _strikes(faults) >= _UNFIT_FROM else ""


def _delay(failures: Sequence[Incident]) -> float:
    """None while the job gets further between its faults."""
    furthest, in_vain = -1, 0
    for failure in failures:
        furthest, in_vain = max(furthest, failure.reached), 0 if failure.reached > furthest else in_vain + 1
    return min(2 ** min(in_vain - 1, 16), LONGEST_DELAY) if in_vain else 0.0
