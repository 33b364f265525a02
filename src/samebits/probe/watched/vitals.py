"""Looks at the training thread from another: what it is doing, and whether it is getting anywhere."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from types import FrameType

from ...intercept.callers import module_of, stack, users_lines
from ...model.pulses import Frame, Pending, Still
from ...torch_private import MODULE_CALL_CODE, collectives
from ...torch_private.compiler import COMPILING_MODULES

# By the beginnings of modules' names. The first that fits any frame counts.
_DOINGS = {
    "compiling": (*COMPILING_MODULES, "triton.compiler", "torch.utils.cpp_ext"),
    "saving": ("torch.serialization", "torch.distributed.checkpoint", "samebits.checkpoint", "safetensors"),
    "loading": ("torch.utils.data.dataloader",),
}
# These only count as the innermost frame.
_WAITING = (
    *collectives.WAITING_MODULES,
    *("torch.nn.parallel.distributed", "samebits.parallel.ranks", "samebits.checkpoint.team"),
)
_WRAPPERS = ("intercept.patching", "probe.watched.effort")
_MOST_FRAMES, _MOST_PLACES = 40, 10_000
_BUSY_BYTES = 1 << 16  # between two looks; a log that says "still waiting" writes less


class Vitals:
    """A sign of life is a place not yet seen since the last step, another module's call, a collective, or much I/O."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._places: set[int] = set()
        self._alive = time.monotonic()
        self._motion: object = None
        self._counts: dict[str, int] = {}
        self._bytes = 0
        self._sent: tuple[Frame, ...] = ()

    def look(self, thread: int) -> None:
        frames = _frames_of(thread)
        place = hash(tuple((frame.f_code, frame.f_lasti) for frame in frames))
        call = next((number for number, frame in enumerate(frames) if frame.f_code is MODULE_CALL_CODE), None)
        motion = None if call is None else [(id(frame), frame.f_lasti) for frame in frames[call:]]
        counts, moved = collectives.counts(), _bytes_moved()
        is_new = place not in self._places or motion != self._motion or counts != self._counts
        if is_new or moved > self._bytes + _BUSY_BYTES:
            self._alive = time.monotonic()
        if len(self._places) < _MOST_PLACES:
            self._places.add(place)
        self._motion, self._counts, self._bytes = motion, counts, moved

    def report(self, thread: int) -> Still:
        frames, quiet = _frames_of(thread), time.monotonic() - self._alive
        shown = tuple((f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames[:_MOST_FRAMES])
        is_news, self._sent = shown != self._sent, shown
        pending = tuple(Pending(*fields) for fields in collectives.pending()) if quiet > 1 else ()
        lines = users_lines(frames) if frames else ()
        return Still(quiet, _doing(frames, bool(pending)), shown if is_news else None, lines, self._counts, pending)


def _frames_of(thread: int) -> list[FrameType]:
    top = sys._current_frames().get(thread)
    return [] if top is None else [frame for frame in stack(top) if not module_of(frame).endswith(_WRAPPERS)]


def _doing(frames: list[FrameType], has_pending: bool) -> str:
    modules = list(map(module_of, frames))
    if modules and (modules[0].startswith(_WAITING) or (has_pending and modules[0] == "torch.autograd.graph")):
        return "waiting"
    for doing, homes in _DOINGS.items():
        if any(module.startswith(homes) for module in modules):
            return doing
    return "computing" if any(frame.f_code is MODULE_CALL_CODE for frame in frames) else ""


def _bytes_moved() -> int:
    with contextlib.suppress(OSError, ValueError, IndexError), open(f"/proc/{os.getpid()}/io", "rb") as file:
        words = file.read().split()
        return int(words[1]) + int(words[3])
    return 0
