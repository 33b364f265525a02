"""DCP's folders from use_collectives=False, in which each rank has an index of its own, and nothing is left out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...model.errors import FormatError
from .dcp import Index
from .regions import Region, naming
from .tensors import Box, Piece, StoredTensor, stored_in_pieces
from .values import Leaves, gather

_NAME = re.compile(r"__(\d{1,7})\.metadata")


def rank_of_index(path: str) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(os.path.basename(path))) else None


def read_ranks(paths: Mapping[int, str]) -> tuple[Leaves, set[str]]:
    """The values, and the paths of the data files. A copy that differs from the first is kept, as `rank1.NAME`."""
    if missing := set(range(len(paths))) - paths.keys():
        raise FormatError(f"it is incomplete: its file '__{min(missing)}.metadata' is missing")
    holders: dict[str, dict[int, Index]] = {}
    files: set[str] = set()
    for rank, path in sorted(paths.items()):
        with naming(path):
            index = Index(Region.of(path), os.path.dirname(path))
        files |= index.files
        for name in index.names:
            holders.setdefault(name, {})[rank] = index
    return gather(leaf for name, ranks in holders.items() for leaf in _joined(name, ranks)), files


def _joined(name: str, ranks: Mapping[int, Index]) -> Iterator[tuple[str, Any]]:
    first = next(iter(ranks.values()))
    kind = first.kind(name)
    pieces: dict[Box, Piece] = {}
    for rank, index in ranks.items():
        if kind is not None and index.kind(name) == kind:
            for piece in index.pieces(name, kind[0]):
                if pieces.setdefault(piece.box, piece) is not piece and not _is_copy(piece, pieces[piece.box]):
                    shape = tuple(map(len, piece.box))
                    alone = Piece(tuple(map(range, shape)), piece.layout)
                    yield f"rank{rank}.{name}", StoredTensor(kind[0], shape, (alone,))
        elif index.kind(name) != kind or not _has_same_bytes(index.bytes_of(name), first.bytes_of(name)):
            yield from ((f"rank{rank}.{key}", value) for key, value in index.leaves(name))
    yield from first.leaves(name) if kind is None else [(name, stored_in_pieces(name, *kind, list(pieces.values())))]


def _is_copy(piece: Piece, other: Piece) -> bool:
    ours, theirs = piece.layout(), other.layout()
    return vars(ours) | {"storage": theirs.storage} == vars(theirs) and _has_same_bytes(ours.storage, theirs.storage)


def _has_same_bytes(one: Region, other: Region) -> bool:
    return one.size == other.size and all(map(bytes.__eq__, one.blocks(), other.blocks()))
