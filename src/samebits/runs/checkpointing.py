"""Reads what the probe noted about saves, loads and lost state, and waits for saves in the background."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..journal.log import signature_of, status_of
from ..model.records import Frame, Record
from ..model.resume import Act, Approach, Happening, Mismatch, Note
from .reading import read_frames

_START_SECONDS, _QUIET_SECONDS = 20, 2.5


class BackgroundSaves:
    """Of a job that has been halted after a step."""

    def __init__(self) -> None:
        self._state: object = None
        self._since = 0.0

    def are_over(self, records: Sequence[Record]) -> bool:
        """The last state that was taken must have begun to be written, and no file may have changed for a while."""
        seen = [happening for record in records for happening in read_happenings(record)]
        taken = max(((h.optimizer, h.time) for h in seen if h.act is Act.SNAPSHOT), default=(False, 0.0))[1]
        has_begun = any(happening.is_written_in_background and happening.time >= taken for happening in seen)
        state = [signature_of(status_of(happening.path)) for happening in seen if happening.path]
        if state != self._state:
            self._state, self._since = state, time.monotonic()
        return time.monotonic() - self._since > (_QUIET_SECONDS if has_begun else _START_SECONDS)


def read_happenings(record: Record) -> list[Happening]:
    return [note.happening for note in _notes(record) if note.happening is not None]


def read_approaches(record: Record) -> dict[int, Approach]:
    """By the number of backward passes before each."""
    return {note.approach.passes: note.approach for note in _notes(record) if note.approach is not None}


def read_mismatches(record: Record) -> list[Mismatch]:
    return [mismatch for note in _notes(record) for mismatch in note.mismatches]


def _notes(record: Record) -> list[Note]:
    return read_frames(record.path, Frame.CHECKPOINTING, Note)
