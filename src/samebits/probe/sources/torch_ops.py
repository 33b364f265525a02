"""Torch's random draws and allocations, also in the threads and loader workers whose ops are not traced."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from ... import torch_private
from ...intercept.callers import users_call
from ...intercept.patching import wrap_method
from ...model.sources import Source
from ...model.traces import Operator, Role
from ..state import is_capturing_graph
from ..tracing.operators import Handling, handling_of
from .generators import Generators
from .log import EventLog


class OpWatcher:
    def __init__(self, log: EventLog, generators: Generators) -> None:
        self._log, self._generators = log, generators

    def note(self, operator: Operator, args: Any, kwargs: Any) -> None:
        if operator.role is Role.ALLOCATE:
            if users_call():
                self._log.note(Source.ALLOCATION, operator.name.replace("aten.", "torch."))
            return
        generator = torch_private.generator_among(args, kwargs)
        address = torch_private.generator_address
        is_private = generator is not None and address(generator) != address(torch.default_generator)

        def state() -> bytes:
            if generator is not None:
                return _state_of(generator)
            shared = [torch.default_generator]
            if torch.cuda.is_initialized() and not is_capturing_graph():
                shared.append(torch.cuda.default_generators[torch.cuda.current_device()])
            return b"".join(map(_state_of, shared))

        self._generators.note_draw("torch", operator.name, address(generator) if is_private else 0, state)

    def follow_new_threads(self) -> None:
        def bootstrap(original: Callable[..., None], thread: threading.Thread) -> None:
            torch_private.resume(_ThreadMode(self))  # entering it would set flags that other threads read
            original(thread)

        wrap_method(threading.Thread, "_bootstrap_inner", bootstrap)


def _state_of(generator: torch.Generator) -> bytes:
    with torch_private.unobserved():
        return bytes(generator.get_state().tolist())


class _ThreadMode(torch_private.TransparentMode):
    def __init__(self, watcher: OpWatcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._handlings: dict[Any, Handling] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        handling = self._handlings.get(func) or self._handlings.setdefault(func, handling_of(func))
        if handling.operator is not None and handling.is_source:
            self._watcher.note(handling.operator, args, kwargs or {})
        return handling.call(*args, **kwargs or {})


torch_private.never_compile(_ThreadMode.__torch_dispatch__)
