"""Notices updates that no optimizer announces: the weights are not those of the last backward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

# Beside an optimizer, other weights that change are most often an inner loop's, as in meta-learning.
_INNER_LOOP_PASSES = 50


class HandUpdates:
    def __init__(self, owned: set[int]) -> None:
        self._owned = owned  # the ids of the weights that optimizers have been given
        self.leaves: list[torch.Tensor] = []  # of the last backward pass
        self._fingerprints: dict[int, int] = {}  # theirs, by id
        self._replaces = False  # the loop makes new weights instead of changing them
        self._is_habit = False

    def weights_among(self, leaves: list[torch.Tensor]) -> list[torch.Tensor]:
        """Beside an optimizer, a bare leaf that changes is an input, as in adversarial training."""
        return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)] if self._owned else leaves

    def has_updated(self, leaves: Sequence[torch.Tensor], now: Mapping[int, int], passes: int) -> bool:
        """Compare with the last pass, and remember this one. At exit, there are no `leaves`."""
        changed = {key for key, value in self._fingerprints.items() if now.get(key, value) != value}
        if leaves:
            are_new = self._fingerprints.keys().isdisjoint(map(id, leaves))
            are_alike = [leaf.shape for leaf in leaves] == [leaf.shape for leaf in self.leaves]
            self._replaces = are_new and are_alike and not self._owned
        may_be_inner = bool(self._owned and leaves) and not self._is_habit and passes <= _INNER_LOOP_PASSES
        updated = self._replaces or bool(changed & self._owned if may_be_inner else changed)
        self._is_habit |= updated
        self.leaves = list(leaves)
        self._fingerprints = {id(leaf): now[id(leaf)] for leaf in leaves if id(leaf) in now}
        return updated
