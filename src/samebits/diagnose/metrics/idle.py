"""Finds GPUs that someone holds and does not use."""

from __future__ import annotations

import bisect
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...model.wording import duration
from .. import DEFAULT_IDLE_MINUTES, DEFAULT_IDLE_PERCENT
from ..evidence import Fault
from . import series as dcgm
from .series import Device, Series

_HELD_MEBIBYTES = 1024  # more than the driver keeps for itself
_GAP_INTERVALS = 5  # beyond which nothing is known of the time between two samples


@dataclass(frozen=True)
class Idleness:
    percent: float = DEFAULT_IDLE_PERCENT
    minutes: float = DEFAULT_IDLE_MINUTES


@dataclass(frozen=True)
class _Stretch:
    device: Device
    series: Series
    start: float
    end: float


def idle_faults(devices: Iterable[Device], interval: float, idleness: Idleness) -> list[Fault]:
    """One for each holder, the greatest loss first."""
    held = defaultdict[str, list[_Stretch]](list)
    now = 0.0
    for device in devices:
        now = max(now, device.last_seen)
        for series in device.series.get(dcgm.UTILISATION) or device.series.get(dcgm.ENGINE, []):  # MIG has only this
            for stretch in _stretches(device, series, interval, idleness):
                if (series.holder or _has_memory_in_use(stretch)) and not _has_busy_engine(stretch, idleness):
                    held[series.holder or f"a process on {device.gpu.host or 'the node'}"].append(stretch)
    faults = [
        _fault(holder, stretches, now - _GAP_INTERVALS * interval, idleness) for holder, stretches in held.items()
    ]
    return sorted(faults, key=lambda fault: -(fault.lost or 0))


def _stretches(device: Device, series: Series, interval: float, idleness: Idleness) -> Iterator[_Stretch]:
    limit = idleness.percent / (100 if series.name == dcgm.ENGINE else 1)
    if min(series.values) >= limit:
        return
    runs: list[list[float]] = []
    is_open = False
    for time, value in zip(series.times, series.values, strict=True):
        if value < limit and is_open and time - runs[-1][1] <= _GAP_INTERVALS * interval:
            runs[-1][1] = time
        elif is_open := value < limit:
            runs.append([time, time])
    yield from (_Stretch(device, series, *run) for run in runs if run[1] - run[0] >= 60 * idleness.minutes)


def _has_memory_in_use(stretch: _Stretch) -> bool:
    own = (
        s for s in stretch.device.series.get(dcgm.MEMORY_USED, ()) if (s.part, s.holder) == (stretch.series.part, None)
    )
    return any(min(_during(stretch, series), default=0) >= _HELD_MEBIBYTES for series in own)


def _has_busy_engine(stretch: _Stretch, idleness: Idleness) -> bool:
    """Under MIG, some drivers give 0 for the utilisation of a busy GPU."""
    engines = stretch.device.series.get(dcgm.ENGINE, ()) if stretch.series.name != dcgm.ENGINE else ()
    spans = filter(None, (_during(stretch, series) for series in engines))
    return any(100 * statistics.fmean(span) >= idleness.percent for span in spans)


def _during(stretch: _Stretch, series: Series) -> Sequence[float]:
    return series.values[
        bisect.bisect_left(series.times, stretch.start) : bisect.bisect_right(series.times, stretch.end)
    ]


def _fault(holder: str, stretches: list[_Stretch], recently: float, idleness: Idleness) -> Fault:
    lost = sum((stretch.end - stretch.start) * stretch.series.share for stretch in stretches)
    longest, end = max(stretches, key=lambda s: s.end - s.start), max(stretch.end for stretch in stretches)
    gpus = tuple(dict.fromkeys(stretch.device.gpu for stretch in stretches))
    span, is_still = duration(longest.end - longest.start), end >= recently
    return Fault(
        "idle",
        "reclaim" if is_still else "none",
        f"sat idle for {'up to ' * (len(stretches) > 1)}{span}, held by {holder}",
        (longest.series.cited(f"stays under {idleness.percent:g}% for {span}"),),
        gpus[0].host if len({gpu.host for gpu in gpus}) == 1 else None,
        gpus,
        min(stretch.start for stretch in stretches),
        end,
        advice=f"Ask the owner of {holder} to release what it does not use." if is_still else "That has ended.",
        facts=(("holder", holder),),
        lost=lost,
    )
