"""A tensor that is still in its files."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...model.errors import FormatError
from .regions import BLOCK_BYTES, Region

Box = tuple[range, ...]  # the indices in each dimension

ITEM_SIZES = {
    "bool": 1,
    "bfloat16": 2,
    "qint8": 1,
    "quint8": 1,
    "qint32": 4,
    "bits8": 1,
    "bits16": 2,
    "float4_e2m1fn_x2": 1,
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    **{f"complex{8 * size}": size for size in (4, 8, 16)},
}
_MAX_DIMENSIONS = 64
_MAX_EXPANDED_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Layout:
    """Where elements lie. The offset and the strides count elements."""

    storage: Region
    offset: int
    strides: tuple[int, ...]
    conjugated: bool = False
    negated: bool = False

    def span(self, shape: Sequence[int]) -> int:
        """The elements from the first to the last."""
        if 0 in shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))

    def is_plain(self, shape: Sequence[int]) -> bool:
        """Whether the bytes are the elements, one after another."""
        steps = zip(shape, self.strides, row_major(shape), strict=True)
        return all(size == 1 or ours == plain for size, ours, plain in steps) and not (self.conjugated or self.negated)


@dataclass(frozen=True)
class Piece:
    box: Box
    layout: Callable[[], Layout]  # to find it may take reading


@dataclass(frozen=True, eq=False)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    shard: str | None = None  # which part of a distributed tensor this is, if it is not all

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"a {self.dtype} tensor of shape {list(self.shape)}"


@dataclass(frozen=True)
class NoData:
    """A tensor that was saved without elements."""


def natural_numbers(values: Any) -> tuple[int, ...]:
    if len(values) > _MAX_DIMENSIONS or not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise ValueError("a tensor has an impossible shape")
    return tuple(values)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def box_at(offsets: Any, shape: Any) -> Box:
    pairs = zip(natural_numbers(offsets), natural_numbers(shape), strict=True)
    return tuple(range(start, start + size) for start, size in pairs)


def item_size(dtype: str) -> int:
    if dtype not in ITEM_SIZES:
        raise FormatError(f"it holds a tensor of the dtype {dtype[:40]!a}, which samebits does not know")
    return ITEM_SIZES[dtype]


def stored_whole(dtype: str, shape: Any, layout: Layout) -> StoredTensor:
    shape, size = natural_numbers(shape), item_size(dtype)
    natural_numbers(layout.strides), natural_numbers([layout.offset])
    if span := layout.span(shape):
        layout.storage.part(layout.offset * size, span * size)
    if math.prod(shape) > max(span, _MAX_EXPANDED_ELEMENTS):
        raise FormatError(f"it expands {span:,} stored elements to more than {_MAX_EXPANDED_ELEMENTS:,}")
    return StoredTensor(dtype, shape, (Piece(tuple(map(range, shape)), lambda: layout),))


def stored_in_pieces(name: str, dtype: str, shape: tuple[int, ...], pieces: Sequence[Piece]) -> StoredTensor:
    item_size(dtype)
    pieces = [piece for piece in pieces if all(piece.box)]
    if not tile(shape, [piece.box for piece in pieces]):
        raise FormatError(f"the saved shards of {name!a} do not make up the whole tensor, each element once")
    return StoredTensor(dtype, shape, tuple(pieces))


def tile(shape: tuple[int, ...], boxes: Sequence[Box]) -> bool:
    whole = tuple(map(range, shape))
    if any(overlap(box, whole) != box for box in boxes) or sum(map(volume, boxes)) != volume(whole):
        return False
    cuts = [sorted(set(ranges), key=lambda indices: indices.start) for ranges in zip(*boxes, strict=True)]
    if all(left.stop <= right.start for ranges in cuts for left, right in itertools.pairwise(ranges)):
        return len(set(boxes)) == len(boxes)  # cells of one grid, which is quick to check for any number of ranks
    return not any(all(overlap(left, right)) for left, right in itertools.combinations(boxes, 2))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(first: Box, second: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def blocks_of(box: Box, size: int) -> Iterator[Box]:
    """Parts of at most BLOCK_BYTES, in the order of the elements. `size` is that of one element."""
    if volume(box) * size <= BLOCK_BYTES:
        yield box
    elif rows := BLOCK_BYTES // (volume(box[1:]) * size):
        yield from ((box[0][start : start + rows], *box[1:]) for start in range(0, len(box[0]), rows))
    else:
        yield from ((range(row, row + 1), *rest) for row in box[0] for rest in blocks_of(box[1:], size))
