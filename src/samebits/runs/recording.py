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
from ..model.platforms import Platform
from ..model.recordings import HEADER, RECORDING_FORMAT, StreamEncoder
from ..model.records import FILE_HEADER, MAGIC, RECORD_FORMAT, Frame, Names, Record, Slot
from .opening import open_plain, records_in, scratch_file
from .reading import read_late_weights, read_record
from .scanning import Scan, scan_both
from .streams import Stream

_WATCHED = "watched"  # in place of the launches of one watched job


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
    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f".samebits-{os.urandom(4).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            _write(file, [(record, record.exit is None) for record in records])
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(partial, os.stat(target).st_mode)
        os.replace(partial, target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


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
    streams = [stream for stream in scan.streams.values() if stream.checks and _is_described(stream.record)]
    if scan.damage is not None and _may_hold_restarts(scan, streams):
        # A rank's first attempt may be what was lost, and a later one counts its steps from 1 again.
        anchored = {_place(stream) for stream in streams if stream.offsets[0] < scan.damage}
        streams = [stream for stream in streams if _place(stream) in anchored]
    return OpenRecording(path, *_attempts(path, _joined(streams, scan.resumptions)), scan.damage)


def _may_hold_restarts(scan: Scan, whole: list[Stream]) -> bool:
    begun = [s for s in scan.streams.values() if s.channels or s.record.process or s.record.trainer]
    return any(scan.resumptions.values()) or len(begun) > len(set(map(_place, whole)))


def _joined(streams: list[Stream], resumptions: dict[str, int]) -> list[Stream]:
    """By rank, with the attempts of a watched job made into the one run that they add up to."""
    joined: list[Stream] = []
    for _, group in itertools.groupby(sorted(streams, key=_place), _place):
        own, unused = list[Stream](), dict(resumptions)
        for stream in group:
            after = unused.pop(stream.launch, None)
            if after == 0 and own:
                own = []
            elif after is not None and own and _can_continue(own[-1], stream, after):
                stream = own.pop().continued_by(stream, after)
            own.append(replace(stream, launch=_WATCHED) if resumptions else stream)
        joined += own
    return joined


def _can_continue(earlier: Stream, later: Stream, after: int) -> bool:
    sizes = {stream.record.trainer and stream.record.trainer.world_size for stream in (earlier, later)}
    return len(sizes) == 1 and earlier.first_step <= after <= earlier.last_step


def _is_described(record: Record) -> bool:
    return record.trainer is not None and record.process is not None


def _place(stream: Stream) -> tuple[int, tuple[int, ...]]:
    return stream.record.rank, stream.record.trainer.worker if stream.record.trainer else ()


def _attempts(path: str, streams: list[Stream]) -> tuple[list[Stream], list[Stream], bool]:
    """A trainer that begins after another has failed in its place is a restart, and counts its steps from 1 again."""
    kept: list[Stream] = []
    resumed: list[Stream] = []
    started_over = False
    for (rank, _), group in itertools.groupby(streams, _place):
        first, *later = group
        kept.append(first)
        for previous, stream in itertools.pairwise([first, *later]):
            if stream.launch != first.launch:
                raise FormatError(f"{path} holds rank {rank} of several runs; give each run a file of its own")
            has_failed = previous.record.exit != "" and not previous.is_stopped
            if not has_failed or previous.offsets[-1] > stream.offsets[0]:
                (resumed if previous in resumed else kept).append(stream)
            elif stream.checks[:2] == kept[-1].checks[:2]:
                kept[-1], started_over = stream, True
            else:
                resumed.append(stream)
    return kept, resumed, started_over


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
