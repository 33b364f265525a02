"""Finds the user's line and the module behind each op."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from ... import torch_private
from ...intercept.callers import LIBRARY, USER, absolute, kinds
from ...model.traces import Line, Site
from ...torch_private.autograd import ENGINE_FUNCTION

_MAX_USER_LINES = 4


class Sites:
    """Numbers the distinct places from which ops are called."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, ...], int] = {}
        self._alive: list[CodeType] = []  # keys hold the ids of code objects
        self._sites: list[tuple[tuple[Line, ...], Any, str | None, bool]] = []
        self._forward: dict[int, int] = {}  # autograd's sequence number to the site that made the node
        self._backward: dict[int, int] = {}
        self._written = 0

    def here(self, frame: FrameType | None) -> int:
        """The site of an op that `frame` has called; for a backward op, that of its forward op."""
        node = torch_private.current_backward_node()
        if node is not None and not self._is_in_user_code(frame):
            forward = self._forward.get(torch_private.sequence_number(node))
            return self._as_backward(self._live(frame) if forward is None else forward)
        site = self._live(frame)
        if node is not None:
            return self._as_backward(site)
        # Autograd has made this op's node already, if it makes one.
        self._forward.setdefault(torch_private.next_sequence_number() - 1, site)
        return site

    def note_view(self, frame: FrameType | None) -> None:
        """A view is not traced, but its backward op is."""
        number = torch_private.next_sequence_number() - 1
        if number not in self._forward:
            self._forward[number] = self._live(frame)

    def _is_in_user_code(self, frame: FrameType | None) -> bool:
        """Whether backward has called the user's code: a custom function, a hook or a recomputation."""
        while frame is not None and frame.f_code.co_name != ENGINE_FUNCTION:
            if kinds[frame.f_code.co_filename] == USER:
                return True
            frame = frame.f_back
        return False

    def _live(self, start: FrameType | None) -> int:
        module_call = torch_private.MODULE_CALL_CODE
        key = [0]
        frames: list[FrameType] = []
        module, frame = None, start
        while frame is not None:
            code = frame.f_code
            kind = kinds[code.co_filename]
            if kind == USER or (kind == LIBRARY and not frames):
                key += id(code), frame.f_lasti
                frames.append(frame)
                if len(frames) > _MAX_USER_LINES:
                    break
            elif code is module_call and module is None:
                module = frame.f_locals["self"]
                key[0] = id(module)
            frame = frame.f_back
        number = self._numbers.get(tuple(key))
        if number is None or (module is not None and self._sites[number][1]() is not module):
            number = self._numbers[tuple(key)] = self._add(frames, module)
        return number

    def _add(self, frames: list[FrameType], module: Any) -> int:
        self._alive += [frame.f_code for frame in frames]
        files = [frame.f_code.co_filename for frame in frames]
        lines = tuple(
            Line(absolute(file), frame.f_lineno, kinds[file] != USER) for file, frame in zip(files, frames, strict=True)
        )
        reference = (lambda: None) if module is None else weakref.ref(module)
        self._sites.append((lines, reference, None if module is None else type(module).__name__, False))
        return len(self._sites) - 1

    def _as_backward(self, forward: int) -> int:
        if forward not in self._backward:
            self._sites.append((*self._sites[forward][:3], True))
            self._backward[forward] = len(self._sites) - 1
        return self._backward[forward]

    def take_new(self, module_names: Mapping[int, str]) -> list[Site]:
        """The sites since the last call. A module that is not in a model goes by its class."""
        new = self._sites[self._written :]
        self._written += len(new)
        return [
            Site(lines, module_names.get(id(module()), class_name), backward)
            for lines, module, class_name, backward in new
        ]
