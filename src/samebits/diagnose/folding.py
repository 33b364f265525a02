"""Makes one of the things that several sources, or one source again and again, say of an incident."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .evidence import ACTIONS, HARDWARE, Failure, Fault, Gpu, may_be_one_host

_SAME_INCIDENT_SECONDS, _RECENT, _MOST_CITED = 300, 20, 6


def named_by_index(faults: Iterable[Fault], known: Iterable[Gpu]) -> list[Fault]:
    """The kernel knows a GPU by its address, and people by its index. Nodes of one kind have the same addresses."""
    by_address = defaultdict[str | None, list[Gpu]](list)
    for gpu in known:
        by_address[gpu.pci].append(gpu)

    def completed(gpu: Gpu) -> Gpu:
        indices = {other.index for other in by_address[gpu.pci] if may_be_one_host(gpu.host, other.host)} - {None}
        return replace(gpu, index=indices.pop()) if gpu.pci and gpu.index is None and len(indices) == 1 else gpu

    return [replace(fault, gpus=tuple(map(completed, fault.gpus))) for fault in faults]


def without_copies(failures: Sequence[Failure]) -> list[Failure]:
    """A watch's report holds its events again, with what was learnt later."""
    kept: list[Failure] = []
    places = defaultdict[object, list[int]](list)
    for failure in failures:
        alike = places[failure.finding.step, failure.finding.ranks]
        copies = [n for n in alike[-_RECENT:] if failure.time and abs((kept[n].time or 0) - failure.time) < 1]
        if failure.finding.step is None or not copies:
            alike.append(len(kept))
            kept.append(failure)
        elif failure.finding.lost is not None:
            kept[copies[0]] = failure
    return kept


def one_for_each_incident(faults: Sequence[Fault]) -> list[Fault]:
    """What nvidia-smi or a metric shows of a GPU is put with the gravest event that is known of it."""

    def precedence(fault: Fault) -> tuple[int, ...]:
        return fault.is_minor, fault.is_state, -ACTIONS.index(fault.action), not fault.is_logged

    kept: list[Fault] = []
    places = defaultdict[object, list[int]](list)
    for fault in sorted(faults, key=precedence):
        keys = [gpu.pci or gpu for gpu in fault.gpus if fault.cause in HARDWARE or fault.is_omen]
        if leads := [n for key in keys for n in places[key][-_RECENT:] if _is_part(fault, kept[n])]:
            kept[leads[0]] = _with_part(kept[leads[0]], fault)
            continue
        for key in () if fault.is_minor else keys:
            places[key].append(len(kept))
        kept.append(fault)
    return kept


def _is_part(fault: Fault, lead: Fault) -> bool:
    is_same_file = fault.cited[0].file == lead.cited[0].file
    if not may_be_one_host(fault.host, lead.host) or (is_same_file and fault.is_logged):
        return False
    is_same_kind = (fault.is_logged, fault.is_state) == (lead.is_logged, lead.is_state)
    if is_same_kind and not (is_same_file or (fault.host and lead.host)):
        return False  # two logs without a host are of two nodes
    if fault.is_state or fault.time is None or lead.time is None:
        return True
    return abs(fault.time - lead.time) <= _SAME_INCIDENT_SECONDS


def _with_part(lead: Fault, part: Fault) -> Fault:
    said = () if set(part.xids) & set(lead.xids) else (("before" if part.is_omen else "also", f"it {part.what}"),)
    return replace(
        lead,
        action=max(lead.action, part.action, key=ACTIONS.index),
        cited=(*lead.cited, *part.cited)[:_MOST_CITED],
        host=lead.host or part.host,
        xids=tuple(sorted({*lead.xids, *part.xids})),
        facts=tuple(dict.fromkeys((*lead.facts, *said, *part.facts))),
    )


def told_once(faults: Iterable[Fault]) -> list[Fault]:
    """A fault that comes again, or a state that several GPUs of a node are in."""
    groups = defaultdict[object, list[Fault]](list)
    for fault in faults:
        where = fault.host or fault.cited[0].file
        groups[where, fault.what, fault.action, () if fault.is_state else fault.gpus].append(fault)
    return [_as_one(group) if len(group) > 1 else group[0] for group in groups.values()]


def _as_one(group: list[Fault]) -> Fault:
    first, facts = group[0], dict(group[0].facts)
    if not first.is_state:
        facts.pop("lines", None)
        facts["bursts"] = str(len(group))
    return replace(
        first,
        cited=(*first.cited, group[-1].cited[0]),
        gpus=tuple(dict.fromkeys(gpu for fault in group for gpu in fault.gpus)),
        xids=tuple(sorted({code for fault in group for code in fault.xids})),
        facts=tuple(facts.items()),
    )
