"""Finds the generators that a dataset, a sampler or a function can reach."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ....intercept.callers import USER, kinds
from ..generators import is_generator

Getter = Callable[[], Any]  # not the generator itself, which its holder may replace

_MAX_PARTS, _MAX_DEPTH = 10_000, 12
_FEW_ITEMS, _MAX_ITEMS = 16, 500
_BARREN = (str, bytes, int, float, types.NoneType, types.ModuleType, torch.Tensor, DataLoader)


def generators_in(roots: Mapping[str, object]) -> dict[str, Getter]:
    """By a path that is the same in each process."""
    found: dict[str, Getter] = {}
    seen: set[int] = set()
    first: deque[tuple[str, Getter, int]] = deque((name, functools.partial(roots.get, name), 0) for name in roots)
    later: deque[tuple[str, Getter, int]] = deque()  # so that lists of samples do not use up the walk
    budget = _MAX_PARTS
    while first or later:
        path, getter, depth = (first or later).popleft()
        value = getter()
        if isinstance(value, _BARREN) or id(value) in seen:
            continue
        seen.add(id(value))
        if is_generator(value):
            found[path] = getter
        elif depth < _MAX_DEPTH and budget > 0:
            parts = [(f"{path}.{name}", inner, depth + 1) for name, inner in _parts(value)]
            is_bulky = isinstance(value, dict | list | tuple) and len(parts) > _FEW_ITEMS
            (later if is_bulky else first).extend(parts)
            budget -= len(parts)
    return found


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MAX_ITEMS:
            keys = value if isinstance(value, dict) else range(len(value))
            yield from ((key, functools.partial(_item, value, key)) for key in keys if isinstance(key, str | int))
    elif isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield "self", _attribute(value, "__self__")
    elif isinstance(value, functools.partial):
        yield from ((name, _attribute(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, type):
        own = (name for name, part in vars(value).items() if _is_users_function(part) or is_generator(part))
        yield from ((name, _attribute(value, name)) for name in own)
        yield "base", _attribute(value, "__base__")
    else:
        yield from _parts(getattr(value, "__dict__", {}))
        yield from ((name, _attribute(value, name)) for name in getattr(type(value), "__slots__", ()))
        yield "class", functools.partial(type, value)


def _parts_of_function(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, _attribute(cell, "cell_contents")
    if _is_users_function(function):
        for name in _global_names(function.__code__):
            yield name, functools.partial(function.__globals__.get, name)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _is_users_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) and kinds[value.__code__.co_filename] == USER


def _attribute(holder: object, name: str) -> Getter:
    def get() -> Any:
        try:
            return getattr(holder, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return None

    return get


def _item(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key)
    return holder[key] if key < len(holder) else None
