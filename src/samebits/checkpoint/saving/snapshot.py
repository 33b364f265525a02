"""One rank's state at one moment, apart from the live objects."""

from __future__ import annotations

import threading
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...fingerprints.definition import dtype_name
from ...model.errors import CheckpointError
from ...model.wording import listed
from ...torch_private import unobserved
from ...torch_private.tensors import versions_of
from ..buffers import Buffer
from ..shards import Local
from ..state.trees import Dumped, flatten
from ..state.values import dump
from ..stored.manifest import STRUCTURE, Item, Piece, as_text, of_bytes
from .copying import Copy
from .image import Image, lay_out
from .sources import Sources


@dataclass(frozen=True)
class Contents:
    """The items say what is there, but not yet where it is stored."""

    items: list[Item]
    sources: list[int | bytes]  # for each item, the number of its archive in the image, or its bytes
    image: Image
    view: memoryview


class Snapshot:
    """`late` has the addresses of the tensors that are copied only after the constructor has returned."""

    def __init__(self, roots: Mapping[str, Any], buffer: Buffer, late: Container[int]) -> None:
        leaves, self.structure = flatten(roots)
        self._values = leaves.values | {STRUCTURE: self.structure}
        with unobserved():
            self._sources = sources = Sources(leaves.tensors)
            self._image, self._view = lay_out(buffer, sources.forms), buffer.view
            self._versions = versions_of(sources.live)
            numbers: tuple[list[int], list[int]] = [], []
            for number, address in enumerate(sources.addresses):
                numbers[address in late].append(number)
            self._copies = [Copy(buffer, sources, self._image.starts, part) for part in numbers]
        now, later = self._copies
        now.work(torch.get_num_threads())
        now.hold_devices()
        self._failure: CheckpointError | None = None
        self._look_for_writes(numbers[0], "was written to while save() copied it. Is another thread at work on it?")
        self._late, self._later = numbers[1], later if numbers[1] else None
        self._looking = threading.Lock()

    @property
    def is_broken(self) -> bool:
        return self._failure is not None

    def settle(self) -> None:
        """For the training thread: finish the late copy, after which the live tensors may change."""
        if (later := self._later) is not None:
            later.work(torch.get_num_threads())
            later.hold_devices()
            self._look_for_broken_promise(is_last=True)

    def finish(self) -> Contents:
        """For the thread in the background."""
        self._copies[1].work(threads=1)
        sources, sums = self._sources, {number: value for copy in self._copies for number, value in copy.sums().items()}
        items = [_describe(key, sources, number, sums.get(number, 0)) for key, number in sources.numbers.items()]
        dumped = {k: v.data if isinstance(v, Dumped) else dump(k, v) for k, v in self._values.items()}
        items += [Item(key, [Piece(of_bytes(data))]) for key, data in dumped.items()]
        self.require_intact()
        return Contents(items, [*sources.numbers.values(), *dumped.values()], self._image, self._view)

    def require_intact(self, is_last: bool = False) -> None:
        """A version counter moves only as a write ends, so this is asked again as late as can be."""
        self._look_for_broken_promise(is_last)
        if self._failure is not None:
            raise self._failure

    def _look_for_broken_promise(self, is_last: bool) -> None:
        with self._looking:
            if self._later is not None:
                advice = "With lazy=True, only an optimizer that the Checkpointer was given may write to it."
                self._look_for_writes(self._late, f"was written to between save() and the next step. {advice}")
            if is_last:
                self._later = None

    def _look_for_writes(self, numbers: list[int], complaint: str) -> None:
        keys, live, before = self._sources.keys, self._sources.live, self._versions
        now = versions_of([live[number] for number in numbers])
        written = [keys[number] for number, version in zip(numbers, now, strict=True) if version != before[number]]
        if written and self._failure is None:
            self._failure = CheckpointError(f"{listed(written)} {complaint}")


def _describe(key: str, sources: Sources, number: int, keyed_sum: int) -> Item:
    if number in sources.unusual:
        return _describe_unusual(key, sources.unusual[number][0], keyed_sum)
    dtype, shape = sources.forms[number][0], tuple(sources.forms[number][1])
    return Item(key, [Piece(as_text(keyed_sum), (0,) * len(shape), shape)], dtype_name(dtype), shape, device="cpu")


def _describe_unusual(key: str, source: Local, keyed_sum: int) -> Item:
    tensor = source.tensor
    is_held = tensor.numel() > 0 or 0 in source.whole
    shape = tuple(tensor.shape) if tensor.numel() else source.whole
    pieces = [Piece(as_text(keyed_sum), source.offsets if tensor.numel() else (0,) * len(shape), shape)] * is_held
    order = () if tensor.is_contiguous() else tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))
    dtype, device = dtype_name(tensor.dtype), tensor.device.type
    return Item(key, pieces, dtype, source.whole, device=device, order=order, placements=source.placements)
