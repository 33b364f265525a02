"""Lays many tensors out in a few flat buckets. Sums are taken element by element, so this has no effect on bits."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch


def in_buckets(tensors: Sequence[torch.Tensor], order: Iterable[int], limit: int) -> list[list[int]]:
    """The tensors' numbers, by dtype and device. Buckets come in the order they fill. Empty tensors have none."""
    full: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for number in order:
        if (tensor := tensors[number]).numel():
            members, size = filling.pop((tensor.dtype, tensor.device), ([], 0))
            members.append(number)
            if size + tensor.nbytes >= limit:
                full.append(members)
            else:
                filling[tensor.dtype, tensor.device] = members, size + tensor.nbytes
    return full + [members for members, _ in filling.values()]


class Bucket:
    """Room for one value of each member, with the member's strides. It can be cut into `parts` equal parts."""

    def __init__(self, members: Sequence[torch.Tensor], parts: int) -> None:
        *starts, size = itertools.accumulate((member.numel() for member in members), initial=0)
        self.flat = torch.zeros(size + -size % parts, dtype=members[0].dtype, device=members[0].device)
        self.views = [
            self.flat.as_strided(member.shape, torch.empty_like(member, device="meta").stride(), start)
            for member, start in zip(members, starts, strict=True)
        ]
