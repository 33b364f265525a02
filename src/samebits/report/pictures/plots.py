"""Axes, and the lines and bars on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_MOST_TICKS = 5
_LARGEST, _SMALLEST = 1e150, 1e-150  # what lies beyond is drawn there, so that no difference overflows

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool
    ticks: tuple[tuple[float, str], ...]  # each value with its label

    def at(self, value: float) -> float:
        low, high, value = (_position(number, self.is_log) for number in (self.low, self.high, value))
        return round(min(max(100 * (value - low) / (high - low), 0), 100), 2) if high > low else 50.0


@dataclass(frozen=True)
class Line:
    name: str
    style: str
    path: str


@dataclass(frozen=True)
class Dot:
    name: str
    style: str
    x: float
    y: float


@dataclass(frozen=True)
class Plot:
    title: str
    x_name: str
    x: Axis
    y: Axis
    lines: Sequence[Line] = ()
    dots: Sequence[Dot] = ()
    rule: tuple[float, str] | None = None  # an upright line, and its label


@dataclass(frozen=True)
class Bar:
    """A value within its interval."""

    name: str
    text: str
    value: float | None
    low: float | None = None
    high: float | None = None
    limit: float | None = None
    style: str = "first"


@dataclass(frozen=True)
class Bars:
    title: str
    axis: Axis
    bars: Sequence[Bar]


def linear_axis(values: Iterable[float], label: Callable[[float], str] | None = None, least_step: float = 0) -> Axis:
    known = [_position(value, False) for value in values] or [0.0]
    low, high = min(known), max(known)
    if high - low <= abs(high) * 1e-12 + _SMALLEST:
        return Axis(low, low, False, ((low, label(low) if label else f"{low:.6g}"),))
    unit = 10.0 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    step = max(next(unit * n for n in (1, 2, 5, 10, 20) if (high - low) / (unit * n) < _MOST_TICKS), least_step)
    ticks = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    digits = min(max(math.ceil(math.log10(max(abs(low), abs(high)) / step)) + 1, 6), 15)
    return Axis(low, high, False, tuple((tick, label(tick) if label else f"{tick:.{digits}g}") for tick in ticks))


def step_axis(steps: Iterable[float]) -> Axis:
    return linear_axis(steps, lambda step: f"{step:,.0f}", least_step=1)


def log_axis(values: Iterable[float], label: Callable[[float], str] = "{:g}".format) -> Axis:
    """Of whole decades. Zero is drawn at its low end."""
    known = [_position(value, True) for value in values if value > 0] or [0.0]
    low = math.floor(min(known))
    high = max(math.ceil(max(known)), low + 1)
    powers = range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS))
    return Axis(10.0**low, 10.0**high, True, tuple((10.0**power, label(10.0**power)) for power in powers))


def line_through(name: str, style: str, points: Iterable[Point | None], x: Axis, y: Axis) -> Line:
    """None breaks the line. A point by itself is drawn as a dot."""
    commands, is_drawing = [], False
    for point in points:
        if point is not None:
            place = f"{x.at(point[0]):g} {100 - y.at(point[1]):g}"
            commands.append(f"L{place}" if is_drawing else f"M{place}h0")
        is_drawing = point is not None
    return Line(name, style, "".join(commands))


def _position(value: float, is_log: bool) -> float:
    value = 0.0 if value != value else float(min(max(value, -_LARGEST), _LARGEST))
    return math.log10(max(value, _SMALLEST)) if is_log else value
