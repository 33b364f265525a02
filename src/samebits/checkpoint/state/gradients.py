"""Gradients that are part-way through accumulation. Those that a step has used up are not worth a copy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .optimizers import weights_in
from .parts import Mark, Origin, Part, Stored, is_as_marked, mark_of, refuse


class Gradients(Part):
    def __init__(self) -> None:
        self.weights: Mapping[str, torch.Tensor] = {}
        self._at_step: dict[int, Mark] = {}  # by the id of the weight
        self._carried_on: set[int] = set()

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        """A loop that fills the same gradient again zeroes it in place, or never does. Then it is state."""
        for weight in weights_in(optimizer):
            if (gradient := weight.grad) is not None:
                before, now = self._at_step.get(id(weight)), mark_of(gradient)
                self._at_step[id(weight)] = now
                if before is not None and before[0]() is gradient and before[1] != now[1]:
                    self._carried_on.add(id(weight))

    def capture(self) -> Any:
        return {
            name: weight.grad
            for name, weight in self.weights.items()
            if weight.grad is not None
            and (id(weight) in self._carried_on or not is_as_marked(weight.grad, self._at_step.get(id(weight))))
        }

    def fit(self, saved: Any, origin: Origin) -> None:
        for name in saved.keys() & self.weights.keys():
            if isinstance(stored := saved[name], Stored):
                refuse([stored.change_from(self.weights[name])] * (stored.item.shape != self.weights[name].shape))
                stored.allocate(like=self.weights[name])

    def load(self, saved: Any, origin: Origin) -> None:
        for name, weight in self.weights.items():
            weight.grad = saved.get(name)
