"""manifest.json: where each value lies in a checkpoint's files, and the fingerprints of all their bytes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ...fingerprints.definition import digest
from ...model.errors import DamagedCheckpointError, FormatError
from ..reading.dcp import KIND as KIND
from ..reading.dcp import MANIFEST as MANIFEST
from ..reading.dcp import OWN as OWN
from ..reading.dcp import STRUCTURE as STRUCTURE
from ..reading.tensors import ITEM_SIZES, Box, box_at

FORMAT = 1
INDEX = ".metadata"
MAX_MANIFEST_BYTES = 4 << 30
OUR_FILES = re.compile(r"__\d+_[01]\.distcp|\.metadata|manifest\.json")

Natural = Annotated[int, Meta(ge=0, le=1 << 62)]
Shape = Annotated[tuple[Natural, ...], Meta(max_length=64)]


class Place(Struct, frozen=True, array_like=True, gc=False):
    """Bytes in a file."""

    file: str
    start: Natural
    size: Natural


class Piece(Struct, omit_defaults=True, gc=False):
    """A box of a tensor, with its keyed sum as a part of the whole; or another value, with its fingerprint."""

    sum: str
    offsets: Shape = ()
    shape: Shape = ()
    place: Place = Place("", 0, 0)

    @property
    def box(self) -> Box:
        return box_at(self.offsets, self.shape)


class Item(Struct, omit_defaults=True, gc=False):
    key: str
    pieces: list[Piece]
    dtype: str | None = None  # None for a value that is no tensor
    shape: Shape = ()
    fingerprint: str | None = None  # of the whole tensor, if the pieces make it up
    ranks: tuple[Natural, ...] = ()  # that hold this, and not the key's first item
    device: str = "cpu"
    order: Shape = ()  # of the dimensions in memory, if that is not the usual one
    placements: tuple[str, ...] = ()  # of a DTensor

    @property
    def stored_key(self) -> str:
        """As DCP knows it."""
        return f"{OWN}.ranks.{self.ranks[0]}.{self.key}" if self.ranks else self.key


class File(Struct, gc=False):
    size: Natural
    frame: str  # the fingerprint of its bytes that are in no piece


class Manifest(Struct, kw_only=True):
    kind: str = KIND
    format: int = FORMAT
    step: Natural
    world_size: Natural
    save: tuple[str, Natural]  # the start of the job that saved it, and the number of that job's save
    names: list[str]
    files: dict[str, File]
    items: list[Item]


def data_files(rank: int) -> tuple[str, str]:
    """For a rank's tensors, and for its other values."""
    return f"__{rank}_0.distcp", f"__{rank}_1.distcp"


def as_text(value: int) -> str:
    return f"{value:016x}"


def of_bytes(*parts: bytes | memoryview) -> str:
    return as_text(digest("bytes", b"".join(parts)))


def gaps(file: str, size: int, places: Iterable[Place]) -> Iterator[Place]:
    """What these places in a file leave of it."""
    end = 0
    for start, length in sorted({(place.start, place.size) for place in places} | {(size, 0)}):
        if start > end:
            yield Place(file, end, start - end)
        end = max(end, start + length)


def encode(manifest: Manifest) -> bytes:
    content = msgspec.json.encode(manifest)
    return content[:-1] + f',"fingerprint":"{of_bytes(content)}"}}'.encode()


def decode(text: bytes, path: str) -> Manifest:
    """The fingerprint is of the compact JSON, so indenting the file or changing its line ends does not damage it."""
    try:
        document = msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=dict)
        if document.pop("fingerprint", None) != of_bytes(msgspec.json.encode(document)):
            raise ValueError("its content does not have its fingerprint")
        if document.get("format") != FORMAT:
            raise FormatError(f"{path} is of format {document.get('format')!r:.20}; upgrade samebits to read it")
        manifest = msgspec.convert(document, Manifest)
        _require_consistent(manifest.items, manifest.files)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise DamagedCheckpointError(f"{MANIFEST} is damaged: {str(error)[:100]}") from None
    return manifest


def _require_consistent(items: Sequence[Item], files: dict[str, File]) -> None:
    if not all(map(OUR_FILES.fullmatch, files)):
        raise ValueError("it names a file that is not a checkpoint's")
    for item in items:
        if item.dtype is not None and math.prod(item.shape) * ITEM_SIZES.get(item.dtype, 0) >= 1 << 63:
            raise ValueError(f"{item.key!a} is larger than any tensor can be")
        for piece in item.pieces:
            place = piece.place
            fits = place.file in files and place.start + place.size <= files[place.file].size
            if item.dtype is None:
                fits = fits and len(item.pieces) == 1
            else:
                dims = zip(piece.offsets, piece.shape, item.shape, strict=True)
                fits = fits and place.size == math.prod(piece.shape) * ITEM_SIZES.get(item.dtype, -1)
                fits = fits and all(offset + size <= whole for offset, size, whole in dims)
            if not fits:
                raise ValueError(f"a piece of {item.key!a} does not fit")
