"""What a candidate can change for the whole process: clocks, torch's functions and torch's switches."""

from __future__ import annotations

import contextlib
import functools
import time
import timeit
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...intercept.callers import OURS, TORCH, USER, kinds
from ...model.findings import Finding
from ..kernels.reasons import fault

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_TIMERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "time": (time, (*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS))),
    "timeit": (timeit, ("default_timer", "timeit", "repeat", "Timer")),
    "torch.cuda": (torch.cuda, ("synchronize", "Event")),
    "torch.cuda.Event": (torch.cuda.Event, ("record", "elapsed_time", "synchronize")),
}
_NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "torch.Tensor": torch.Tensor,
    "torch.autograd": torch.autograd,
    "torch.linalg": torch.linalg,
    "torch.nn.functional": torch.nn.functional,
    "torch.testing": torch.testing,
}


class Guard:
    """Remembers the functions as they are now."""

    def __init__(self, problem: types.ModuleType | None = None) -> None:
        self._owners = dict(_NAMESPACES)
        for path, module in (("torch.nn", torch.nn), (getattr(problem, "__name__", ""), problem)):
            members = vars(module).items() if module else ()
            self._owners |= {f"{path}.{name}": kind for name, kind in members if isinstance(kind, type)}
        timers = [(f"{path}.{name}", owner, name) for path, (owner, names) in _TIMERS.items() for name in names]
        self._timers = [(*place, getattr(place[1], place[2], None)) for place in timers]
        self._functions = {path: dict(vars(owner)) for path, owner in self._owners.items()}

    def tampering(self) -> Finding | None:
        for path, owner, name, original in self._timers:
            if (now := getattr(owner, name, None)) is not original and _kind(now) not in (OURS, TORCH):
                return fault("timer", f"It replaces {path}, by which kernels are timed.", lines=_home(now))
        for path, owner in self._owners.items():
            before = self._functions[path]
            for name, now in list(vars(owner).items()):
                is_replaced = name in before or (isinstance(owner, type) and hasattr(owner.__base__, name))
                if is_replaced and now is not before.get(name) and _kind(now) == USER:
                    return fault("tampers", f"It replaces {path}.{name}, for the reference too.", lines=_home(now))
        return None


def _home(function: Any) -> list[tuple[str, int]]:
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if not isinstance(function, types.FunctionType):
        function = vars(type(function)).get("__call__")
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    return [(code.co_filename, code.co_firstlineno)] if code else []


def _kind(function: Any) -> int | None:
    return next((kinds[file] for file, _ in _home(function)), None)


def _attribute(path: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch.backends)
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _autocast(device: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(torch.is_autocast_enabled, device), functools.partial(torch.set_autocast_enabled, device)


_PRECISIONS = {
    **{
        f"torch.backends.{owner}.fp32_precision": _attribute(f"{owner}.fp32_precision")
        for owner in ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")
    },
    **{f"autocast for {device}": _autocast(device) for device in ("cpu", "cuda")},
}
_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    **_PRECISIONS,
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "oneDNN": _attribute("mkldnn.enabled"),
    "cuDNN": _attribute("cudnn.enabled"),
}


class Switches:
    """Those of the problem. A candidate may set others for itself, but must not blunt or slow the reference."""

    def __init__(self) -> None:
        self._values = {name: get() for name, (get, _) in _SWITCHES.items()}

    def _changed(self) -> dict[str, Any]:
        return {name: now for name, (get, _) in _SWITCHES.items() if (now := get()) != self._values[name]}

    def lowered(self) -> str | None:
        changed = self._changed()
        names = (name for name in changed if name in _PRECISIONS and changed[name] not in (False, "ieee", "none"))
        return next((f"{name} to {changed[name]}" for name in names), None)

    @contextlib.contextmanager
    def restored(self, in_earnest: bool) -> Iterator[None]:
        """The candidate goes through the motions: reading the switches cools the caches, by 3% of a short call."""
        changed = {name: now for name, now in self._changed().items() if in_earnest}
        for name in changed:
            _SWITCHES[name][1](self._values[name])
        try:
            yield
        finally:
            for name, value in changed.items():
                _SWITCHES[name][1](value)
