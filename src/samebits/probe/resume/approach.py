"""Follows the user's lines from a checkpoint to the next backward pass.

Where the uninterrupted and the resumed run take the same lines again, their states can be compared.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ... import torch_private
from ...intercept.callers import TORCH, USER, kinds, stack, users_frames
from ...model.resume import OUTER, Approach, Arrival, Note, Passage
from .gauges import Gauges
from .loaders import Loaders
from .log import Log

_KEPT_LINES = 200
_MAX_LINES = 2_000_000  # beyond that, following them would slow the job too much
_MAX_ARRIVALS = 64


class Follower:
    def __init__(self, log: Log, loaders: Loaders) -> None:
        self._log, self._loaders = log, loaders
        self._gauges = Gauges()
        self.is_following = False
        self.on_line: Callable[[Passage, FrameType], None] = lambda *_: None
        self.on_model: Callable[[str, FrameType], None] = lambda *_: None
        self._counts: Counter[tuple[str, int]] = Counter()
        # By frame, so that a long call, as into a dataset, does not push out its caller's. Each with its number.
        self._lines: dict[int, deque[tuple[int, Passage]]] = defaultdict(lambda: deque(maxlen=_KEPT_LINES))
        self._arrivals: dict[str, Arrival] = {}
        self._lines_left = 0
        self._tracer_before: Any = None

    def begin(self) -> None:
        if self.is_following:
            return
        self.is_following, self._lines_left, self._arrivals = True, _MAX_LINES, {}
        self._counts.clear()
        self._lines.clear()
        self._loaders.begin_approach()
        for frame in users_frames():
            frame.f_trace = self._in_frame
        self._tracer_before = sys.gettrace()
        sys.settrace(self._on_call)

    def end(self) -> None:
        if self.is_following:
            self.abandon()
            self._arrive("")
            approach = Approach(self._log.passes, tuple(self._arrivals.values()), self._gauges.read())
            self._log.write(Note(approach=approach))

    def abandon(self) -> None:
        if self.is_following:
            self.is_following = False
            sys.settrace(self._tracer_before)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code is not torch_private.MODULE_CALL_CODE:
            return self._in_frame if kinds[frame.f_code.co_filename] == USER and self._lines_left else None
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and not self._log.is_muted:
            with self._log.guarded():
                self._on_module(frame)
        return None

    def _on_module(self, frame: FrameType) -> None:
        callers = list(stack(frame.f_back))
        if any(caller.f_code is frame.f_code for caller in callers):
            return
        if next(frame.f_locals["self"].parameters(), None) is None:  # a transform, or a loss
            return
        nearest = next(caller for caller in callers if kinds[caller.f_code.co_filename] > TORCH)
        outer = (caller for caller in stack(nearest) if caller is nearest or kinds[caller.f_code.co_filename] == USER)
        places = OUTER.join(f"{_file(caller)}:{caller.f_lineno}" for caller in outer)
        site = f"{type(frame.f_locals['self']).__name__} {places}"
        if len(self._arrivals) < _MAX_ARRIVALS:
            self._arrive(site)
        self.on_model(site, frame)

    def _in_frame(self, frame: FrameType, event: str, _: object) -> Any:
        if not self.is_following or not self._lines_left:
            frame.f_trace = None
            return None
        if event == "return":
            self._lines.pop(id(frame), None)
        elif event == "line" and not self._log.is_muted:
            self._lines_left -= 1
            place = _file(frame), frame.f_lineno or 0
            self._counts[place] += 1
            passage = Passage(*place, self._counts[place])
            self._lines[id(frame)].append((_MAX_LINES - self._lines_left, passage))
            self.on_line(passage, frame)
        return self._in_frame

    def _arrive(self, site: str) -> None:
        if site not in self._arrivals:
            latest = sorted(itertools.chain(*self._lines.values()))[-_KEPT_LINES:]
            lines = tuple(passage for _, passage in latest) if self._lines_left else ()
            epochs = self._loaders.current.values()
            began = max(
                (e for e in epochs if e.began and e.fetched), key=lambda e: e is self._loaders.last, default=None
            )
            fetched = tuple((epoch.loader, epoch.fetched) for epoch in epochs if epoch.fetched)
            self._arrivals[site] = Arrival(site, lines, began.began if began else None, fetched)


torch_private.never_compile(Follower._on_call)
torch_private.never_compile(Follower._in_frame)


def _file(frame: FrameType) -> str:
    return os.path.basename(frame.f_code.co_filename)
