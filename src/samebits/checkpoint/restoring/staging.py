"""Brings the boxes that a rank needs into host memory, with their keyed sums, and from there into the live tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...fingerprints import native
from ...fingerprints.definition import MASK, header
from ...fingerprints.sums import finish_sums, start_sums
from ...fingerprints.tensors import is_ordinary
from ...model.errors import CheckpointError, DamagedCheckpointError
from ...model.wording import listed
from ..buffers import tensor_on
from ..reading.tensors import Box, overlap, volume
from ..shards import Local
from ..spans import Spans
from ..stored.manifest import Item, Manifest, Piece, Place, as_text, of_bytes
from .fetching import Fetcher, frames_of

_ROWS_BYTES = 64 << 20


@dataclass(frozen=True)
class Staged:
    item: Item
    box: Box
    tensor: torch.Tensor
    keyed_sum: int
    piece: Piece | None  # if it is exactly one

    @property
    def is_sound(self) -> bool | None:
        """None if only the sums of all ranks can tell."""
        if self.piece is not None:
            return as_text(self.keyed_sum) == self.piece.sum
        return is_whole(self.item, self.keyed_sum) if self.tensor.shape == self.item.shape else None


def is_whole(item: Item, keyed_sum: int) -> bool:
    return as_text((header(item.dtype, item.shape) + keyed_sum) & MASK) == item.fingerprint


def stage(
    fetcher: Fetcher, manifest: Manifest, wanted: Sequence[tuple[Item, Box]], files: Sequence[str] = ()
) -> tuple[list[Staged], list[str]]:
    """Also those of `files` whose frames are damaged. The tensors hold until the fetcher is used again."""
    pieces = [next((piece for piece in item.pieces if piece.box == box), None) for item, box in wanted]
    assembled = [_assemble(fetcher, *want) for want, piece in zip(wanted, pieces, strict=True) if piece is None]
    frames = frames_of(manifest, files)
    views = iter(fetcher.fetch([*(p.place for p in pieces if p is not None), *itertools.chain(*frames.values())]))
    others = iter(assembled)
    tensors = [
        next(others) if piece is None else tensor_on(next(views), _dtype(item), piece.shape)
        for (item, _), piece in zip(wanted, pieces, strict=True)
    ]
    damaged = [f for f, at in frames.items() if of_bytes(*itertools.islice(views, len(at))) != manifest.files[f].frame]
    boxes = [Local(t, item.shape, tuple(r.start for r in box)) for t, (item, box) in zip(tensors, wanted, strict=True)]
    sums = finish_sums(start_sums([(local.tensor, local.positions) for local in boxes]))
    staged = zip(wanted, tensors, sums, pieces, strict=True)
    return [Staged(item, box, tensor, total, piece) for (item, box), tensor, total, piece in staged], damaged


def copy_into(targets: Sequence[Local], staged: Sequence[Staged]) -> None:
    """The kernel's copy is the faster, and shows whether a mapped file still gives what was verified."""
    spans = Spans()
    for number, (target, source) in enumerate(zip(targets, staged, strict=True)):
        is_alike = target.tensor.is_cpu and target.tensor.dtype == source.tensor.dtype and is_ordinary(target.tensor)
        if native.KERNEL is not None and is_alike:
            spans.add(number, target._replace(tensor=source.tensor), target.tensor.data_ptr())
        else:
            target.tensor.copy_(source.tensor)
    spans.copy(torch.get_num_threads())
    torch.autograd.graph.increment_version([target.tensor for target in targets])
    if changed := [staged[n].item.key for n, total in spans.sums().items() if total != staged[n].keyed_sum]:
        raise CheckpointError(
            f"{listed(changed)} changed in the file as it was loaded, so the job's state is not sound"
        )


def whole_box(item: Item) -> Box:
    return tuple(map(range, item.shape))


def _assemble(fetcher: Fetcher, item: Item, box: Box) -> torch.Tensor:
    """From another sharding. Only the rows that overlap are read, a few at a time."""
    overlaps = [(piece, common) for piece in item.pieces if volume(common := overlap(piece.box, box))]
    if sum(volume(common) for _, common in overlaps) != volume(box):
        raise DamagedCheckpointError(f"it does not hold this rank's part of {item.key}")
    tensor = torch.empty(tuple(map(len, box)), dtype=_dtype(item), device="cpu")
    for piece, common in overlaps:
        row_bytes = piece.place.size // piece.shape[0]
        at_once = max(_ROWS_BYTES // row_bytes, 1)
        for rows in (common[0][start : start + at_once] for start in range(0, len(common[0]), at_once)):
            start = piece.place.start + (rows.start - piece.offsets[0]) * row_bytes
            (view,) = fetcher.fetch([Place(piece.place.file, start, len(rows) * row_bytes)])
            source, part = tensor_on(view, tensor.dtype, (len(rows), *piece.shape[1:])), (rows, *common[1:])
            tensor[_within(part, box)].copy_(source[_within(part, (rows, *piece.box[1:]))])
    return tensor


def _within(part: Box, box: Box) -> tuple[slice, ...]:
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True))


def _dtype(item: Item) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(item.dtype))
    return dtype
