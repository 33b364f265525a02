"""Holds each save until the replicas have agreed on its step, and tells the host what is stored where."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ... import torch_private
from ...intercept.patching import Around, wrap_function
from ...model.pulses import Asking, Control, Moved, Saved, Saving
from ..pausing import pause
from ..savers import SAVING, Saver, is_pickling, path_of
from ..supervisor import Clearance
from .digests import Digests
from .line import Line

_PATIENCE_SECONDS = 5
_NEXT_FILE_SECONDS = 1  # in which a script may go on to another file of the same checkpoint
_REMEMBERED_PATHS = 64


class Saves:
    def __init__(self, line: Line, digests: Digests, on_storing: Callable[[int], None]) -> None:
        self.line, self._digests, self.on_storing = line, digests, on_storing
        self.under_way: set[object] = set()
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.step = 0  # the last that was sent
        self._passed = -1
        self._unanswered: int | None = None
        self._paths: dict[str, None] = {}
        self._finished = 0.0
        self._within = threading.local()
        self.under_way.clear()

    @property
    def is_saving(self) -> bool:
        return bool(self.under_way) or time.monotonic() - self._finished < _NEXT_FILE_SECONDS

    def install(self) -> None:
        for saver in SAVING:
            saver.wrap(self._around(saver))
        for name in ("rename", "replace"):
            wrap_function(os, name, self._around_move)

    def ask(self, by: str) -> bool:
        """Returns whether the weights are as the step left them."""
        is_clean = True
        if self.line.control.gated and self.step:
            with contextlib.suppress(Exception), torch_private.unobserved():
                is_clean = self._digests.are_weights_unchanged()
        self.line.send(Asking(self.step, is_clean, by), is_urgent=True)
        return is_clean

    def await_agreement(self, step: int) -> bool:
        """After one wait in vain, as for a rank that makes fewer steps, there is none until the host has caught up."""

        def is_agreed(control: Control) -> bool:
            return not (control.gated and step) or control.agreed >= step

        is_hopeless = self._unanswered is not None and self.line.read().agreed < self._unanswered
        seconds = 0 if is_hopeless else _PATIENCE_SECONDS
        if not self.line.wait_for(lambda control: is_agreed(control) or control.stop in ("halt", "end"), seconds):
            self._unanswered = self._unanswered if is_hopeless else step
        return is_agreed(self.line.control)

    def steps_in_doubt(self, step: int) -> int:
        """How many, up to this one, the replicas have not been seen to agree on."""
        return max(step - max(self.line.control.agreed, 0), 0) if self.line.control.gated else 0

    def _around(self, saver: Saver) -> Around:
        def around(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            target = saver.target(args, kwargs)
            path, step = path_of(target), self.step
            is_inner = getattr(self._within, "save", False) or _is_from_library(sys._getframe(2))
            if not step or is_inner or (not path and is_pickling(sys._getframe())):
                return save(*args, **kwargs)
            self._pass_gate(step, is_opened=hasattr(target, "write") and bool(path))
            self._paths = dict.fromkeys([*self._paths, path][-_REMEMBERED_PATHS:])
            self.line.send(Saving(step, path, "script", time.time()))
            self.under_way.add(token := object())
            self._within.save, has_failed = True, True
            try:
                self.on_storing(step)
                result, has_failed = save(*args, **kwargs), False
                return result
            finally:
                self._within.save, self._finished = False, time.monotonic()
                self.under_way.discard(token)
                self.line.send(Saved(step, "script", has_failed, time.time()))

        return around

    def _pass_gate(self, step: int, is_opened: bool) -> None:
        """Once a step's first file is begun, or emptied by open(), the checkpoint is better off finished."""
        if self._passed != step:
            self.ask("script")
            self.await_agreement(step)
            if self.line.read().stop in ("halt", "end") and not is_opened:
                self.line.park()
            self._passed = step

    def _around_move(self, move: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        move(*args, **kwargs)
        if self._paths and len(args) == 2 and not kwargs:
            source, target = map(path_of, args)
            if moved := [path for path in self._paths if path == source or path.startswith(source + os.sep)]:
                self._paths |= dict.fromkeys(target + path[len(source) :] for path in moved)
                self.line.send(Moved(source, target))


def _is_from_library(frame: Any) -> bool:
    """The Checkpointer and DCP call torch.save for each value, also from other threads."""
    return str(frame.f_globals.get("__name__")).startswith(("samebits.", "torch.distributed."))


class CheckpointerSave(Clearance):
    def __init__(self, saves: Saves, is_durable: bool, unaudited: int) -> None:
        self._saves, self._step, self._unaudited = saves, saves.step, unaudited
        self._by = "checkpointer" if is_durable else "memory"
        self._is_clean = saves.ask(self._by)
        saves.under_way.add(self)

    def wait(self, step: int) -> int:
        is_agreed = self._saves.await_agreement(self._step)
        while not is_agreed and self._saves.line.read().stop == "halt":
            pause(0.25)
        return step - max(self._unaudited, not self._is_clean, self._saves.steps_in_doubt(self._step))

    def storing(self, path: str, is_in_memory: bool) -> None:
        where = path if "://" in path else os.path.abspath(path)
        self._saves.line.send(Saving(self._step, where, "memory" if is_in_memory else "checkpointer", time.time()))
        self._saves.on_storing(self._step)

    def done(self, has_failed: bool) -> None:
        self._saves.under_way.discard(self)
        self._saves.line.send(Saved(self._step, self._by, has_failed, time.time()))
