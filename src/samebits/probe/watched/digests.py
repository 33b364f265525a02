"""Sums a step's fingerprints into the few digests that the host compares."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from operator import mul
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...fingerprints.definition import MASK
from ...model.records import DECISIVE, Kind, Names
from ...torch_private.ddp import ignored_by, runs_local_sgd
from ...torch_private.groups import is_in_group, ranks_of
from ..modules import Census
from ..notes import Notes
from ..recorder import fingerprints_of

_REMEMBERED_LAYOUTS = 64


class _Sum:
    """Each place has an odd factor of its own, so a change in any one fingerprint changes the sum."""

    def __init__(self, places: list[int]) -> None:
        self._places = places
        self._factors = [(number * 0x9E3779B97F4A7C15 | 1) & MASK for number in range(1, len(places) + 1)]

    def of(self, fingerprints: list[int]) -> int:
        total: int = sum(map(mul, map(fingerprints.__getitem__, self._places), self._factors))
        return total & MASK


@dataclass
class _Layout:
    number: int
    sums: dict[str, _Sum]
    halves: tuple[_Sum, _Sum]
    weights: list[int]
    is_promised: bool


class Digests:
    def __init__(self) -> None:
        self.is_invariant = False
        self._ddps: Notes[bool] = Notes()
        self._groups: set[int | None] = set()
        self._kept_equal: Notes[bool] = Notes()
        self._layouts: dict[Names, _Layout] = {}
        self._last: Notes[int] = Notes()  # the weights of the last layout, each with its place in a step
        self._last_layout: _Layout | None = None
        self._last_fingerprints: list[int] = []

    @property
    def has_ddp(self) -> bool:
        return bool(self._ddps)

    def on_ddp(self, ddp: DistributedDataParallel, *_: object) -> None:
        ignored = ignored_by(ddp)
        self._promise((w for name, w in ddp.module.named_parameters() if name not in ignored), ddp.process_group)
        self._ddps[ddp] = True

    def on_invariant(self, weights: Iterable[torch.Tensor], group: Any) -> None:
        rest = iter(weights)
        if (first := next(rest, None)) is not None and not self._kept_equal.get(first):
            self.is_invariant = True
            self._promise([first, *rest], group)

    def _promise(self, weights: Iterable[torch.Tensor], group: Any) -> None:
        for weight in weights:
            self._kept_equal[weight] = True
        is_joined = is_in_group()
        self._groups.add(min(ranks_of(group), default=None) if is_joined else None)
        self._layouts.clear()

    def of(self, names: Names, fingerprints: list[int], census: Census) -> dict[str, Any]:
        """As the fields of a pulse."""
        if (layout := self._layouts.get(names)) is None:
            if len(self._layouts) > _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[names] = self._lay_out(names, census)
        if layout is not self._last_layout:
            self._last_layout, self._last = layout, Notes()
            for (_, weight), place in zip(census.weights, layout.weights, strict=False):
                self._last[weight] = place
        self._last_fingerprints = fingerprints
        return {
            **{name: total.of(fingerprints) for name, total in layout.sums.items()},
            "gradients": tuple(half.of(fingerprints) for half in layout.halves),
            "layout": layout.number,
            "group": self._group() if layout.is_promised else None,
            "is_invariant": self.is_invariant,
        }

    def are_weights_unchanged(self) -> bool:
        """Since the last step."""
        held = list(self._last.items())
        return fingerprints_of(weight for weight, _ in held) == [self._last_fingerprints[place] for _, place in held]

    def _group(self) -> int | None:
        is_local = any(runs_local_sgd(ddp) for ddp, _ in self._ddps.items())
        return next(iter(self._groups)) if len(self._groups) == 1 and not is_local else None

    def _lay_out(self, names: Names, census: Census) -> _Layout:
        slots = [(kind, name) for kind, group in names for name in group]
        promised = {name for name, weight in census.weights if self._kept_equal.get(weight)}

        def places(kind: Kind, only_shared: bool) -> list[int]:
            return [
                place
                for place, (its, name) in enumerate(slots)
                if its is kind and not (only_shared and promised and name.partition("/")[0] not in promised)
            ]

        gradients, weights = places(Kind.GRADIENT, True), places(Kind.WEIGHT, False)
        sums = {
            "weights": weights or places(Kind.MARKED, False),
            "state": [place for place, (kind, _) in enumerate(slots) if kind in DECISIVE],
            "shared": places(Kind.WEIGHT, True),
            "optimizer": places(Kind.OPTIMIZER, True),
            "settings": places(Kind.SETTINGS, False),
        }
        middle = len(gradients) // 2
        halves = _Sum(gradients[:middle] or gradients), _Sum(gradients[middle:])
        number = zlib.crc32(repr([slots[place][1] for place in sums["shared"]]).encode())
        return _Layout(number, {name: _Sum(chosen) for name, chosen in sums.items()}, halves, weights, bool(promised))
