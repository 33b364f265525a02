"""Writes a real job's steps to the one recording that all its processes share."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from dataclasses import asdict

from ...model.pins import PINS_VARIABLE
from ...model.plan import Plan, RealJob
from ...model.recordings import HEADER, StreamEncoder
from ...model.records import FRAME_HEADER, Frame, Names
from ..writer import Writer, this_process
from .appending import Appender
from .stopping import Stopper

_KEPT_FRAMES = {frame.value: frame for frame in (Frame.TRAINER, Frame.PLATFORM, Frame.TASK, Frame.EXIT)}


class JobWriter(Writer):
    """Writes this process's stream of a recording. A process that never steps leaves nothing in it."""

    samples_weights = False

    def __init__(self, job: RealJob) -> None:
        pins = tuple(filter(None, os.environ.get(PINS_VARIABLE, "").split(",")))
        super().__init__(Plan((), "", "", "", job.steps or sys.maxsize, pins=pins, signs=bool(job.record)))
        self._job = job
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._is_recording = bool(self._job.record)
        self._appender: Appender | None = None
        self._stopper = Stopper(self._job.signals)
        self._encoder = encoder = StreamEncoder()
        self._waiting = [  # for the next step
            HEADER,
            encoder.json(Frame.LAUNCH, self._job.launch),
            encoder.json(Frame.PROCESS, asdict(this_process(host=""))),
        ]

    def write(self, data: bytes) -> None:
        with self._lock:
            self._take_frames(data)
            if self._appender is not None:
                self._append(b"", is_last=data.startswith(Frame.EXIT))

    def write_step(
        self, frames: bytes, number: int, names: Names, fingerprints: list[int], loss: float, threads: int
    ) -> None:
        with self._lock:
            if self._is_recording:
                self._take_frames(frames)
                block, is_last = self._encoder.step(number, names, fingerprints, loss, threads), self.has_enough(number)
                self._append(block + self._encoder.frame(Frame.STOP) if is_last else block, is_last)
        self._stopper.note_step()

    def has_enough(self, steps: int) -> bool:
        return steps >= self.plan.steps

    def finish(self) -> None:
        self._stopper.end()

    def fail(self, error: BaseException) -> None:
        if not self.failed:
            with self._lock:  # the error's text may quote a secret
                self._waiting.append(self._encoder.json(Frame.ERROR, type(error).__name__))
                self._append(b"", is_last=True)
                self._is_recording = False
            super().fail(error)

    def _take_frames(self, data: bytes) -> None:
        while data:
            kind, size, _ = FRAME_HEADER.unpack_from(data)
            payload, data = data[FRAME_HEADER.size : FRAME_HEADER.size + size], data[FRAME_HEADER.size + size :]
            if kind in _KEPT_FRAMES:
                self._waiting.append(self._encoder.frame(_KEPT_FRAMES[kind], payload))

    def _append(self, block: bytes, is_last: bool) -> None:
        data, self._waiting = b"".join(self._waiting) + block, []
        if not self._is_recording:
            return
        try:
            # Not sooner: by now the launchers of all nodes have moved an earlier run's file aside.
            self._appender = self._appender or Appender(self._job.record)
            self._appender.append(data, is_last)
        except OSError as error:
            self._is_recording = False
            self.failed = not self._job.steps  # else the steps must still be counted
            message = f"samebits: cannot write {self._job.record}: {error.strerror}. The job goes on unrecorded.\n"
            with contextlib.suppress(OSError):
                os.write(2, message.encode(errors="replace"))
