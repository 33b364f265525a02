"""Compares a GPU with the others of its node and model."""

from __future__ import annotations

import bisect
import statistics
from collections.abc import Iterator, Sequence

from ..evidence import Fault
from . import series as dcgm
from .series import Device

LOOK_BACK_SECONDS = 1800
_FEWEST_PEERS, _BUSY = 2, 80
_HOTTER, _HOTTER_THAN_BEFORE = 20, 10  # the GPUs of one chassis can be 15 degrees apart for good
_SLOWER = 0.7
_COUNTERS = {
    dcgm.SINGLE_BIT: "corrected memory errors",
    dcgm.PCIE_REPLAYS: "PCIe replays",
    dcgm.LINK_ERRORS: "NVLink errors",
}
_MANY_ERRORS = 20


def departures(device: Device, peers: Sequence[Device], end: float) -> Iterator[tuple[str, str]]:
    """How it stood out in the half hour before `end`, each with its metric."""
    peers, start = [peer for peer in peers if peer.model == device.model], end - LOOK_BACK_SECONDS
    if len(peers) < _FEWEST_PEERS:
        return
    is_as_busy = _is_as_busy(device, peers, start, end)
    recent = _beside(device, peers, dcgm.TEMPERATURE, end - LOOK_BACK_SECONDS / 6, end)
    earlier = _beside(device, peers, dcgm.TEMPERATURE, float("-inf"), start)
    if recent and is_as_busy:
        excess, before = recent[0] - recent[1], earlier[0] - earlier[1] if earlier else None
        if excess >= _HOTTER or (before is not None and min(excess, excess - before) >= _HOTTER_THAN_BEFORE):
            yield dcgm.TEMPERATURE, f"ran at {recent[0]:.0f} °C, and its peers at {recent[1]:.0f}"
    for name, unit in ((dcgm.CLOCK, "MHz"), (dcgm.POWER, "W")):
        pair = _beside(device, peers, name, end - LOOK_BACK_SECONDS / 6, end)
        if pair and is_as_busy and _middle(device, dcgm.UTILISATION, start, end) and pair[0] < _SLOWER * pair[1]:
            yield name, f"ran at {pair[0]:.0f} {unit}, and its peers at {pair[1]:.0f}"
    for name, errors in _COUNTERS.items():
        own, usual = _rise(device, name, start, end), statistics.median(_rise(p, name, start, end) for p in peers)
        if own >= _MANY_ERRORS + 10 * usual:
            yield name, f"had {own:.0f} {errors}, and its peers {usual:.0f}"


def slow_clock(device: Device, peers: Sequence[Device]) -> Fault | None:
    """Only among GPUs that do one job's work: other work draws other power, and so has another clock."""
    end, holder = device.last_seen, _holder(device)
    peers = [peer for peer in peers if _holder(peer) == holder and peer.model == device.model]
    start = end - LOOK_BACK_SECONDS / 3
    if len(peers) < _FEWEST_PEERS or (_middle(device, dcgm.UTILISATION, start, end) or 0) < _BUSY:
        return None
    pair = _beside(device, peers, dcgm.CLOCK, start, end)
    if not pair or pair[0] >= _SLOWER * pair[1] or not _is_as_busy(device, peers, start, end):
        return None
    what = f"runs at {pair[0]:.0f} MHz, while its busy peers run at {pair[1]:.0f}"
    cited, advice = (
        (device.cited(dcgm.CLOCK, f"is {pair[0]:.0f}"),),
        "`nvidia-smi -q` on the node says what holds it back.",
    )
    gpu, time = device.gpu, end or None
    return Fault("throttling", "exclude-node", what, cited, gpu.host, (gpu,), time, time, True, advice=advice)


def _holder(device: Device) -> str | None:
    return max(device.every_series(), key=lambda series: series.times[-1]).holder


def _within(device: Device, name: str, start: float, end: float) -> list[float]:
    series = sorted(device.series.get(name, ()), key=lambda series: series.times[0])
    return [v for s in series for v in s.values[bisect.bisect_left(s.times, start) : bisect.bisect_right(s.times, end)]]


def _middle(device: Device, name: str, start: float, end: float) -> float | None:
    return statistics.median(values) if (values := _within(device, name, start, end)) else None


def _rise(device: Device, name: str, start: float, end: float) -> float:
    return max(values[-1] - values[0], 0) if (values := _within(device, name, start, end)) else 0


def _beside(device: Device, peers: Sequence[Device], name: str, start: float, end: float) -> tuple[float, float] | None:
    own = _middle(device, name, start, end)
    theirs = [value for peer in peers if (value := _middle(peer, name, start, end)) is not None]
    return (own, statistics.median(theirs)) if own is not None and len(theirs) >= _FEWEST_PEERS else None


def _is_as_busy(device: Device, peers: Sequence[Device], start: float, end: float) -> bool:
    pair = _beside(device, peers, dcgm.UTILISATION, start, end)
    return pair is None or abs(pair[0] - pair[1]) <= 100 - _BUSY
