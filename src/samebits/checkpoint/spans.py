"""The C kernel's copy, which takes the keyed sums of what it reads in the same pass."""

from __future__ import annotations

from array import array
from collections import defaultdict
from typing import Any

from ..fingerprints import native
from ..fingerprints.definition import MASK
from .shards import Local


class Spans:
    """Of ordinary tensors in host memory."""

    def __init__(self) -> None:
        self._spans, self._targets, self._sums, self._progress = array("Q"), array("Q"), array("Q"), array("Q", [0, 0])
        self._owners: list[int] = []
        self._storages: list[Any] = []  # `tensor.data = other` must not free what is still to be read

    def add(self, number: int, source: Local, target: int) -> None:
        """`target` is an address."""
        tensor, positions = source.tensor, source.positions
        address, run = tensor.data_ptr(), tensor.nbytes // len(positions)
        self._storages.append(tensor.untyped_storage())
        for position in positions:
            self._spans.extend((address, run, position))
            self._targets.append(target)
            self._owners.append(number)
            self._sums.append(0)
            address, target = address + run, target + run

    def add_whole(self, numbers: list[int], addresses: list[int], sizes: list[int], targets: list[int]) -> None:
        """Many tensors that are no shards. The caller keeps their storages."""
        spans = [0] * (3 * len(numbers))
        spans[0::3], spans[1::3] = addresses, sizes
        self._spans.fromlist(spans)
        self._targets.fromlist(targets)
        self._sums.frombytes(bytes(8 * len(numbers)))
        self._owners += numbers

    def copy(self, threads: int) -> None:
        """Any number of threads may call this. Each returns once the whole copy is done."""
        if native.KERNEL is not None and self._owners:
            native.KERNEL.copy_spans(self._spans, self._targets, self._sums, self._progress, threads)

    def sums(self) -> dict[int, int]:
        totals: dict[int, int] = defaultdict(int)
        for owner, value in zip(self._owners, self._sums, strict=True):
            totals[owner] = (totals[owner] + value) & MASK
        return totals
