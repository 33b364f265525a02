"""Takes each microbatch's gradients off the weights, and puts the mean of all in their place."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..fingerprints.values import fingerprint
from ..model.errors import ParallelError
from ..torch_private.tensors import divide_each, version_of
from .overlap import Overlap
from .ranks import Ranks
from .reduction import Reduction, Values
from .tree import SumPlan


def form_of(weights: Mapping[str, torch.Tensor]) -> list[tuple[Any, ...]]:
    """While this stays the same, so can the buckets."""
    return [(id(w), w.device, name, w.shape, w.stride(), _gradient_dtype(w)) for name, w in weights.items()]


class Gradients:
    def __init__(self, weights: Mapping[str, torch.Tensor], bucket_bytes: int, plan: SumPlan, ranks: Ranks) -> None:
        self.form = form_of(weights)
        self._names, self._weights = list(weights), list(weights.values())
        self._bucket_bytes, self._plan, self._ranks = bucket_bytes, plan, ranks
        self._reduction = self._laid_out(range(len(weights)))
        self._overlap, self._knows_order = Overlap(self._weights), ranks.size == 1

    def _laid_out(self, order: Sequence[int]) -> Reduction:
        likes = [_real(weight).to(_gradient_dtype(weight).to_real()) for weight in self._weights]
        return Reduction(likes, order, self._bucket_bytes, self._plan, self._ranks)

    @property
    def has_sent(self) -> bool:
        return self._reduction.sent > 0

    def fingerprint(self) -> str:
        """Of what the weights hold now. Usually there is nothing to read."""
        held = {name: w.grad for name, w in zip(self._names, self._weights, strict=True) if w.grad is not None}
        return str(fingerprint(held)) if held else ""

    def begin(self) -> None:
        self._earlier = self.take()
        self._versions = list(map(version_of, self._weights))
        self._last: Values = [None] * len(self._weights)
        self._used, self._is_stale, self._is_overlapping = 0, False, False
        self._reduction.begin()

    def overlap_next_pass(self) -> None:
        if self._ranks.size > 1:
            self._overlap.begin(self._reduction.buckets, self._send_next)
            self._is_overlapping = True

    def take(self) -> list[torch.Tensor | None]:
        gradients = [weight.grad for weight in self._weights]
        for weight in self._weights:
            weight.grad = None
        return gradients

    def end_pass(self) -> Values:
        """The gradients of the microbatch that has just been computed."""
        self._stop_overlapping()
        gradients = self.take()
        for name, weight, version, gradient in zip(self._names, self._weights, self._versions, gradients, strict=True):
            if version_of(weight) != version:
                raise ParallelError(
                    f"{name} was changed within the loop, where only this rank sees it. Change it after the loop"
                )
            if gradient is not None and gradient.layout is not torch.strided:
                raise ParallelError(f"the gradient of {name} is sparse, which is not supported. Pass sparse=False")
        return [None if gradient is None else _real(gradient) for gradient in gradients]

    def add(self, gradients: Values, is_last: bool) -> None:
        self._used |= sum(1 << number for number, gradient in enumerate(gradients) if gradient is not None)
        if is_last:
            self._last = gradients
        else:
            self._reduction.add(gradients)

    def exchange(self) -> dict[str, Any]:
        """Also after a failure, since other ranks may have begun. Returns what they need to know."""
        self._stop_overlapping()
        self._sums = self._reduction.finish(self._last)
        order = [] if self._knows_order else list(self._overlap.arrivals)
        return {"used": hex(self._used), "stale": self._is_stale, "order": order}

    def conclude(self, reports: Sequence[Mapping[str, Any]], divisor: float) -> None:
        if any(report["stale"] for report in reports):
            self._reduction.send_anew()
            self._sums = self._reduction.finish(self._last)
        used = functools.reduce(operator.or_, (int(report["used"], 16) for report in reports))
        numbers = [number for number in self._sums if used >> number & 1]
        self._last = ()
        # Fresh tensors, since later kernels may round by an address's alignment.
        for number, mean in zip(numbers, divide_each([self._sums[n] for n in numbers], divisor), strict=True):
            weight, earlier = self._weights[number], self._earlier[number]
            mean = torch.view_as_complex(mean) if weight.is_complex() else mean
            self._earlier[number] = mean if earlier is None else earlier.add_(mean)
        self._sums = {}
        if not self._knows_order:
            self._learn_order(reports[0]["order"])

    def end(self) -> None:
        """After a failure, the gradients are what they were before the step."""
        self._stop_overlapping()
        for weight, gradient in zip(self._weights, self._earlier, strict=True):
            weight.grad = gradient
        self._earlier, self._last = [], ()

    def _learn_order(self, arrived: Sequence[int]) -> None:
        order, self._knows_order = list(dict.fromkeys([*arrived, *range(len(self._weights))])), True
        del self._reduction  # or there would be two sets of buffers
        self._reduction = self._laid_out(order)

    def _stop_overlapping(self) -> None:
        if self._is_overlapping:
            self._is_stale, self._is_overlapping = self._overlap.end(), False

    def _send_next(self) -> None:
        gradients = (self._weights[number].grad for number in self._reduction.buckets[self._reduction.sent])
        self._reduction.send([None if g is None or g.layout is not torch.strided else _real(g) for g in gradients])


def _gradient_dtype(weight: torch.Tensor) -> torch.dtype:
    return weight.grad_dtype or weight.dtype


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """Without a graph, and complex numbers as pairs, which add without any multiplication."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
