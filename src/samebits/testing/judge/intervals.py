"""A confidence interval for a median, which assumes nothing about how times are distributed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ...model.kernels import Interval

CONFIDENCE = 0.99
FEWEST_VALUES = 8  # with fewer, even their whole range is less sure than that


def median_interval(values: Sequence[float]) -> Interval:
    """Each value lies below the true median with probability one half, so their count is binomial."""
    ordered, total = sorted(values), len(values)
    left_out, outcomes = 0, 1
    while 2 * (outcomes := outcomes + math.comb(total, left_out + 1)) <= (1 - CONFIDENCE) * 2**total:
        left_out += 1
    return Interval(statistics.median(ordered), ordered[left_out], ordered[-1 - left_out])


def ratio_interval(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """Of ratios within a round, which share whatever else the machine was doing."""
    return median_interval([above / below for above, below in zip(numerators, denominators, strict=True)])
