"""Checks the numbers that a program passes to the library, or that a file holds."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from typing import Any

from .errors import UsageError


def is_time(seconds: float) -> bool:
    """Since 1970, and near enough to it for the calendar. NaN is none."""
    return abs(seconds) < 1e10


def whole_number(value: Any, what: str, least: int = 0, most: float = math.inf) -> int:
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) <= most:
            return number
    bounds = (
        f"from {least} to {most:,}" if most < math.inf else f"of at least {least}" if least else "that is not negative"
    )
    raise UsageError(f"{what} must be a whole number {bounds}, not {value!r:.50}")


def positive_number(value: Any, what: str) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1e9):
        raise UsageError(f"{what} must be a positive number, not {value!r:.50}")
    return float(value)
