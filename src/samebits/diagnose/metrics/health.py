"""Finds the GPUs that fail, are slowed down, or have gone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...model.wording import duration
from ..catalogue import Catalogue
from ..evidence import HARDWARE, Fault
from . import series as dcgm
from .series import Device

_BRAKES = {0x80: "the hardware's power brake", 0x40: "heat", 0x20: "heat", 0x8: "its hardware"}
_TOO_HOT, _BUSY, _FAILED_CHECK = 90, 50, 20
_LASTING_SAMPLES, _GONE_SECONDS = 3, 180
_COUNTERS = {
    dcgm.REMAP_FAILED: ("gpu-fault", "exclude-node", "has faulty memory that cannot be repaired"),
    dcgm.DOUBLE_BIT: ("gpu-fault", "reset-gpu", "has had uncorrectable memory errors since its last reset"),
    **dict.fromkeys(dcgm.REPAIRS_PENDING, ("gpu-fault", "reset-gpu", "needs a reset to take faulty memory out of use")),
}
_RISES = {  # these count for a GPU's whole life
    dcgm.REMAPPED: ("gpu-fault", "reset-gpu", "had an uncorrectable memory error"),
    dcgm.LINK_RECOVERIES: ("link-fault", "reset-gpu", "had an NVLink go down"),
}


def faults_of(device: Device, peers: Sequence[Device], interval: float, catalogue: Catalogue) -> Iterator[Fault]:
    """`peers` are the other GPUs of its node."""
    yield from _xids(device, catalogue)
    yield from _exporters_own(device, catalogue)
    for name, (cause, action, what) in (_COUNTERS | _RISES).items():
        if device.has_other_than_zero(name):
            points = device.points(name)
            rise = next((now for before, now in itertools.pairwise(points) if now[1] > before[1]), None)
            if rise or (name in _COUNTERS and points[-1][1]):
                time, value = rise or points[-1]
                yield _fault(
                    device, cause, action, what, name, f"{'rose to' if rise else 'is'} {value:g}", time, not rise
                )
    yield from itertools.islice(_slowdowns(device), 1)
    last = device.last_seen
    if last and (later := max((peer.last_seen for peer in peers), default=0) - last) > max(_GONE_SECONDS, 3 * interval):
        name, text = next(iter(device.series)), f"ends, and the node's other GPUs go on for {duration(later)}"
        gone = _fault(device, "gpu-fault", "exclude-node", "has gone from the metrics", name, text, last, False)
        advice, is_unsure = (
            "It may have fallen off the bus. The node's kernel log says.",
            _left_with_holder(device, peers),
        )
        yield replace(gone, until=last + interval, advice=advice, is_minor=is_unsure, is_doubtful=is_unsure)


def _left_with_holder(device: Device, peers: Sequence[Device]) -> bool:
    """A query for held GPUs alone loses sight of one when its pod ends."""
    holders = {series.holder for series in device.every_series()}
    going_on = {
        series.holder for peer in peers for series in peer.every_series() if series.times[-1] > device.last_seen
    }
    return None not in holders | going_on and holders.isdisjoint(going_on)


def _exporters_own(device: Device, catalogue: Catalogue) -> Iterator[Fault]:
    """Its count of recent XIDs, where the gauge lacks them, and the result of its health checks."""
    gauged = {value for _, value in device.points(dcgm.XID)} if dcgm.XID_COUNT in device.series else set()
    for series in device.series.get(dcgm.XID_COUNT, ()):
        times = [time for time, number in zip(series.times, series.values, strict=True) if number]
        if times and series.subject.isdecimal() and (code := int(series.subject)) and code not in gauged:
            meaning, text = catalogue.meaning(code), f"counts XID {code}"
            fault = _fault(device, meaning.cause, meaning.action, meaning.says, series.name, text, times[0], False)
            yield replace(fault, xids=(code,), is_minor=meaning.action == "none", advice=meaning.advice)
    checks = device.series.get(dcgm.HEALTH, ())
    for series in checks:  # its error is a label, so the series of a failure ends when the check passes again
        if series.values[-1] >= _FAILED_CHECK:
            is_still = all(other.times[-1] <= series.times[-1] for other in checks)
            what, time = ("fails", series.times[-1]) if is_still else ("failed", series.times[0])
            what, text = f"{what} DCGM's health check", f"is {series.values[-1]:g} {series.subject}"
            yield _fault(device, "gpu-fault", "reset-gpu", what, series.name, text, time, is_still)


def _fault(
    device: Device, cause: str, action: str, what: str, name: str, text: str, time: float, is_state: bool
) -> Fault:
    gpu, cited = device.gpu, (device.cited(name, text),)
    return Fault(cause, action, what, cited, gpu.host, (gpu,), time or None, time or None, is_state)


def _xids(device: Device, catalogue: Catalogue) -> Iterator[Fault]:
    """The gauge keeps the last XID for good, so only a change has a time."""
    if not device.has_other_than_zero(dcgm.XID):
        return
    began = min(series.times[0] for series in device.every_series())
    firsts: dict[int, float] = {}
    for time, value in device.points(dcgm.XID):
        firsts.setdefault(int(value), time)
    for code, time in firsts.items():
        if code:
            meaning, is_old = catalogue.meaning(code), time <= began
            what, text = (
                meaning.says + ", at a time that the metrics do not show" * is_old,
                f"{'is' if is_old else 'became'} {code}",
            )
            fault = _fault(device, meaning.cause, meaning.action, what, dcgm.XID, text, 0 if is_old else time, False)
            busy = [value for _, value in device.points(dcgm.UTILISATION)[-_LASTING_SAMPLES:] if value >= _BUSY]
            is_over = is_old and (
                meaning.cause not in HARDWARE or meaning.action == "restart" or len(busy) == _LASTING_SAMPLES
            )
            advice = (
                f"The gauge keeps its value after a repair, so see the node's kernel log first. {meaning.advice or ''}"
            )
            advice = advice.strip() if is_old else meaning.advice or ""
            yield replace(fault, xids=(code,), is_minor=is_over or meaning.action == "none", advice=advice or None)


def _slowdowns(device: Device) -> Iterator[Fault]:
    """The software's power cap is how a busy GPU normally runs."""

    def slowed(why: str, name: str, text: str, times: list[float]) -> Iterator[Fault]:
        if len(times) >= min(_LASTING_SAMPLES, len(device.points(name))):
            fault = _fault(device, "throttling", "exclude-node", f"is slowed down by {why}", name, text, times[0], True)
            part = "cooling" if why == "heat" else "power supplies and cooling"
            yield replace(fault, until=times[-1] or None, advice=f"Have the node's {part} checked.")

    for name in filter(device.has_other_than_zero, dcgm.SLOWDOWNS):
        for bit, why in _BRAKES.items():
            yield from slowed(
                why, name, f"has the bit {bit:#x}", [t for t, bits in device.points(name) if int(bits) & bit]
            )
    if device.has_other_than_zero(dcgm.TIME_TOO_HOT) and len(points := device.points(dcgm.TIME_TOO_HOT)) > 1:
        rising = [now[0] for before, now in itertools.pairwise(points) if now[1] > before[1]]
        yield from slowed("heat", dcgm.TIME_TOO_HOT, "keeps rising", rising)
    if (hottest := max((max(s.values) for s in device.series.get(dcgm.TEMPERATURE, ())), default=0)) >= _TOO_HOT:
        hot = [time for time, degrees in device.points(dcgm.TEMPERATURE) if degrees >= _TOO_HOT]
        yield from slowed("heat", dcgm.TEMPERATURE, f"reaches {hottest:g}", hot)
