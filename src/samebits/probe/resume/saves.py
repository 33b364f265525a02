"""Notes the saves and loads of torch, safetensors, DCP and Checkpointer, and other files that may be a checkpoint's."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...intercept.callers import OURS, kinds
from ...intercept.imports import when_imported
from ...intercept.patching import Around, wrap_method
from ...journal.scope import Scope, is_within
from ...model.resume import Act
from ..savers import LOADING, SAVING, Saver, is_pickling, path_of
from .log import Log

_NO_STATE = re.compile(
    r"\.(txt|log|out|err|csv|tsv|jsonl|md|html|ya?ml|png|jpe?g|svg|pdf|gif|wav|mp4|lock|py|so|wandb)$|tfevents|__pycache__"
)
_VIRTUAL = ("/dev/", "/proc/", "/sys/")
_WRITING = os.O_WRONLY | os.O_RDWR


class Saves:
    def __init__(self, log: Log, on_checkpoint: Callable[[Act], None]) -> None:
        self._log, self._on_checkpoint = log, on_checkpoint
        self._plan = log.detector.plan
        self._scope = Scope(self._plan)
        self._snapshots: set[tuple[int, int, bool]] = set()

    def install(self) -> None:
        for saver in SAVING:
            saver.wrap(self._noting(Act.SNAPSHOT if saver.is_in_background else Act.SAVE, saver))
        for saver in LOADING:
            saver.wrap(self._noting(Act.LOAD, saver))
        when_imported("samebits.checkpoint.checkpointer", self._wrap_checkpointer)
        wrap_method(torch.nn.Module, "state_dict", self._snapshot)
        wrap_method(torch.optim.Optimizer, "state_dict", self._snapshot)
        sys.addaudithook(self._on_event)

    def _wrap_checkpointer(self, module: Any) -> None:
        """Its saves show as those of any saver in the background do, but our own reading of files is not noted."""

        def restore(original: Callable[..., Any], checkpointer: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._log.muted():
                done = original(checkpointer, *args, **kwargs)
            if checkpointer.restored_from is not None:
                self._note(Act.LOAD, path_of(checkpointer.restored_from))
            return done

        wrap_method(module.Checkpointer, "restore", restore)

    def _noting(self, act: Act, saver: Saver) -> Around:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._log.is_muted:
                return original(*args, **kwargs)
            path = path_of(saver.target(args, kwargs))
            if not path and is_pickling(sys._getframe()):  # a tensor that is sent to another process
                return original(*args, **kwargs)
            if act is not Act.LOAD:
                self._note(
                    act,
                    path,
                    optimizer=bool(args) and all(_holds(args[0], test) for test in (_is_optimizer, _is_model)),
                )
            elif not path or _is_newer(path, self._plan.began):  # not pretrained weights, nor data
                self._note(act, path)
            with self._log.muted():
                return original(*args, **kwargs)

        return around

    def _snapshot(self, original: Callable[..., Any], holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = self._log.detector.steps_done, self._log.passes, isinstance(holder, torch.optim.Optimizer)
        if self._log.passes and self._log.is_training_thread and not self._log.is_muted and key not in self._snapshots:
            self._snapshots.add(key)
            self._note(Act.SNAPSHOT, optimizer=key[2])
        return original(holder, *args, **kwargs)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename") or self._log.is_muted:
            return
        if event == "os.rename":
            if path := self._of_state(arguments[1]):
                self._note(Act.MOVE, path, source=path_of(arguments[0]))
        elif arguments[2] & _WRITING:
            if not arguments[2] & os.O_APPEND and (path := self._of_state(arguments[0])):
                self._note(Act.WRITE, path)
        elif self._plan.after and not self._log.passes and kinds[sys._getframe(1).f_code.co_filename] != OURS:
            path = self._of_state(arguments[0])
            if os.path.isfile(path) and _is_newer(path, self._plan.began):
                self._note(Act.READ, path)

    def _of_state(self, target: object) -> str:
        """The real path, if such a file may hold state; else nothing."""
        path = "" if _NO_STATE.search(str(target)) else path_of(target)
        is_foreign = is_within(path, self._plan.store) or self._scope.is_in_cache(path) or path.startswith(_VIRTUAL)
        return "" if is_foreign and not is_within(path, self._plan.out) else path

    def _note(self, act: Act, path: str = "", **fields: Any) -> None:
        self._log.happened(act, path, **fields)
        if self._log.is_training_thread:
            self._on_checkpoint(act)


def _is_newer(path: str, moment: float) -> bool:
    try:
        return os.stat(path).st_mtime >= moment
    except OSError:
        return False


def _holds(value: object, is_wanted: Callable[[object], bool], depth: int = 0) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    inner = (item for item in items if depth < 3 and not _is_optimizer(value))
    return is_wanted(value) or any(_holds(item, is_wanted, depth + 1) for item in inner)


def _is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer) or (isinstance(value, Mapping) and "param_groups" in value)


def _is_model(value: object) -> bool:
    if isinstance(value, Mapping):
        return bool(value) and all(isinstance(item, torch.Tensor) for item in value.values())
    return isinstance(value, torch.nn.Module)
