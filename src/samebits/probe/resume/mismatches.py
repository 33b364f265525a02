"""Describes state that differs from the uninterrupted run's, for the host to put into a finding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...model.resume import Mismatch, Part
from ...model.sources import Place
from ...torch_private import local_part
from ..state import tensors_in
from . import words
from .holders import GlobalGenerator, Piece
from .origins import Origins, line_of_name
from .walk import Path, resolve


class Kept(NamedTuple):
    """An object of the uninterrupted run."""

    path: Path
    name: str  # the same at every moment
    words: str
    fingerprints: dict[tuple[Part, str], int]
    fixed: set[tuple[Part, str]]  # the pieces that are as they were at the first backward pass


class Differing(NamedTuple):
    kept: Kept
    holder: Any  # its twin in this process
    piece: Piece
    theirs: Any


def mismatch_of(
    remedy: str,
    pieces: Sequence[Differing],
    roots: Mapping[str, Any],
    origins: Origins,
    weight_names: Mapping[int, str],
) -> Mismatch:
    kept, holder, piece, theirs = pieces[0]
    is_tensor = any(True for _ in tensors_in(theirs))
    own_tensors = (local_part(tensor) for _, tensor in tensors_in(piece.value) if piece.apart)
    return Mismatch(
        remedy,
        piece.part,
        kept.words,
        tuple(key for each in pieces for key in words.keys_of(each.piece, each.theirs, weight_names)),
        words.for_change(piece, theirs),
        _made_at(pieces[0], roots, origins),
        origins.restored.get(holder.name, ()) if isinstance(holder, GlobalGenerator) else (),
        is_fixed=(piece.part, piece.key) in kept.fixed and isinstance(theirs, int | float | None),
        is_unchanged=(piece.part, piece.key) in kept.fixed,
        is_tensor=is_tensor,
        is_blank=is_tensor and not any(tensor.count_nonzero() for tensor in own_tensors),
    )


def _made_at(differing: Differing, roots: Mapping[str, Any], origins: Origins) -> tuple[Place, ...]:
    """The piece's own line, then its holder's; or else that of the variable through which the holder was found."""
    kept, holder, piece, _ = differing
    root, *names = kept.path
    lines = origins.of_object(holder, resolve(roots, kept.path[:-1]) if names else None, kept.path[-1])
    if piece.part not in (Part.WEIGHTS, Part.GRADIENTS):
        lines = line_of_name(holder if piece.owner is None else piece.owner, piece.key.rpartition(".")[2]) + lines
    return lines or (line_of_name(roots.get(root), names[0]) if names else ())
