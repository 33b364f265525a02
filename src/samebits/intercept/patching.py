"""Puts our code around a function or a method, so that the program cannot tell."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from .imports import when_imported

# Is given the original, then the call's arguments.
Around = Callable[..., Any]

_IMMUTABLE_TYPE = 1 << 8
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)


def _is_compiling() -> bool:
    return False


def _follow_the_compiler(torch: Any) -> None:
    global _is_compiling
    _is_compiling = torch.compiler.is_dynamo_compiling


when_imported("torch", _follow_the_compiler)


class StandIn:
    """Takes a module's function's place. Like a built-in, it can be pickled, and is not bound by a class."""

    def __init__(self, module: types.ModuleType, name: str, around: Around) -> None:
        self._original, self._around = getattr(module, name), around
        self.__doc__, self.__wrapped__ = self._original.__doc__, self._original
        self.__module__ = module.__name__
        self.__name__ = self.__qualname__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():  # torch.compile knows the original, and could not follow us
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:  # libraries such as Numba keep tables of functions
        return other is self or bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return self.__name__


def wrap_function(module: types.ModuleType, name: str, around: Around) -> None:
    if hasattr(module, name):
        stand_in = StandIn(module, name, around)
        setattr(module, name, stand_in)
        if module is os:
            _replace_copies(name, stand_in)


def _replace_copies(name: str, stand_in: StandIn) -> None:
    """As they are imported, pathlib of Python 3.10 and glob of 3.13 copy functions of `os` into a class."""
    for module in filter(None, map(sys.modules.get, ("pathlib", "glob"))):
        for owner in (value for value in list(vars(module).values()) if isinstance(value, type)):
            copy = vars(owner).get(name)
            if (copy.__func__ if isinstance(copy, staticmethod) else copy) is stand_in.__wrapped__:
                setattr(owner, name, stand_in)


def wrap_method(owner: type, name: str, around: Around) -> None:
    """`around` is given the original, then the instance and the call's arguments."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _is_compiling() else around(original, *args, **kwargs)

    set_on_class(owner, name, method)


def set_on_class(owner: type, name: str, value: object) -> None:
    """Also on a class written in C, which CPython marks as immutable. On another Python, do nothing there."""
    if not owner.__flags__ & _IMMUTABLE_TYPE:
        setattr(owner, name, value)
        return
    flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
    if flags.value == owner.__flags__:
        flags.value &= ~_IMMUTABLE_TYPE
        try:
            with contextlib.suppress(TypeError):
                setattr(owner, name, value)
                if vars(owner).get(name) is not value:  # from 3.13 on, a built-in's attributes are kept elsewhere
                    gc.get_referents(vars(owner))[0][name] = value
                    setattr(owner, name, value)  # for its slots and caches
        finally:
            flags.value |= _IMMUTABLE_TYPE
