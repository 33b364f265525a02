"""Reads and writes recordings: the records of all the trainers of a job, in one file."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import BinaryIO

from ..model.errors import FormatError, UsageError
from ..model.files import replacing
from ..model.platforms import Platform
from ..model.recordings import HEADER, RECORDING_FORMAT, StreamEncoder
from ..model.records import FILE_HEADER, MAGIC, RECORD_FORMAT, Frame, Names, Record, Slot
from .attempts import trainers_in
from .opening import open_plain, records_in, scratch_file
from .reading import read_late_weights, read_record
from .scanning import Scan, scan_both
from .streams import Stream


@dataclass(frozen=True)
class Recording:
    """The path of each record is the recording's, which holds neither traces nor sampled weights."""

    path: str
    trainers: list[Record]  # by rank; each has a step. Of a job that was restarted, one attempt
    cut_off: bool = False  # some trainer neither ended nor did the steps that were asked for
    last_step: int = 0  # that every trainer got to, also beyond the steps that were read
    notes: tuple[str, ...] = ()  # about damage and restarts

    @property
    def platform(self) -> Platform | None:
        return next((record.platform for record in self.trainers if record.platform), None)


@dataclass(frozen=True)
class OpenRecording:
    path: str
    streams: list[Stream]  # by rank; each has a step
    resumed: list[Stream]  # those that took over from one that failed, and did not start afresh
    started_over: bool  # earlier attempts from the same initial weights are left out
    damage: int | None

    @property
    def notes(self) -> list[str]:
        notes = {
            f"{self.path} is damaged at byte {self.damage}; a rank's steps are read up to its first damaged one.": (
                self.damage is not None
            ),
            f"The job of {self.path} failed and started afresh; its earlier attempts are left out.": self.started_over,
            f"The job of {self.path} failed and was restarted from other weights.": self.resumed,
        }
        return [note for note, applies in notes.items() if applies]


def read_recording(path: str | os.PathLike[str], last_step: int = sys.maxsize) -> Recording:
    """The steps up to `last_step`. It also takes a record that `check` kept, or a folder of them, and gzip."""
    with open_recording(os.fspath(path)) as opened:
        trainers = [record for stream in opened.streams if (record := stream.with_steps(0, last_step)).steps]
        cut_off = opened.damage is not None or any(stream.is_cut_off for stream in opened.streams)
        reached = min((stream.last_step for stream in opened.streams), default=0)
        return Recording(opened.path, trainers, cut_off, reached, tuple(opened.notes))


def write_recording(path: str | os.PathLike[str], records: Sequence[Record]) -> None:
    """Replace `path` at one stroke. A trainer that did not end by itself counts as stopped on purpose."""
    try:
        with replacing(path) as file:
            _write(file, [(record, record.exit is None) for record in records])
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def open_recording(path: str) -> Iterator[OpenRecording]:
    with _as_recording(path) as file:
        yield _opened(path, Scan(file, path))


@contextlib.contextmanager
def open_both(first: str, second: str) -> Iterator[tuple[OpenRecording, OpenRecording]]:
    with _as_recording(first) as ours, _as_recording(second) as theirs:
        scans = scan_both((ours, first), (theirs, second))
        yield _opened(first, scans[0]), _opened(second, scans[1])


def _opened(path: str, scan: Scan) -> OpenRecording:
    return OpenRecording(path, *trainers_in(path, scan), scan.damage)


@contextlib.contextmanager
def _as_recording(path: str) -> Iterator[BinaryIO]:
    if os.path.isdir(path):
        if not (paths := records_in(path)):
            raise FormatError(f"{path} is a folder without samebits records")
        with _converted([read_record(each) for each in paths]) as file:
            yield file
        return
    with open_plain(path) as plain:
        header = os.pread(plain.fileno(), FILE_HEADER.size, 0)
        if not header.startswith(MAGIC):
            raise FormatError(f"{path} is {'not a' if header else 'empty, so it is no'} samebits record")
        version = FILE_HEADER.unpack(header)[1] if len(header) == FILE_HEADER.size else RECORDING_FORMAT
        if version > RECORDING_FORMAT:
            raise FormatError(f"{path} was written by a newer samebits (format {version}); upgrade to read it")
        if version > RECORD_FORMAT:
            yield plain
            return
        try:
            with _converted([read_record(plain.name)]) as file:
                yield file
        except FormatError as error:
            raise FormatError(str(error).replace(plain.name, path)) from None


@contextlib.contextmanager
def _converted(records: Sequence[Record]) -> Iterator[BinaryIO]:
    """A check samples the weights at the last step that it wants."""
    with scratch_file() as file:
        _write(file, [(r, r.exit is None and read_late_weights(r.path)[0] == r.last_step) for r in records])
        yield file


def _write(file: BinaryIO, records: Sequence[tuple[Record, bool]]) -> None:
    file.write(HEADER)
    for record, is_stopped in sorted(records, key=lambda entry: entry[0].process.started if entry[0].process else 0):
        file.writelines(_encoded(record, is_stopped))
    file.flush()


def _encoded(record: Record, is_stopped: bool) -> Iterator[bytes]:
    if record.process is None or record.trainer is None or not record.steps:
        return
    encoder = StreamEncoder()
    yield encoder.json(Frame.PROCESS, asdict(replace(record.process, host="")))
    yield encoder.json(Frame.TRAINER, asdict(record.trainer))
    if record.platform is not None:
        yield encoder.json(Frame.PLATFORM, asdict(record.platform))
    for slots, steps in itertools.groupby(record.steps, lambda step: step.slots):
        names = _names(slots)
        for step in steps:
            task = encoder.json(Frame.TASK, step.task) if step.task else b""
            yield task + encoder.step(step.number, names, list(step.fingerprints), step.loss, step.threads)
    if record.errors:
        yield encoder.json(Frame.ERROR, record.errors[0].partition(":")[0])  # the rest may quote a secret
    if is_stopped:
        yield encoder.frame(Frame.STOP)
    elif record.exit is not None:
        yield encoder.json(Frame.EXIT, record.exit)


def _names(slots: Sequence[Slot]) -> Names:
    return tuple((kind, tuple(slot.name for slot in run)) for kind, run in itertools.groupby(slots, lambda s: s.kind))
