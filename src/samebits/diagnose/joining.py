"""Joins failures with the faults that explain them, by time, host and PCI address."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..model.wording import duration, ranks_in_words
from .evidence import ACTIONS, HARDWARE, Failure, Fault, Gpu, short_host
from .naming import clause_of, devices_of

# A log's first sign may be its launcher's, a minute late; clocks differ a little; and a metric is sampled late.
_BEFORE_SECONDS, _AFTER_SECONDS = 180, 60
_USUAL_TIMEOUT = 1800
_CONTAINER = re.compile(r"[0-9a-f]{12}|localhost")
_EXPLAINED_BY_MEMORY = ("killed", "hang", "unknown", "out-of-memory", "crash")


def named_by_index(faults: Iterable[Fault], known: Iterable[Gpu]) -> list[Fault]:
    """The kernel knows a GPU by its address, and people by its index. Nodes of one kind have the same addresses."""
    by_address: dict[str | None, set[Gpu]] = {}
    for gpu in known:
        by_address.setdefault(gpu.pci, set()).add(gpu)

    def completed(gpu: Gpu) -> Gpu:
        fitting = [other for other in by_address.get(gpu.pci, ()) if _may_be_one(gpu.host, other.host)]
        indices = {other.index for other in fitting} - {None}
        return replace(gpu, index=indices.pop()) if gpu.pci and gpu.index is None and len(indices) == 1 else gpu

    return [replace(fault, gpus=tuple(map(completed, fault.gpus))) for fault in faults]


def with_dumps(failures: Sequence[Failure]) -> list[Failure]:
    """Dumps know better than a log which rank was waited for, and a log knows better why."""
    logged, kept = [failure for failure in failures if not failure.is_from_dumps], []
    for dumped in [failure for failure in failures if failure.is_from_dumps]:
        near = [
            n
            for n, f in enumerate(logged)
            if f.time is None
            or dumped.time is None
            or -_AFTER_SECONDS <= f.time - dumped.time <= max(f.waited, _USUAL_TIMEOUT) + _BEFORE_SECONDS
        ]
        if not near:
            kept.append(dumped)
            continue
        log, found = logged[near[-1]], dumped.finding
        if (
            log.finding.cause in ("hang", "unknown", "time-limit")
            and (found.ranks or not log.finding.ranks)
            and (log.finding.cause != "unknown" or not log.finding.ranks)
        ):
            hosts = {log.gpus[rank].host for rank in found.ranks or () if rank in log.gpus}
            finding = replace(
                found,
                locations=(*found.locations, *log.finding.locations),
                node=hosts.pop() if len(hosts) == 1 else None,
            )
            waited = max(log.waited, (log.time or 0) - (dumped.time or log.time or 0))
            logged[near[-1]] = replace(
                log, finding=finding, happened=dumped.happened, is_symptom=dumped.is_symptom, waited=waited
            )
        else:
            finding = replace(
                log.finding,
                facts=(*log.finding.facts, ("dumps", found.summary)),
                ranks=log.finding.ranks or found.ranks,
            )
            logged[near[-1]] = replace(log, finding=finding)
    return [*logged, *kept]


def explanation(failure: Failure, faults: Iterable[Fault]) -> Fault | None:
    """The gravest, and of those the first: one GPU's failure makes its peers report their links."""
    fitting = [
        fault
        for fault in faults
        if _can_cause(fault, failure) and is_of_its_nodes(fault, failure) and _is_in_time(fault, failure)
    ]
    return max(
        fitting,
        key=lambda f: (not f.is_minor, f.cause in HARDWARE, not f.is_state, f.cause == "gpu-fault", -(f.time or 0)),
        default=None,
    )


def explained(failure: Failure, fault: Fault) -> Failure:
    finding, ranks = failure.finding, _ranks_on(fault, failure) or failure.finding.ranks
    cited, facts = (*finding.locations, *fault.cited), (*finding.facts, *fault.facts)
    if fault.cause == finding.cause == "user-code":  # the GPU only confirms the job's own error
        return replace(failure, finding=replace(finding, locations=cited, xids=fault.xids))
    gap = failure.time - fault.time if failure.time and fault.time and not fault.is_state else None
    when = "" if gap is None else f" {duration(gap)} earlier" if gap >= 1 else " at that time"
    if not fault.host or not failure.hosts:
        facts += (
            ("joined", "by the process's id" if fault.pids & failure.pids else "by time, since a log names no host"),
        )
    if ranks and ranks != finding.ranks:
        facts += (("on it", ranks_in_words(ranks)),)
    summary = f"{failure.happened} because {clause_of(fault)}{when}."
    action = max(fault.action, "restart", key=ACTIONS.index)
    finding = replace(finding, cause=fault.cause, summary=summary[0].upper() + summary[1:], ranks=ranks, action=action)
    finding = replace(finding, locations=cited, facts=facts, xids=fault.xids, gpus=devices_of(fault))
    return replace(failure, finding=replace(finding, node=fault.host or finding.node, advice=fault.advice))


