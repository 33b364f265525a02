"""Joins failures with the faults that explain them, by time, host and PCI address."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..model.wording import duration, ranks_in_words
from .evidence import ACTIONS, HARDWARE, Failure, Fault, may_be_one_host
from .naming import clause_of, devices_of, sentence

# A log's first sign may be its launcher's, a minute late; clocks differ a little; and a metric is sampled late.
_BEFORE_SECONDS, _AFTER_SECONDS = 180, 60
_USUAL_TIMEOUT, _DAY = 1800, 86_400
_CONTAINER = re.compile(r"[0-9a-f]{12}|localhost")
_TRAINER = re.compile(r"python|pt_|torch|ray::|deepspeed|accelerate")


def with_dumps(failures: Sequence[Failure]) -> list[Failure]:
    """Dumps know better than a log which rank was waited for, and a log knows better why."""
    logged, alone = [failure for failure in failures if not failure.is_from_dumps], []
    for dumped in [failure for failure in failures if failure.is_from_dumps]:
        if near := [place for place, failure in enumerate(logged) if _follows(failure, dumped)]:
            logged[near[-1]] = _with_dump(logged[near[-1]], dumped)
        else:
            alone.append(dumped)
    return [*logged, *alone]


def _follows(logged: Failure, dumped: Failure) -> bool:
    if logged.time is None or dumped.time is None:
        return True
    return -_AFTER_SECONDS <= logged.time - dumped.time <= max(logged.waited, _USUAL_TIMEOUT) + _BEFORE_SECONDS


def _with_dump(logged: Failure, dumped: Failure) -> Failure:
    ours, theirs = logged.finding, dumped.finding
    knows_less = ours.cause in ("hang", "unknown", "time-limit") and not ours.ranks
    if not (knows_less or (ours.cause == "hang" and theirs.ranks)):
        facts = (*ours.facts, ("dumps", theirs.summary))
        return replace(logged, finding=replace(ours, facts=facts, ranks=ours.ranks or theirs.ranks))
    hosts = {logged.gpus[rank].host for rank in theirs.ranks or () if rank in logged.gpus}
    node = hosts.pop() if len(hosts) == 1 else None
    finding = replace(theirs, locations=(*theirs.locations, *ours.locations), node=node)
    waited = max(logged.waited, logged.time - dumped.time if logged.time and dumped.time else 0)
    joined = replace(logged, finding=finding, happened=dumped.happened, is_symptom=dumped.is_symptom)
    return replace(joined, waited=waited, time=logged.time or dumped.time)


def explanation(failure: Failure, faults: Iterable[Fault]) -> Fault | None:
    """The gravest, and of those the first: one GPU's failure makes its peers report their links."""

    def weight(fault: Fault) -> tuple[float, ...]:
        is_event, is_gpus = not fault.is_state, fault.cause == "gpu-fault"
        is_near, needs_repair = not _is_of_a_waiting_node(fault, failure), _needs_repair(fault)
        return not fault.is_minor, is_near, fault.cause in HARDWARE, is_event, is_gpus, needs_repair, -(fault.time or 0)

    timely = (fault for fault in faults if _is_in_time(fault, failure) and _can_cause(fault, failure))
    return max((fault for fault in timely if is_of_its_nodes(fault, failure)), key=weight, default=None)


def explained(failure: Failure, fault: Fault) -> Failure:
    finding, on_it = failure.finding, _ranks_on(fault, failure)
    cited, facts = (*finding.locations, *fault.cited), (*finding.facts, *fault.facts)
    if fault.cause == finding.cause == "user-code":  # the GPU only confirms the job's own error
        return replace(failure, finding=replace(finding, locations=cited, xids=fault.xids))
    gap = failure.time - fault.time if failure.time and fault.time and not fault.is_state else None
    when = "" if gap is None else f" {duration(gap)} earlier" if gap >= 1 else " at that time"
    if not fault.host or not failure.hosts:
        by = "by the process's id" if fault.pids & failure.pids else "by time alone, since a log names no host"
        facts += (("joined", by),)
    is_placed = bool(on_it) and (fault.host is not None or len(on_it) <= len(fault.gpus))
    if is_placed and finding.ranks and on_it != finding.ranks:
        facts += (("first seen", f"on {ranks_in_words(finding.ranks)}"),)
    finding = replace(
        finding,
        cause=fault.cause,
        summary=sentence(f"{failure.happened} because {clause_of(fault)}{when}"),
        ranks=on_it if is_placed else finding.ranks,
        locations=cited,
        advice=fault.advice,
        facts=facts,
        action=max(fault.action, "restart", key=ACTIONS.index),
        node=fault.host or finding.node,
        xids=fault.xids,
        gpus=devices_of(fault),
    )
    return replace(failure, finding=finding)


