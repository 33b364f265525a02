"""In a traced run, finds the user's line during which a value changes, also where no op changes it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ... import torch_private
from ...intercept.callers import USER, kinds, stack, users_frames, users_lines
from ...model.sharing import Change, Lines
from ..observing import guarded
from ..writer import Writer

_MAX_LOOKS = 20_000  # between two moments; a loop in Python may run many more lines than that


class LineWatch:
    def __init__(self, writer: Writer, look: Callable[[], int]) -> None:
        self._look = look
        self._note = guarded(writer, self._compare)
        self._value: int | None = None
        self._running: Lines = ()
        self._changes: list[Change] = []
        self._looks = 0

    def start(self) -> None:
        """On this thread, unless a debugger or a coverage tool is there already."""
        if sys.gettrace() is None:
            self._running = users_lines()
            self._compare(None)
            sys.settrace(self._on_call)
            for frame in users_frames():
                frame.f_trace = self._on_event

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        return self._on_event if kinds[frame.f_code.co_filename] == USER else None

    def _on_event(self, frame: FrameType, event: str, _argument: Any) -> Any:
        if self._looks < _MAX_LOOKS:
            self._note(frame.f_back if event == "return" else frame)
        return self._on_event

    def _compare(self, now_running: FrameType | None) -> None:
        self._looks += 1
        if (value := self._look()) != self._value:
            self._value = value
            self._changes.append(Change(self._running, value))
        self._running = users_lines(stack(now_running)) if self._looks < _MAX_LOOKS else ()

    def take_changes(self) -> tuple[Change, ...]:
        if self._looks:
            self._looks = 0
            self._compare(None)
        changes, self._changes = self._changes, []
        return tuple(changes)


torch_private.never_compile(LineWatch._on_call)
torch_private.never_compile(LineWatch._on_event)
