"""Reads records. One that is cut off, or still growing, reads up to its last whole frame."""

from __future__ import annotations

import contextlib
import json
import os
import struct
import zlib
from array import array
from collections.abc import Iterator
from typing import BinaryIO, TypeVar

import msgspec

from ..model import records
from ..model.errors import FormatError
from ..model.platforms import Platform
from ..model.records import FILE_HEADER, FRAME_HEADER, STEP_HEADER, Frame, Process, Record, Replay, Slot, Step, Trainer
from ..model.sources import Event
from ..model.traces import CHUNK_HEADER, Layout, Op, Operand, Operator, Site

MAX_OPS = 2_000_000
_READ_ON_DEMAND = (Frame.TRACE, Frame.SAMPLES, Frame.SOURCE, Frame.WEIGHTS, Frame.SHARING, Frame.CHECKPOINTING)

_Value = TypeVar("_Value")


class _Tables(msgspec.Struct):
    operators: list[Operator] = []
    scalars: list[str] = []
    sites: list[Site] = []
    layouts: list[Layout] = []


class _Samples(msgspec.Struct):
    step: int
    values: dict[str, list[float]]


def _frames(file: BinaryIO, path: str, wanted: frozenset[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Frames from the file's position on. Afterwards the position is at the end of the last whole one."""
    if file.tell() == 0:
        header = file.read(FILE_HEADER.size)
        if not records.MAGIC.startswith(header[: len(records.MAGIC)]):
            raise FormatError(f"{path} is not a samebits record")
        if len(header) < FILE_HEADER.size:
            file.seek(0)
            return
        if FILE_HEADER.unpack(header)[1] > records.RECORD_FORMAT:
            raise FormatError(f"{path} was written by a newer samebits; upgrade to read it")
    end = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + FRAME_HEADER.size <= end:
        kind, size, check = FRAME_HEADER.unpack(file.read(FRAME_HEADER.size))
        if size > records.MAX_FRAME_BYTES:
            raise FormatError(f"{path} is damaged at byte {start}")
        if file.tell() + size > end:
            file.seek(start)
            return
        if kind not in wanted:
            file.seek(size, os.SEEK_CUR)
            continue
        payload = file.read(size)
        if records.frame_check(kind, payload) != check:
            raise FormatError(f"{path} is damaged at byte {start}")
        yield kind, payload


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """For frames whose check is right, and whose content is not."""
    try:
        yield
    except (msgspec.DecodeError, struct.error, zlib.error, IndexError, ValueError) as error:
        raise FormatError(f"{path} is damaged: {error}") from error


class RecordReader:
    """Follows one record as it grows."""

    _WANTED = frozenset(frame.value for frame in Frame if frame not in _READ_ON_DEMAND)

    def __init__(self, path: str) -> None:
        self.record = Record(path)
        self._offset = 0
        self._slots: tuple[Slot, ...] = ()
        self._task: tuple[str, int] | None = None

    def update(self) -> Record:
        path = self.record.path
        with open(path, "rb") as file, _naming(path):
            file.seek(self._offset)
            for kind, payload in _frames(file, path, self._WANTED):
                self._apply(Frame(kind), payload)
            self._offset = file.tell()
        return self.record

    def _apply(self, kind: Frame, payload: bytes) -> None:
        match kind:
            case Frame.SLOTS:
                self._slots = tuple(decode(payload, list[Slot]))
            case Frame.STEP:
                number, threads, time, loss = STEP_HEADER.unpack_from(payload)
                fingerprints = array("Q", struct.unpack(f"<{len(self._slots)}Q", payload[STEP_HEADER.size :]))
                self.record.steps.append(Step(number, self._slots, fingerprints, loss, threads, time, self._task))
                self._task = None
            case Frame.TASK:
                self._task = decode(payload, tuple[str, int])
            case _:
                apply_frame(self.record, kind, payload)


def apply_frame(record: Record, kind: Frame, payload: bytes) -> None:
    """Take in a frame that speaks of the process as a whole."""
    match kind:
        case Frame.PROCESS:
            record.process = decode(payload, Process)
        case Frame.TORCH:
            record.imports_torch = True
        case Frame.TRAINER:
            record.trainer = decode(payload, Trainer)
        case Frame.EXIT:
            record.exit = decode(payload, str)
        case Frame.REPLAY:
            record.replay = decode(payload, Replay)
        case Frame.PLATFORM:
            record.platform = decode(payload, Platform)
        case Frame.ERROR:
            record.errors.append(decode(payload, str))


def decode(payload: bytes, kind: type[_Value]) -> _Value:
    """Python's own JSON reader also takes NaN, and file names that are not UTF-8."""
    try:
        return msgspec.convert(json.loads(payload), kind, str_keys=True)
    except (ValueError, RecursionError) as error:
        raise msgspec.DecodeError(str(error)) from error


def read_record(path: str) -> Record:
    return RecordReader(path).update()


def read_frames(path: str, frame: Frame, kind: type[_Value]) -> list[_Value]:
    """Every frame of one JSON type."""
    with open(path, "rb") as file, _naming(path):
        return [decode(payload, kind) for _, payload in _frames(file, path, frozenset([frame.value]))]


def read_samples(path: str, step: int) -> dict[str, list[float]]:
    return next((samples.values for samples in read_frames(path, Frame.SAMPLES, _Samples) if samples.step == step), {})


def read_late_weights(path: str) -> tuple[int, dict[str, list[float]]]:
    """A few values of the weights, and the step that they are of; 0 if the record has none."""
    found = read_frames(path, Frame.WEIGHTS, _Samples)
    return (found[-1].step, found[-1].values) if found else (0, {})


def read_events(path: str) -> list[Event]:
    return read_frames(path, Frame.SOURCE, Event)


def read_trace(path: str, last_step: int) -> list[Op]:
    """The ops up to the end of `last_step`."""
    tables = _Tables()
    ops: list[Op] = []
    with open(path, "rb") as file, _naming(path):
        for _, payload in _frames(file, path, frozenset([Frame.TRACE.value])):
            step, table_size = CHUNK_HEADER.unpack_from(payload)
            if step > last_step:
                break
            body = zlib.decompressobj().decompress(payload[CHUNK_HEADER.size :], records.MAX_FRAME_BYTES)
            new = decode(body[:table_size], _Tables)
            for name in _Tables.__struct_fields__:
                getattr(tables, name).extend(getattr(new, name))
            _decode_ops(array("Q", body[table_size:]).tolist(), step, tables, ops)
            if len(ops) > MAX_OPS:
                raise FormatError(f"the trace holds more than {MAX_OPS:,} ops")
    return ops


def _decode_ops(words: list[int], step: int, tables: _Tables, ops: list[Op]) -> None:
    position, layouts = 0, tables.layouts
    while position < len(words) and len(ops) <= MAX_OPS:
        operator, site, scalars, inputs, outputs = words[position : position + 5]
        start, position = position + 5, position + 5 + 4 * (inputs + outputs)
        operands = tuple(
            Operand(words[i], words[i + 1], layouts[words[i + 2]], words[i + 3]) for i in range(start, position, 4)
        )
        described = tables.operators[operator], tables.sites[site], tables.scalars[scalars]
        ops.append(Op(len(ops), step, *described, operands[:inputs], operands[inputs:]))
