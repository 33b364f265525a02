"""One trainer's part of a recording. It keeps a few bytes of each step, and fetches the rest on demand."""

from __future__ import annotations

import functools
import os
import struct
import zlib
from array import array
from dataclasses import dataclass, field, replace

import msgspec

from ..model.errors import FormatError
from ..model.recordings import KEY_BYTES, Channel, Layout
from ..model.records import Names, Record, Slot, Step
from .reading import decode

_MAX_TABLE_BYTES, _MAX_SLOTS = 64 << 20, 2_000_000


@dataclass(eq=False)
class Stream:
    descriptor: int  # of the open recording
    record: Record  # without its steps
    launch: str = ""
    is_stopped: bool = False  # it did the steps that were asked for
    is_broken: bool = False  # one of its steps is damaged, so the later ones are left out
    first_step: int = 0
    # Of each step: the CRC-32 of the slots that are compared, and the place of its block.
    checks: array[int] = field(default_factory=lambda: array("I"))
    offsets: array[int] = field(default_factory=lambda: array("Q"))
    channels: dict[bytes, Channel] = field(default_factory=dict)
    tables: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)  # each with its dictionary
    tasks: dict[int, tuple[str, int]] = field(default_factory=dict)

    @property
    def last_step(self) -> int:
        return self.first_step + len(self.checks) - 1

    @property
    def has_ended(self) -> bool:
        """Whether its job ended well, and by itself."""
        return self.record.exit == "" and not self.is_stopped

    @property
    def is_cut_off(self) -> bool:
        return self.is_broken or (self.record.exit is None and not self.is_stopped)

    def step(self, number: int) -> Step:
        offset = self.offsets[number - self.first_step]
        try:
            channel = self.channels[os.pread(self.descriptor, KEY_BYTES, offset)]
            layout, slots = _layout(*self.tables[channel.table])
            body = channel.body
            values = list(body.unpack(os.pread(self.descriptor, body.size, offset + KEY_BYTES)))
            loss = values.pop(channel.compared)
            compared, evidence = layout.stored(channel.one_counter, channel.fixed)
            found = dict(zip(compared + evidence, values, strict=True)) | channel.fixed
            if channel.one_counter:
                found |= dict.fromkeys(layout.counters, found[layout.counters[0]])
            fingerprints = array("Q", map(found.__getitem__, range(len(slots))))
        except (LookupError, ValueError, OverflowError, struct.error, zlib.error, msgspec.DecodeError) as error:
            raise FormatError(f"{self.record.path} is damaged at byte {offset}") from error
        return Step(number, slots, fingerprints, loss, channel.threads, task=self.tasks.get(number))

    def compared(self, number: int) -> tuple[int, bytes]:
        """What a step's check is made from: the seed that stands for the names, and the fingerprints as stored."""
        offset = self.offsets[number - self.first_step]
        channel = self.channels[os.pread(self.descriptor, KEY_BYTES, offset)]
        return channel.seed, os.pread(self.descriptor, 8 * channel.compared, offset + KEY_BYTES)

    def loss(self, number: int) -> float:
        offset = self.offsets[number - self.first_step]
        try:
            channel = self.channels[os.pread(self.descriptor, KEY_BYTES, offset)]
            data = os.pread(self.descriptor, 8, offset + KEY_BYTES + 8 * channel.compared)
            return float(struct.unpack_from(f"<{channel.loss}", data)[0])
        except (LookupError, struct.error) as error:
            raise FormatError(f"{self.record.path} is damaged at byte {offset}") from error

    def steps_holding(self, fingerprint: int) -> list[int]:
        """The steps that may have this fingerprint, found without decoding them."""
        needle, size = struct.pack("<Q", fingerprint), KEY_BYTES + max(c.body.size for c in self.channels.values())
        blocks = (os.pread(self.descriptor, size, offset) for offset in self.offsets)
        return [number for number, block in enumerate(blocks, self.first_step) if needle in block]

    def continued_by(self, later: Stream, after: int) -> Stream:
        """As if one process had made our steps up to `after`, and then all of those of `later`."""
        kept, skipped = after - self.first_step + 1, 1 - later.first_step
        tasks = {n: task for n, task in self.tasks.items() if n <= after} | {
            after + n: t for n, t in later.tasks.items()
        }
        return replace(
            later,
            first_step=self.first_step,
            checks=self.checks[:kept] + later.checks[skipped:],
            offsets=self.offsets[:kept] + later.offsets[skipped:],
            channels=self.channels | later.channels,
            tables=self.tables | later.tables,
            tasks=tasks,
        )

    def with_steps(self, first: int, last: int) -> Record:
        numbers = range(max(first, self.first_step), min(last, self.last_step) + 1)
        return replace(self.record, steps=list(map(self.step, numbers)))


@functools.lru_cache(maxsize=256)
def _layout(table: bytes, first_table: bytes) -> tuple[Layout, tuple[Slot, ...]]:
    first = zlib.decompressobj(zdict=b"").decompress(first_table, _MAX_TABLE_BYTES)
    text = first if table == first_table else zlib.decompressobj(zdict=first).decompress(table, _MAX_TABLE_BYTES)
    if text.count(b",") > _MAX_SLOTS:
        raise ValueError("a table has too many slots")
    layout = Layout(decode(text, Names))
    return layout, tuple(Slot(*slot) for slot in layout.slots)