def _can_cause(fault: Fault, failure: Failure) -> bool:
    cause = failure.finding.cause
    if fault.cause in ("idle", "throttling") or fault.action == "none":
        return False
    if fault.cause == "out-of-memory":
        is_anothers = bool(fault.pids) and not fault.pids & failure.pids and not _may_be_a_trainer(fault)
        return (
            cause in _EXPLAINED_BY_MEMORY
            and not is_anothers
            and (failure.is_symptom or "host memory" in failure.happened)
        )
    if fault.cause == "storage":
        return cause in ("storage", "hang")
    if fault.cause in ("user-code", "unknown"):  # an XID of some program, which need not be this one
        is_ours = bool(fault.pids & failure.pids) or cause == "user-code" or "CUDA" in failure.happened
        return (
            is_ours
            and (failure.is_symptom or "GPU kernel" in failure.happened)
            and cause in ("user-code", "unknown", "hang", "crash")
        )
    if fault.cause == "environment":
        return failure.has_no_device
    return failure.is_symptom or (failure.has_no_device and fault.cause in HARDWARE)


def _may_be_a_trainer(fault: Fault) -> bool:
    """A container has other ids for its processes than the kernel."""
    names = dict(fault.facts).get("process", "python")
    return re.search(r"python|pt_|torch|ray::|deepspeed|accelerate", names) is not None


def _may_be_one(host: str | None, other: str | None) -> bool:
    return host is None or other is None or short_host(host) == short_host(other)


def is_of_its_nodes(fault: Fault, failure: Failure) -> bool:
    named = [host for host in failure.hosts if not _CONTAINER.fullmatch(host)]
    is_local = failure.finding.node in named and failure.finding.cause not in ("hang", "unknown")
    if named and not any(_may_be_one(fault.host, host) for host in ([failure.finding.node] if is_local else named)):
        return False
    is_mapped = any(_may_be_one(fault.host, gpu.host) for gpu in failure.gpus.values())
    has_addresses = bool(fault.gpus) and all(gpu.pci for gpu in fault.gpus) and fault.cause != "link-fault"
    is_whole = len(failure.gpus) > max((*failure.gpus, *(failure.finding.ranks or ())), default=0)
    return not (is_mapped and has_addresses and is_whole) or bool(_ranks_on(fault, failure))


def _ranks_on(fault: Fault, failure: Failure) -> tuple[int, ...]:
    addresses = {gpu.pci for gpu in fault.gpus}
    ranks = sorted(r for r, gpu in failure.gpus.items() if gpu.pci in addresses and _may_be_one(fault.host, gpu.host))
    return tuple(ranks) if fault.host or len(ranks) <= len(addresses) else ()


def _is_in_time(fault: Fault, failure: Failure) -> bool:
    if fault.time is None or failure.time is None:
        return bool(fault.pids & failure.pids)
    is_lasting = fault.cause in (*HARDWARE, "environment") and ACTIONS.index(fault.action) >= ACTIONS.index(
        "reboot-node"
    )
    if failure.has_no_device and is_lasting and fault.host and failure.hosts:
        return fault.is_state or 0 <= failure.time - fault.time <= 86_400
    if fault.is_state:  # a lost GPU that is seen soon afterwards; counts of errors may be of any age
        return (
            is_lasting
            and fault.cause in HARDWARE
            and abs(fault.time - failure.time) <= 2 * _USUAL_TIMEOUT
            and "lost" in fault.what
        )
    waited = failure.waited or _USUAL_TIMEOUT * (failure.finding.cause == "hang" and not failure.is_from_dumps)
    return fault.time <= failure.time + _AFTER_SECONDS and failure.time - waited - _BEFORE_SECONDS <= (
        fault.until or fault.time
    )
