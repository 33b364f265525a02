"""The format of `samebits run --record`: one file to which every trainer of a job appends (docs/reference/formats.md).

Each trainer has a stream. Its steps are blocks without a header: a key names the channel that says how to read them.
"""

from __future__ import annotations

import json
import math
import os
import struct
import zlib
from dataclasses import dataclass, field

from .records import DECISIVE, FILE_HEADER, MAGIC, Frame, Kind, Names, encode_frame

RECORDING_FORMAT = 2
HEADER = FILE_HEADER.pack(MAGIC, RECORDING_FORMAT)
KEY_BYTES = 6
FRAME_KEY = b"#frame"
CHECK = struct.Struct("<I")
CHECK_RESIDUE = 0x2144DF1C  # the CRC-32 of any bytes that end with their own

_COMPARED = DECISIVE | {Kind.COMPANION}
_COUNTER = "/step"  # torch's optimizers keep the same count for every weight
_FLOAT = struct.Struct("<f")
_REMEMBERED_LAYOUTS = 64


@dataclass(frozen=True)
class Channel:
    """A block is its key, the compared fingerprints, the loss, the evidence that is not fixed, and a check."""

    key: str
    table: str  # the key of the channel that brought the slots
    step: int  # the first under this key
    threads: int
    loss: str  # its type, as `struct` spells it
    one_counter: bool  # the first of an optimizer's counters stands for all
    fixed: dict[int, int]  # evidence that has not changed so far, by slot
    compared: int  # how many fingerprints of each sort a block holds
    evidence: int
    seed: int  # from the names of the compared slots, so that equal checks speak for those too

    @property
    def body(self) -> struct.Struct:
        return struct.Struct(f"<{self.compared}Q{self.loss}{self.evidence}Q")


class Layout:
    """Where a step's slots go in a block."""

    def __init__(self, names: Names) -> None:
        self.slots = slots = [(kind, name) for kind, group in names for name in group]
        self.compared = [i for i, (kind, _) in enumerate(slots) if kind in _COMPARED]
        self.evidence = [i for i, (kind, _) in enumerate(slots) if kind not in _COMPARED]
        self.counters = [
            i for i, (kind, name) in enumerate(slots) if kind is Kind.OPTIMIZER and name.endswith(_COUNTER)
        ]
        self._with_one_counter = sorted(set(self.compared).difference(self.counters[1:]))

    def stored(self, one_counter: bool, fixed: dict[int, int]) -> tuple[list[int], list[int]]:
        """The compared slots and the evidence that a block holds."""
        return self._with_one_counter if one_counter else self.compared, [i for i in self.evidence if i not in fixed]


@dataclass
class _Known:
    layout: Layout
    fixed: dict[int, int]
    table: str | None = None
    channels: dict[tuple[int, str, bool], Channel] = field(default_factory=dict)


class StreamEncoder:
    """Turns one trainer's frames and steps into bytes. Steps must be numbered without gaps."""

    def __init__(self) -> None:
        self._stream = os.urandom(KEY_BYTES)
        self._known: dict[Names, _Known] = {}
        self._first_table = b""

    def frame(self, kind: Frame, payload: bytes = b"") -> bytes:
        return FRAME_KEY + encode_frame(kind, self._stream + payload)

    def json(self, kind: Frame, value: object) -> bytes:
        return self.frame(kind, _compact(value))

    def step(self, number: int, names: Names, fingerprints: list[int], loss: float, threads: int) -> bytes:
        known = self._known_for(names, fingerprints)
        value_of = fingerprints.__getitem__
        one_counter = len(set(map(value_of, known.layout.counters))) == 1
        compared, evidence = known.layout.stored(one_counter, known.fixed)
        manner, announcement = (threads, _loss_type(loss), one_counter), b""
        if manner not in known.channels:
            key, named = os.urandom(KEY_BYTES).hex(), _compact([known.layout.slots[i] for i in known.layout.compared])
            table = b"" if known.table else self._table(names)
            known.table = known.table or key
            sizes = len(compared), len(evidence), zlib.crc32(named, one_counter)
            known.channels[manner] = Channel(key, known.table, number, *manner, known.fixed, *sizes)
            announcement = self.frame(Frame.CHANNEL, _compact(vars(known.channels[manner])) + b"\n" + table)
        channel = known.channels[manner]
        body = channel.body.pack(*map(value_of, compared), loss, *map(value_of, evidence))
        split = 8 * channel.compared
        check = zlib.crc32(body[split:], zlib.crc32(body[:split], channel.seed) ^ number)
        return b"".join((announcement, bytes.fromhex(channel.key), body, CHECK.pack(check)))

    def _known_for(self, names: Names, fingerprints: list[int]) -> _Known:
        known = self._known.pop(names, None)
        if known is None:
            layout = Layout(names)
            known = _Known(layout, {i: fingerprints[i] for i in layout.evidence})
        fixed = {i: value for i, value in known.fixed.items() if fingerprints[i] == value}
        if len(fixed) < len(known.fixed):
            known.fixed, known.channels = fixed, {}
        self._known[names] = known
        if len(self._known) > _REMEMBERED_LAYOUTS:
            del self._known[next(iter(self._known))]
        return known

    def _table(self, names: Names) -> bytes:
        """Later tables mostly repeat the first, which serves as their dictionary."""
        text, compressor = _compact(names), zlib.compressobj(zdict=self._first_table)
        self._first_table = self._first_table or text
        return compressor.compress(text) + compressor.flush()


def resumption_frame(launch: str, after: int) -> bytes:
    """It belongs to no trainer, so it has a stream of its own."""
    return StreamEncoder().json(Frame.RESUMPTION, [launch, after])


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _loss_type(loss: float) -> str:
    try:
        return "f" if math.isnan(loss) or _FLOAT.unpack(_FLOAT.pack(loss))[0] == loss else "d"
    except OverflowError:
        return "d"
