"""Joins what the ranks hold into one list of items, and decides who writes what.

State is taken for replicated only if its fingerprints agree. Where they do not, each version is kept, with its ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...fingerprints.definition import MASK, header
from ..reading.tensors import ITEM_SIZES, tile, volume
from ..stored.manifest import Item, Piece, as_text


@dataclass
class Version:
    """Of a piece."""

    item: Item
    holders: dict[int, int] = field(default_factory=dict)  # for each rank, the number of its item

    @property
    def piece(self) -> Piece:
        return self.item.pieces[0]

    @property
    def size(self) -> int:
        return volume(self.piece.box) * ITEM_SIZES[self.item.dtype] if self.item.dtype else 0


def versions_of(held: Sequence[Sequence[Item]]) -> list[Version]:
    """From the items of each rank."""
    versions: dict[object, Version] = {}
    for rank, items in enumerate(held):
        for number, item in enumerate(items):
            for piece in item.pieces:
                identity = item.key, item.dtype, item.shape, piece.offsets, piece.shape, piece.sum
                if identity not in versions:
                    versions[identity] = Version(item)
                versions[identity].holders[rank] = number
    return list(versions.values())


def share_out(versions: Sequence[Version], ranks: int) -> list[dict[int, Version]]:
    """What each rank writes, by the number of its item. Holders of the same things each take an unbroken stretch."""
    by_holders: dict[tuple[int, ...], list[Version]] = defaultdict(list)
    for version in versions:
        by_holders[tuple(version.holders)].append(version)
    shares: list[dict[int, Version]] = [{} for _ in range(ranks)]
    writers: dict[object, int] = {}
    for holders, common in by_holders.items():
        sizes = {_bits(version): version.size for version in common} if len(holders) > 1 else {}
        total, before = sum(sizes.values()) + 1, 0
        for bits, size in sizes.items():
            writers[holders, bits] = holders[len(holders) * (before + size // 2) // total]
            before += size
        for version in common:
            writer = writers[holders, _bits(version)] if sizes else holders[0]
            shares[writer][version.holders[writer]] = version
    return shares


def _bits(version: Version) -> object:
    """Tied weights have the same, and so one writer, who writes them once."""
    return version.piece.sum if version.piece.sum != as_text(0) else version.item.key


def join(versions: Sequence[Version]) -> list[Item]:
    """For each key, the first version of each box makes its first item."""
    first: dict[str, Item] = {}
    boxes: set[object] = set()
    others = []
    for version in versions:
        item, piece = version.item, version.piece
        main = first.get(item.key) or first.setdefault(item.key, replace(item, pieces=[]))
        if (main.dtype, main.shape) == (item.dtype, item.shape) and (item.key, piece.offsets) not in boxes:
            boxes.add((item.key, piece.offsets))
            main.pieces.append(piece)
        else:
            others.append(replace(item, ranks=tuple(version.holders)))
    items = [*first.values(), *others]
    for item in items:
        item.fingerprint = _of_whole(item)
    return items


def _of_whole(item: Item) -> str | None:
    is_one = len(item.pieces) == 1 and item.pieces[0].shape == item.shape
    if item.dtype is None or not (is_one or tile(item.shape, [piece.box for piece in item.pieces])):
        return None
    return as_text((header(item.dtype, item.shape) + sum(int(piece.sum, 16) for piece in item.pieces)) & MASK)
