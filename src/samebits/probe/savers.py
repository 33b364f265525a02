"""The functions through which programs save and load checkpoints, for `resume` and for `watch`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..intercept.imports import when_imported
from ..intercept.patching import Around, wrap_function

_DCP = "torch.distributed.checkpoint"


class Saver(NamedTuple):
    """A function, and which of its arguments says where the checkpoint is."""

    module: str
    name: str
    position: int
    keyword: str
    is_in_background: bool = False

    def target(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = args[self.position] if len(args) > self.position else kwargs.get(self.keyword)
        return given or kwargs.get("storage_writer") or kwargs.get("storage_reader")

    def wrap(self, around: Around) -> None:
        when_imported(self.module, lambda module: wrap_function(module, self.name, around))


SAVING = (
    Saver("torch", "save", 1, "f"),
    Saver("safetensors.torch", "save_file", 1, "filename"),
    Saver(_DCP, "save", sys.maxsize, "checkpoint_id"),
    Saver(_DCP, "async_save", sys.maxsize, "checkpoint_id", is_in_background=True),
)
LOADING = (
    Saver("torch", "load", 0, "f"),
    Saver("safetensors.torch", "load_file", 0, "filename"),
    Saver(_DCP, "load", sys.maxsize, "checkpoint_id"),
)


def path_of(target: object) -> str:
    """Of a path, an open file, or DCP's reader or writer."""
    if not isinstance(target, str | bytes | os.PathLike):
        target = getattr(target, "name", None) or getattr(target, "path", None)
    return os.path.realpath(os.fsdecode(target)) if isinstance(target, str | bytes | os.PathLike) else ""


def is_pickling(frame: Any) -> bool:
    return bool(frame.f_back.f_back.f_globals.get("__name__") == "torch.storage")
