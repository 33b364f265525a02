"""Reads the same elements of two stored tensors, a block at a time. Torch is imported only when it is needed."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from .reading.regions import Region
from .reading.tensors import Box, Layout, Piece, StoredTensor, blocks_of, item_size, overlap, volume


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
    alike = {piece.box: piece for piece in second.pieces}
    for ours in first.pieces if first.elements else ():
        others = (alike[ours.box],) if ours.box in alike else second.pieces
        for theirs in others:
            # Most pairs are apart in the first dimension, and with many ranks there are millions of pairs.
            is_apart = ours.box and not ours.box[0].stop > theirs.box[0].start < theirs.box[0].stop > ours.box[0].start
            if not is_apart and all(overlap(ours.box, theirs.box)):
                yield ours, theirs


def _read(dtype: str, piece: Box, layout: Layout, block: Box) -> bytes:
    size, shape = item_size(dtype), tuple(map(len, block))
    steps = zip(block, piece, layout.strides, strict=True)
    start = layout.offset + sum((wanted.start - held.start) * stride for wanted, held, stride in steps)
    if layout.is_plain(shape):
        return layout.storage.read(start * size, volume(block) * size)
    from .arithmetic import gather

    return gather(layout.storage.part(start * size, layout.span(shape) * size).mapped(), dtype, shape, layout)