def _needs_repair(fault: Fault) -> bool:
    return fault.cause in HARDWARE and ACTIONS.index(fault.action) >= ACTIONS.index("reset-gpu")


def _is_of_a_waiting_node(fault: Fault, failure: Failure) -> bool:
    finding = failure.finding
    if finding.cause != "hang" or not finding.ranks or _CONTAINER.fullmatch(finding.node or ""):
        return False
    return not may_be_one_host(fault.host, finding.node)


def _can_cause(fault: Fault, failure: Failure) -> bool:
    cause, is_its_process = failure.finding.cause, bool(fault.pids & failure.pids)
    if fault.cause in ("idle", "throttling") or fault.action == "none":
        return False
    if _is_of_a_waiting_node(fault, failure):  # then only broken hardware can have begun the wait
        is_early = (fault.time or 0) <= (failure.time or 0) - failure.waited + _AFTER_SECONDS
        return failure.is_symptom and is_early and _needs_repair(fault)
    if fault.cause == "out-of-memory":  # a container has other ids for its processes than the kernel
        may_be_its = is_its_process or _TRAINER.search(dict(fault.facts).get("process", "python")) is not None
        return may_be_its and cause not in HARDWARE and (failure.is_symptom or "host memory" in failure.happened)
    if fault.cause == "storage":
        return cause in ("storage", "hang")
    if fault.cause in ("user-code", "unknown"):  # an XID of some program, which need not be this one
        has_gpu_error = "CUDA" in failure.happened or "GPU kernel" in failure.happened
        return cause in ("user-code", "unknown", "hang", "crash") and (
            has_gpu_error or (is_its_process and failure.is_symptom)
        )
    if fault.cause == "environment":
        return failure.has_no_device
    return failure.is_symptom or (failure.has_no_device and fault.cause in HARDWARE)


def is_of_its_nodes(fault: Fault, failure: Failure) -> bool:
    """A rank's own error needs a fault of its own node. A wait can be for any node of the job."""
    named, finding = [host for host in failure.hosts if not _CONTAINER.fullmatch(host)], failure.finding
    if finding.node in named and finding.cause not in ("hang", "unknown"):
        named = [str(finding.node)]
    if named and not any(may_be_one_host(fault.host, host) for host in named):
        return False
    has_addresses = bool(fault.gpus) and all(gpu.pci for gpu in fault.gpus) and fault.cause != "link-fault"
    knows_all_gpus = len(failure.gpus) > max((*failure.gpus, *(finding.ranks or ())), default=0)
    return not (has_addresses and knows_all_gpus) or bool(_ranks_on(fault, failure))


def _ranks_on(fault: Fault, failure: Failure) -> tuple[int, ...]:
    addresses = {gpu.pci for gpu in fault.gpus}
    ranks = (r for r, gpu in failure.gpus.items() if gpu.pci in addresses and may_be_one_host(fault.host, gpu.host))
    return tuple(sorted(ranks))


def _is_in_time(fault: Fault, failure: Failure) -> bool:
    if fault.time is None or failure.time is None:
        return bool(fault.pids & failure.pids)
    outlasts_a_reset = ACTIONS.index(fault.action) >= ACTIONS.index("reboot-node")
    if failure.has_no_device and outlasts_a_reset and fault.host and failure.hosts:
        return -_USUAL_TIMEOUT * fault.is_state <= failure.time - fault.time <= _DAY
    if fault.is_state:  # it may be of any age
        return False
    waited = failure.waited or _USUAL_TIMEOUT * (failure.finding.cause == "hang" and not failure.is_from_dumps)
    began = failure.time - waited - _BEFORE_SECONDS
    return fault.time <= failure.time + _AFTER_SECONDS and began <= (fault.until or fault.time)
