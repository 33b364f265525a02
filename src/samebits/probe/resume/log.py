"""Counts backward passes, and writes what bears on a resume to the record."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ...intercept.callers import framework, users_lines
from ...model.records import Frame, encode_json
from ...model.resume import Act, Happening, Note
from ..steps import StepDetector


class Log(threading.local):
    """Shared by all threads, but for `is_muted`."""

    __slots__ = ("detector", "forked_at", "passes", "thread")

    def __init__(self, detector: StepDetector) -> None:
        self.is_muted = False
        if not hasattr(self, "detector"):
            self.detector, self.passes, self.thread = detector, 0, threading.current_thread()
            self.forked_at: int | None = None  # the parent's step, in a child that has made no pass of its own

    @property
    def is_training_thread(self) -> bool:
        return threading.current_thread() is self.thread

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """What happens inside is part of a call that is noted already, or is our own doing."""
        before, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = before

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An error of ours ends the observing, not the training."""
        try:
            with self.muted():
                yield
        except Exception as error:
            self.detector.writer.fail(error)

    def happened(self, act: Act, path: str = "", **fields: Any) -> None:
        with self.guarded():
            is_child = self.forked_at is not None and act is not Act.SNAPSHOT
            fields |= {"lines": users_lines(), "framework": framework(), "time": time.time()}
            step, background = self.forked_at or self.detector.steps_done, is_child or not self.is_training_thread
            self.write(Note(Happening(act, step, self.passes, path, background=background, **fields)))

    def write(self, note: Note) -> None:
        self.detector.writer.write(encode_json(Frame.CHECKPOINTING, asdict(note)))
