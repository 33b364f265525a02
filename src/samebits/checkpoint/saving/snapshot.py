"""One rank's state at one moment, apart from the live objects."""

from __future__ import annotations

import threading
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...fingerprints.tensors import has_data, is_ordinary
from ...model.errors import CheckpointError
from ...model.wording import listed
from ...torch_private import unobserved
from ...torch_private.tensors import version_of
from ..buffers import Buffer
from ..reading.tensors import ITEM_SIZES
from ..shards import Local, dtype_name, local_of
from ..state.trees import Dumped, flatten
from ..state.values import dump
from ..stored.manifest import STRUCTURE, Item, Piece, as_text, of_bytes
from .copying import Copy, Task
from .image import Image, lay_out

_DTYPES = frozenset(getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name))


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
        self._numbers: dict[str, int] = {}  # tied weights have one
        self._keys: list[str] = []
        self._live: list[torch.Tensor] = []
        self._are_ordinary: list[bool] = []
        with unobserved():
            sources = self._distinct(leaves.tensors)
            self._image = lay_out(buffer, [(s.tensor.dtype, s.tensor.shape, s.tensor.nbytes) for s in sources])
            self._view, self._sources = buffer.view, sources
            self._versions = list(map(version_of, self._live))
            tasks: tuple[list[Task], list[Task]] = [], []
            for number, (source, start) in enumerate(zip(sources, self._image.starts, strict=True)):
                tasks[source.tensor.data_ptr() in late].append((number, source, start))
            self._copies = [Copy(buffer, part, self._are_ordinary) for part in tasks]
        now, later = self._copies
        now.work(torch.get_num_threads())
        now.hold_devices()
        self._failure: CheckpointError | None = None
        self._look_for_writes(tasks[0], "was written to while save() copied it. Is another thread at work on it?")
        self._late_tasks, self._later = tasks[1], later if tasks[1] else None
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
        sums = {number: value for copy in self._copies for number, value in copy.sums(self._keys).items()}
        items = [_describe(key, self._sources[n], sums.get(n, 0)) for key, n in self._numbers.items()]
        dumped = {k: v.data if isinstance(v, Dumped) else dump(k, v) for k, v in self._values.items()}
        items += [Item(key, [Piece(of_bytes(data))]) for key, data in dumped.items()]
        self.require_intact()
        return Contents(items, [*self._numbers.values(), *dumped.values()], self._image, self._view)

    def require_intact(self, is_last: bool = False) -> None:
        """A version counter moves only as a write ends, so this is asked again as late as can be."""
        self._look_for_broken_promise(is_last)
        if self._failure is not None:
            raise self._failure

    def _distinct(self, tensors: Mapping[str, torch.Tensor]) -> list[Local]:
        sources: list[Local] = []
        seen: dict[object, int] = {}
        for key, tensor in tensors.items():
            source = local_of(tensor)
            local = source.tensor
            if not ((is_simple := is_ordinary(local)) or has_data(local)) or local.dtype not in _DTYPES:
                raise CheckpointError(f"cannot save {key}: it is a {local.dtype} tensor without data on {local.device}")
            view = local.data_ptr(), local.dtype, is_simple or (local.stride(), local.is_conj(), local.is_neg())
            number = self._numbers[key] = seen.setdefault((view, local.shape, source[1:]), len(sources))
            if number == len(sources):
                sources.append(source)
                self._keys.append(key)
                self._live.append(tensor)
                self._are_ordinary.append(is_simple)
        return sources

    def _look_for_broken_promise(self, is_last: bool) -> None:
        with self._looking:
            if self._later is not None:
                advice = "With lazy=True, only an optimizer that the Checkpointer was given may write to it."
                self._look_for_writes(self._late_tasks, f"was written to between save() and the next step. {advice}")
            if is_last:
                self._later = None

    def _look_for_writes(self, tasks: list[Task], complaint: str) -> None:
        written = [self._keys[n] for n, _, _ in tasks if version_of(self._live[n]) != self._versions[n]]
        if written and self._failure is None:
            self._failure = CheckpointError(f"{listed(written)} {complaint}")


def _describe(key: str, source: Local, keyed_sum: int) -> Item:
    tensor = source.tensor
    is_held = tensor.numel() > 0 or 0 in source.whole
    shape = tuple(tensor.shape) if tensor.numel() else source.whole
    pieces = [Piece(as_text(keyed_sum), source.offsets if tensor.numel() else (0,) * len(shape), shape)] * is_held
    order = () if tensor.is_contiguous() else tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))
    dtype, device = dtype_name(tensor.dtype), tensor.device.type
    return Item(key, pieces, dtype, source.whole, device=device, order=order, placements=source.placements)
