"""Reads the same elements of two stored tensors, a block at a time. Torch is imported only when it is needed."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator

from ..reading.regions import Region
from ..reading.tensors import Box, Layout, Piece, StoredTensor, blocks_of, item_size, overlap, volume


def unequal_blocks(first: StoredTensor, second: StoredTensor) -> Iterator[tuple[bytes, bytes, Region, Region]]:
    """Of tensors with one shape and dtype: the blocks whose bytes differ, and the storages that they lie in."""
    size = item_size(first.dtype)
    layout_of = functools.cache(lambda piece: piece.layout())
    for ours, theirs in _overlapping(first, second):
        left, right = layout_of(ours), layout_of(theirs)
        for block in blocks_of(overlap(ours.box, theirs.box), size):
            pair = _read(first.dtype, ours.box, left, block), _read(first.dtype, theirs.box, right, block)
            if pair[0] != pair[1]:
                yield *pair, left.storage, right.storage


def _overlapping(first: StoredTensor, second: StoredTensor) -> Iterator[tuple[Piece, Piece]]:
    """With many ranks, to try every pair would take long. Only those that meet in the first dimension are tried."""
    if not first.shape:
        yield first.pieces[0], second.pieces[0]
    elif first.elements:
        others = sorted(second.pieces, key=lambda piece: piece.box[0].start)
        starts, longest = [piece.box[0].start for piece in others], max(len(piece.box[0]) for piece in others)
        for ours in first.pieces:
            low, high = bisect.bisect(starts, ours.box[0].start - longest), bisect.bisect_left(starts, ours.box[0].stop)
            yield from ((ours, theirs) for theirs in others[low:high] if all(overlap(ours.box, theirs.box)))


def _read(dtype: str, piece: Box, layout: Layout, block: Box) -> bytes:
    size, shape = item_size(dtype), tuple(map(len, block))
    steps = zip(block, piece, layout.strides, strict=True)
    start = layout.offset + sum((wanted.start - held.start) * stride for wanted, held, stride in steps)
    if layout.is_plain(shape):
        return layout.storage.read(start * size, volume(block) * size)
    from .arithmetic import gather

    return gather(layout.storage.part(start * size, layout.span(shape) * size).mapped(), dtype, shape, layout)
