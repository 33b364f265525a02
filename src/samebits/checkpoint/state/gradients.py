"""Gradients that are part-way through accumulation. Those that a step has used up are mostly not worth a copy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .optimizers import weights_in
from .parts import Mark, Origin, Part, Stored, is_as_marked, mark_of, refuse


class Gradients(Part):
    """`views` has, by the id of a weight, the place in DDP's buckets that its gradient must be restored to."""

    def __init__(self, views: dict[int, torch.Tensor]) -> None:
        self.weights: Mapping[str, torch.Tensor] = {}
        self._views = views
        self._at_step: dict[str, dict[int, Mark]] = {}  # for each optimizer, by the id of the weight
        self._are_dropped: dict[str, bool] = {}  # for each optimizer, once two steps have shown it

    def after_step(self, name: str, optimizer: Optimizer) -> None:
        """A loop that keeps a gradient for the next step zeroes it in place, or never does. Then it is state."""
        before = self._at_step.get(name)
        now = self._at_step[name] = {id(w): mark_of(w.grad) for w in weights_in(optimizer) if w.grad is not None}
        if before and self._are_dropped.get(name, True):
            self._are_dropped[name] = not any(now[key][0]() is before[key][0]() for key in now.keys() & before.keys())

    def capture(self) -> Any:
        spent = {k: m for name, marks in self._at_step.items() if self._are_dropped.get(name) for k, m in marks.items()}
        values = {
            name: weight.grad
            for name, weight in self.weights.items()
            if weight.grad is not None and not is_as_marked(weight.grad, spent.get(id(weight)))
        }
        return {"values": values, "are_dropped": self._are_dropped}

    def fit(self, saved: Any, origin: Origin) -> None:
        for name in saved["values"].keys() & self.weights.keys():
            if isinstance(stored := saved["values"][name], Stored):
                refuse([stored.change_from(self.weights[name])] * (stored.item.shape != self.weights[name].shape))
                stored.allocate(like=self.weights[name])

    def load(self, saved: Any, origin: Origin) -> None:
        self._at_step, self._are_dropped = {}, saved["are_dropped"]
        for name, weight in self.weights.items():
            gradient, view = saved["values"].get(name), self._views.pop(id(weight), None)
            weight.grad = gradient if gradient is None or view is None else view.copy_(gradient)
