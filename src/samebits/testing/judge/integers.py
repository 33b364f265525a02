"""Compares results that are whole numbers. They must be equal, except where a tie or a rounding error decides."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable

import torch

from .accuracy import Distance
from .values import Tensor, mismatch_at


def exact_distance(name: str, got: Tensor, answers: list[Tensor], selected_from: Iterable[Tensor] | None) -> Distance:
    """The first of `answers` is the reference's. `selected_from` are the inputs, if it sorts or takes a maximum."""
    got, stacked = got.to(answers[0].device), torch.stack(answers)
    off = (stacked != got).all(0)
    if off.any() and selected_from is not None and got.dtype is torch.int64:
        if any(_selects_equals(source, got, answers[0]) for source in selected_from):
            return Distance(name, 0.0, 1.0)
        off &= (stacked == answers[0]).all(0)  # the answers need not show every index that is tied
    elif off.any():
        off &= (got.double() < stacked.double().amin(0)) | (got.double() > stacked.double().amax(0))
    if not off.any():
        return Distance(name, 0.0, 1.0, is_blunt=bool((stacked != answers[0]).any(0).all() & (got != answers[0]).any()))
    return Distance(name, math.inf, 1.0, mismatch_at(name, got, answers[0], off.int(), off))


def _selects_equals(source: Tensor, got: Tensor, expected: Tensor) -> bool:
    for dim in range(source.dim()):
        with contextlib.suppress(RuntimeError, IndexError):
            ours, theirs = (index if index.dim() == source.dim() else index.unsqueeze(dim) for index in (got, expected))
            is_along = all(size == source.shape[other] for other, size in enumerate(ours.shape) if other != dim)
            both = torch.cat([ours, theirs], dim)
            if is_along and both.min() >= 0 and both.max() < source.shape[dim]:  # a GPU would not raise, but die
                is_distinct = bool(ours.sort(dim).values.diff(dim=dim).all())
                if is_distinct and torch.equal(source.gather(dim, ours), source.gather(dim, theirs)):
                    return True
    return False
