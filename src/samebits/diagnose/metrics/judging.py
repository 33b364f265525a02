"""Applies the rules for metrics to every GPU."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ...model.wording import count, duration, listed
from ..catalogue import Catalogue
from ..evidence import HARDWARE, Evidence, Fault, short_host
from . import series as dcgm
from .health import faults_of
from .idle import Idleness, idle_faults
from .peers import departures, slow_clock
from .series import Device, Metrics

_TELL_OF_HEALTH = (dcgm.UTILISATION, dcgm.ENGINE, dcgm.XID, dcgm.DOUBLE_BIT, dcgm.REMAP_FAILED, *dcgm.SLOWDOWNS)
_NODE_GONE_SECONDS = 600


def judge_metrics(metrics: Metrics, catalogue: Catalogue, idleness: Idleness, evidence: Evidence) -> None:
    nodes, interval = defaultdict[str | None, list[Device]](list), metrics.interval
    for device in metrics.devices.values():
        nodes[device.gpu.host].append(device)
        evidence.gpus.add(device.gpu)
    for devices in nodes.values():
        for device in devices:
            peers = [peer for peer in devices if peer is not device]
            faults = list(faults_of(device, peers, interval, catalogue))
            if not any(fault.cause == "throttling" for fault in faults) and (slow := slow_clock(device, peers)):
                faults.append(slow)
            evidence.faults += [_with_omens(fault, device, peers) for fault in faults]
            if all(fault.is_minor for fault in faults):
                evidence.faults += _suspicions(device, peers, evidence)
    evidence.faults += idle_faults(metrics.devices.values(), interval, idleness)
    _note_limits(metrics, nodes, idleness, evidence)


def _with_omens(fault: Fault, device: Device, peers: list[Device]) -> Fault:
    if fault.cause not in HARDWARE or fault.time is None:
        return fault
    omens = [text for _, text in departures(device, peers, fault.time - 1)]
    return replace(fault, facts=(("before", f"it {'; it '.join(omens)}"),)) if omens else fault


def _suspicions(device: Device, peers: list[Device], evidence: Evidence) -> list[Fault]:
    """A departure alone proves nothing, so it is told beside a failure or as a note."""
    host = short_host(device.gpu.host or "")
    ends = [
        f.time - f.waited for f in evidence.failures if f.time and (not f.hosts or host in map(short_host, f.hosts))
    ]
    ends += [f.time for f in evidence.faults if f.time and f.cause in HARDWARE and short_host(f.host or host) == host]
    for end in (*ends[:3], device.last_seen):
        if found := list(departures(device, peers, end)):
            what, cited = " and ".join(text for _, text in found), (device.cited(*found[0]),)
            omen = Fault("unknown", "none", what, cited, device.gpu.host, (device.gpu,), end or None)
            return [replace(omen, is_state=True, is_omen=True, is_minor=True)]
    return []


def _note_limits(
    metrics: Metrics, nodes: dict[str | None, list[Device]], idleness: Idleness, evidence: Evidence
) -> None:
    devices = list(metrics.devices.values())
    names, end = {name for device in devices for name in device.series}, max(device.last_seen for device in devices)
    span = end - min(series.times[0] for device in devices for series in device.every_series())
    evidence.dates += [end] if end else []
    if names.isdisjoint(_TELL_OF_HEALTH):
        evidence.gaps.append(f"The metrics hold only {listed(sorted(names))}. Add {dcgm.UTILISATION} and {dcgm.XID}.")
    elif names.isdisjoint((dcgm.XID, dcgm.XID_COUNT)):
        evidence.notes.append(f"The metrics have no {dcgm.XID}, so they would not show most faults of a GPU.")
    if span < 60 * idleness.minutes:
        covered = f"cover only {duration(span)}" if span else "are of one moment"
        evidence.notes.append(f"The metrics {covered}, so they cannot show that a GPU sits idle.")
    seen = {host: max(device.last_seen for device in own) for host, own in nodes.items()}
    if gone := [
        str(host) for host, last in seen.items() if last and end - last > max(_NODE_GONE_SECONDS, 3 * metrics.interval)
    ]:
        evidence.gaps.append(
            f"The metrics of {count(len(gone), 'node')} end early: {listed(gone)}. The node or its exporter is down."
        )
    for host, own in nodes.items():
        indices = {device.gpu.index for device in own if device.gpu.index is not None}
        if len(indices) > 2 and len(missing := set(range(max(indices))) - indices) == 1:
            evidence.gaps.append(
                f"The metrics have no GPU {missing.pop()} of {host or 'the node'}. A lost GPU looks like that."
            )
