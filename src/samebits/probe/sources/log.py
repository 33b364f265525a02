"""Writes events to the record at once, since a worker can be killed at any moment."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...intercept.callers import LIBRARY, TORCH, USER, absolute, caller, kinds, program_call
from ...model.records import Frame, encode_json
from ...model.sources import Place, Source
from ..writer import Writer

_EVERY_CALL_UP_TO = 48  # after that, each power of two and the first of each step
_MAX_EVENTS = 50_000
_MAX_LINES = 3
_IMPORTING = "<frozen importlib"
_FROM_LIBRARIES_TOO = (Source.DRAW, Source.RESEED)

Details = Callable[[], dict[str, Any]]


class _Thread(threading.local):
    busy = False

    def __init__(self) -> None:
        self.calls: dict[tuple[Any, ...], tuple[int, int]] = {}  # how many, and the step of the last


class EventLog:
    def __init__(self, writer: Writer) -> None:
        self.position: Callable[[], tuple[int, int]] = lambda: (0, 0)  # the step, and the number of traced ops
        self._writer = writer
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._thread, self._written = _Thread(), 0

    def note(self, source: Source, name: str, details: Details = dict, lines: tuple[Place, ...] | None = None) -> None:
        """`details` is only called for the calls that are written. An error costs the event, never the run."""
        thread = self._thread
        if thread.busy or self._written >= _MAX_EVENTS:
            return
        thread.busy = True
        try:
            place = (lines, True) if lines is not None else _place(source)
            if place is not None:
                step, op = self.position()
                key = source, name, place[0]
                call, last_step = thread.calls.get(key, (0, step))
                thread.calls[key] = call + 1, step
                if call < _EVERY_CALL_UP_TO or not call & (call - 1) or step != last_step:
                    fields = {"source": source, "name": name, "call": call, "step": step, "op": op, "value": 0}
                    if source in (Source.SET, Source.LISTING):
                        fields["span"] = _span(caller(beyond=LIBRARY))
                    self._write({**fields, "direct": place[1], **details()}, place[0])
        except Exception:
            if os.environ.get("SAMEBITS_DEBUG"):
                sys.excepthook(*sys.exc_info())
        finally:
            thread.busy = False

    def _write(self, fields: dict[str, Any], lines: tuple[Place, ...]) -> None:
        processes: Any = sys.modules.get("multiprocessing.process")
        fields["worker"] = getattr(getattr(processes, "_current_process", None), "_identity", ())
        fields["thread"] = threading.current_thread().name
        fields["lines"] = [(absolute(file), line) for file, line in lines]
        self._written += 1
        self._writer.write(encode_json(Frame.SOURCE, fields))


def calling_lines() -> tuple[Place, ...]:
    """The user's lines behind the call of a watched function."""
    lines, _ = _place(Source.DRAW) or ((), False)
    return tuple((absolute(file), line) for file, line in lines)


def _place(source: Source) -> tuple[tuple[Place, ...], bool] | None:
    """None for what libraries do as they are imported, and for the probe's own doing."""
    frame = program_call()
    lines: list[Place] = []
    in_library = False
    while frame is not None and len(lines) < _MAX_LINES:
        file = frame.f_code.co_filename
        kind = kinds[file]
        if kind == USER:
            lines.append((file, frame.f_lineno or 0))
        elif not lines:
            if file.startswith(_IMPORTING):
                return None
            in_library |= kind in (LIBRARY, TORCH)
        frame = frame.f_back
    return (tuple(lines), not in_library) if lines or (in_library and source in _FROM_LIBRARIES_TOO) else None


def _span(frame: FrameType | None) -> tuple[int | None, ...] | None:
    if frame is None or not hasattr(frame.f_code, "co_positions"):
        return None
    span = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return None if None in span else span
