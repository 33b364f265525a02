"""Knows the user's lines that made an object, seeded a generator or first set a name."""

from __future__ import annotations

import dis
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...intercept.callers import USER, kinds, lines_that_build, users_lines
from ...intercept.imports import when_imported
from ...intercept.patching import wrap_function, wrap_method
from ...model.sources import Place
from ..notes import Notes
from . import gauges
from .holders import GlobalGenerator
from .log import Log


class Origins:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._built: Notes[tuple[Place, ...]] = Notes()
        self._seeded: dict[str, tuple[Place, ...]] = {}
        self._set_aside: deque[object] = deque(maxlen=64)  # setting one of these again only hides some draws
        self.restored: dict[str, tuple[Place, ...]] = {}  # by global generator

    def install(self) -> None:
        for kind in (torch.nn.Module, torch.optim.Optimizer, *gauges.KINDS):
            wrap_method(kind, "__init__", self._build)
        self._watch("torch", torch, "manual_seed", "get_rng_state", "set_rng_state")
        self._watch("torch", torch.random, "manual_seed", "get_rng_state", "set_rng_state")
        self._watch("python", random, "seed", "getstate", "setstate")
        when_imported("numpy.random", lambda module: self._watch("numpy", module, "seed", "get_state", "set_state"))

    def _build(self, original: Callable[..., None], built: object, /, *args: Any, **kwargs: Any) -> None:
        original(built, *args, **kwargs)
        self._built[built] = lines_that_build(built)

    def _watch(self, generator: str, module: types.ModuleType, *names: str) -> None:
        def seed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._seeded[generator] = users_lines()
            return original(*args, **kwargs)

        def get_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._set_aside.append(original(*args, **kwargs))
            return self._set_aside[-1]

        def set_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self._log.is_muted and args and not any(args[0] is state for state in self._set_aside):
                self.restored[generator] = users_lines()
            return original(*args, **kwargs)

        for name, around in zip(names, (seed, get_state, set_state), strict=True):
            wrap_function(module, name, around)

    def of_object(self, holder: object, parent: object, name: object) -> tuple[Place, ...]:
        """`parent` has it under `name`."""
        if isinstance(holder, GlobalGenerator):
            return self._seeded.get(holder.name, ())
        return self._built.get(holder) or line_of_name(parent, name)


def line_of_name(owner: object, name: object) -> tuple[Place, ...]:
    """The first line that assigns to the variable or attribute, or registers it by its name."""
    for code in _codes(owner):
        if kinds[code.co_filename] == USER:
            starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
            for instruction in dis.get_instructions(code):
                line = starts.get(instruction.offset) or line
                registers = instruction.opname == "LOAD_CONST" and isinstance(owner, torch.nn.Module)
                if name in _assigned(instruction) or (registers and instruction.argval == name):
                    return ((code.co_filename, line),)
    return ()


def _assigned(instruction: dis.Instruction) -> tuple[object, ...]:
    """From Python 3.13 on, one instruction may do two things, as STORE_FAST_LOAD_FAST does."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return names[: instruction.opname.count("STORE")] if instruction.opname.startswith("STORE") else ()


def _codes(owner: object) -> Iterator[types.CodeType]:
    if isinstance(owner, types.FrameType):
        yield owner.f_code
    for kind in type(owner).__mro__:
        for _, method in sorted(vars(kind).items(), key=lambda item: item[0] != "__init__"):
            if isinstance(method, types.FunctionType):
                yield inspect.unwrap(method).__code__
