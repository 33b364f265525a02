"""Installs every watcher."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from ...intercept.callers import USER, kinds, users_call
from ...intercept.clocks import PROCESS_IDS, on_reading
from ...intercept.imports import when_imported
from ...intercept.patching import wrap_function
from ...model.sources import Source
from ..writer import Writer
from . import order
from .digests import digest, digest_of_state
from .generators import Generators
from .log import EventLog

if TYPE_CHECKING:
    from ..tracing.tracer import Tracer

_MAX_MODULES = 500


class Watch:
    def __init__(self, writer: Writer) -> None:
        self._log = log = EventLog(writer)
        self._generators = Generators(log)
        self._generators.install()
        order.watch_sets(log)
        order.watch_listings(log)
        order.watch_workers(log)
        on_reading(self._note_reading)
        when_imported("numpy", self._watch_allocations)

    def join(self, tracer: Tracer, torch: Any) -> None:
        from .torch_ops import OpWatcher

        ops = OpWatcher(self._log, self._generators)
        ops.follow_new_threads()
        self._log.position = tracer.position
        tracer.on_source, tracer.on_first_step = ops.note, self._note_modules
        wrap_function(torch, "set_num_threads", self._set_thread_count)

    def _note_reading(self, name: str, value: Any, _frame: FrameType) -> Any:
        source = Source.PROCESS_ID if name in PROCESS_IDS else Source.CLOCK
        self._log.note(source, name, lambda: {"value": digest_of_state(value)})
        return value

    def _set_thread_count(self, original: Callable[[int], None], count: int) -> None:
        original(count)
        self._log.note(
            Source.THREAD_COUNT, "torch.set_num_threads", lambda: {"value": sys.modules["torch"].get_num_threads()}
        )

    def _watch_allocations(self, numpy: Any) -> None:
        def allocate(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            array = original(*args, **kwargs)
            if users_call():
                self._log.note(Source.ALLOCATION, f"np.{name}", lambda: {"value": digest(array)})
            return array

        for name in ("empty", "empty_like"):
            wrap_function(numpy, name, functools.partial(allocate, name))

    def _note_modules(self) -> None:
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        own = [(file, 0) for file in files if isinstance(file, str) and file.endswith(".py") and kinds[file] == USER]
        self._log.note(Source.MODULES, "", lines=tuple(own[:_MAX_MODULES]))
