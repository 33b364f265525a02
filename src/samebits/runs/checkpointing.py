"""Reads what the probe noted about saves, loads and lost state."""

from __future__ import annotations

from ..model.records import Frame, Record
from ..model.resume import Approach, Happening, Mismatch, Note
from .reading import read_frames


def read_happenings(record: Record) -> list[Happening]:
    return [note.happening for note in _notes(record) if note.happening is not None]


def read_approaches(record: Record) -> dict[int, Approach]:
    """By the number of backward passes before each."""
    return {note.approach.passes: note.approach for note in _notes(record) if note.approach is not None}


def read_mismatches(record: Record) -> list[Mismatch]:
    return [mismatch for note in _notes(record) for mismatch in note.mismatches]


def _notes(record: Record) -> list[Note]:
    return read_frames(record.path, Frame.CHECKPOINTING, Note)
