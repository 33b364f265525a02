"""The op-by-op part of a record, and its encoding (docs/reference/formats.md)."""

from __future__ import annotations

import enum
import json
import struct
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .records import Frame, encode_frame

CHUNK_HEADER = struct.Struct("<II")  # step, size of the tables
UNREAD = 2**64 - 1  # in place of the sum of a tensor whose bits were not taken
INITIAL = "initial"  # the name of the mark that holds the weights of step 0


class Role(str, enum.Enum):
    """How an op's outputs come about."""

    COMPUTE = "compute"
    RANDOM = "random"
    ALLOCATE = "allocate"  # leaves its output unwritten
    ENTER = "enter"  # wraps data that was made outside torch
    LOADER = "loader"  # a batch from a DataLoader's workers
    SELECT = "select"  # a view of a part of a tensor
    COLLECTIVE = "collective"
    UPDATE = "update"  # a whole optimizer step, whose ops were not traced
    MARK = "mark"  # no op: its inputs are tensors as the record saw them, and its scalars their names


class Operator(NamedTuple):
    name: str
    role: Role
    scratch: tuple[int, ...] = ()  # outputs that the kernel leaves partly unwritten


class Line(NamedTuple):
    file: str
    number: int
    in_library: bool = False


class Site(NamedTuple):
    """Where an op was called. For a backward op, where its forward op was."""

    lines: tuple[Line, ...]  # innermost first
    module: str | None = None
    backward: bool = False


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extent: int  # bytes from the first element to the end of the last
    dense: bool  # every byte of the extent belongs to exactly one element


class Operand(NamedTuple):
    storage: int  # a serial number, never reused within a process
    address: int
    layout: Layout
    bits: int  # the keyed sum in memory order, so that a transposed view has the sum of its base

    @property
    def end(self) -> int:
        return self.address + self.layout.extent


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    index: int
    step: int
    operator: Operator
    site: Site
    scalars: str  # the arguments that are not tensors
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


def encode_chunk(step: int, tables: dict[str, list[object]], words: Sequence[int]) -> bytes:
    """`tables` holds the entries that are new since the last chunk; `words` the ops, which refer to them."""
    text = json.dumps(tables, separators=(",", ":")).encode()
    body = zlib.compress(text + array("Q", words).tobytes(), 1)
    return encode_frame(Frame.TRACE, CHUNK_HEADER.pack(step, len(text)) + body)
