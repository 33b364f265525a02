"""The numbers that microbatches report: how many items each has, and what is to be logged."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch

from ..model.errors import ParallelError


@dataclass
class Tally:
    """Of one microbatch. Tensors stay on their device until the step ends."""

    counts: list[SupportsFloat] = field(default_factory=list)
    logged: list[tuple[str, SupportsFloat]] = field(default_factory=list)

    @property
    def count(self) -> float | None:
        return _total([float(count) for count in self.counts]) if self.counts else None

    def report(self) -> dict[str, Any]:
        return {"count": self.count, "logged": [(name, float(value)) for name, value in self.logged]}


def scalar(value: Any, what: str) -> SupportsFloat:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().clone()  # the program may go on to divide it in place
    try:
        if not isinstance(value, str | torch.Tensor):
            return float(value)
    except (TypeError, ValueError):
        pass
    shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
    raise ParallelError(f"{what} must be one number, not a {type(value).__name__}{shape}")


def combine(reports: Sequence[Mapping[str, Any]]) -> tuple[float, dict[str, float]]:
    """What the sum of the gradients is divided by, and the means of what was logged. There is a report a microbatch."""
    counts = [report["count"] for report in reports]
    if counts.count(None) == len(counts):
        counts = [1.0] * len(counts)
    for index, count in enumerate(counts):
        if count is None:
            raise ParallelError(f"count() was not called for microbatch {index}, but was for others")
        if not 0 <= count < math.inf:
            raise ParallelError(f"count() was given {count:g} for microbatch {index}")
    values: dict[str, list[float]] = defaultdict(list)
    weights: dict[str, dict[int, float]] = defaultdict(dict)
    for index, report in enumerate(reports):
        for name, value in report["logged"]:
            values[name].append(value)
            weights[name][index] = counts[index]
    means = {name: _total(values[name]) / (_total(list(weights[name].values())) or math.nan) for name in values}
    return _total(counts) or 1.0, means


def _total(values: Sequence[float]) -> float:
    """From left to right. The built-in sum() rounds otherwise since Python 3.12."""
    total = 0.0
    for value in values:
        total += value
    return total
