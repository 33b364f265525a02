"""Finds the objects that hold the state of training, by paths that lead to their twins in another process."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ... import torch_private
from ...intercept.callers import LIBRARY, USER, kinds, stack
from ..modules import unwrapped
from .holders import fields_of, global_generators, is_users, owned_tensors, variables_of
from .values import address_of, is_plain_value

Path = tuple[Any, ...]  # a root's name, then names and keys

_MAX_OBJECTS = 30_000
_MAX_DEPTH = 8
_MAX_CHILDREN = 200
_MAX_IN_TABLE = 12  # objects in a module's container; with more it is a registry, as of models or configurations
_LEAVES = (type, types.FunctionType, types.MethodType, logging.Logger, logging.Handler, types.FrameType)


class Found(NamedTuple):
    path: Path
    label: str  # as the user would write it
    holder: Any
    in_library: bool  # reached through a library's frame or object, so no container here is the user's
    is_named: bool  # the path begins with a name of the user's


def roots_at(frame: types.FrameType) -> dict[str, Any]:
    """The user's frames and modules come first, since the shortest path to an object becomes its name."""
    roots: dict[str, Any] = dict(global_generators())
    frames = list(stack(frame))
    for wanted in (USER, LIBRARY):
        for each in (each for each in frames if kinds[each.f_code.co_filename] == wanted):
            roots.setdefault(f"{each.f_code.co_name} in {os.path.basename(each.f_code.co_filename)}", each)
        if wanted == USER:
            shown = {id(each.f_locals) for each in frames if each.f_code.co_name == "<module>"}
            modules = (
                (name, module) for name, module in list(sys.modules.items()) if isinstance(module, types.ModuleType)
            )
            roots |= {f"module {name}": m for name, m in modules if id(vars(m)) not in shown and is_users(m)}
    return roots


def walk(roots: Mapping[str, Any]) -> list[Found]:
    found: list[Found] = []
    seen: set[int] = set()
    starts = [Found((name,), "", root, _is_librarys(root), not _is_librarys(root)) for name, root in roots.items()]
    for in_library in (False, True):
        waiting = deque(start for start in starts if start.in_library == in_library)
        while waiting and len(found) < _MAX_OBJECTS:
            found.append(here := waiting.popleft())
            if isinstance(roots[here.path[0]], types.ModuleType) and _is_registry(here.holder):
                continue
            for key, child in _children(here.holder).items() if len(here.path) <= _MAX_DEPTH else ():
                if id(child) not in seen:
                    seen.add(id(child))
                    with contextlib.suppress(Exception):  # a lazy object can fail even when asked for its class
                        waiting += [_step(here, key, child)] if _may_hold_state(child) else []
    return _without_repeats(found)


def resolve(roots: Mapping[str, Any], path: Path) -> Any:
    """None if this process has nothing there."""
    holder = roots.get(path[0])
    for key in path[1:]:
        holder = _children(holder).get(key)
    return holder


def owned_by(holders: Iterable[object]) -> set[int]:
    """The ids and addresses of the tensors of models and optimizers."""
    return {key for holder in holders for tensor in owned_tensors(holder) for key in (id(tensor), address_of(tensor))}


def _is_registry(holder: object) -> bool:
    """A large project has thousands of objects in these, and going through them takes seconds."""
    return isinstance(holder, dict | list | tuple) and len(holder) > _MAX_IN_TABLE


def _is_librarys(root: object) -> bool:
    return isinstance(root, types.FrameType) and kinds[root.f_code.co_filename] != USER


def _step(parent: Found, key: object, child: object) -> Found:
    if isinstance(parent.holder, dict | list | tuple):
        return Found((*parent.path, key), f"{parent.label}[{key!r}]", child, parent.in_library, parent.is_named)
    is_frame = isinstance(parent.holder, types.FrameType)
    in_library = parent.in_library if is_frame else not (is_users(parent.holder) or _is_namespace(parent.holder))
    return Found((*parent.path, key), f"{parent.label}.{key}".lstrip("."), child, in_library, parent.is_named)


def _is_namespace(holder: object) -> bool:
    return isinstance(holder, types.SimpleNamespace)


def _may_hold_state(value: object) -> bool:
    """A plain value is a piece of whatever holds it."""
    if type(value) in weakref.ProxyTypes or value is None:
        return False
    if isinstance(value, (*_LEAVES, types.ModuleType, Tensor)):
        return False
    return not is_plain_value(value, ()) or (isinstance(value, dict | list) and _has_tensor(value))


def _has_tensor(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return any(isinstance(item, Tensor) for item in items)


def _children(holder: Any) -> dict[Any, Any]:
    """No code of the object's own is run."""
    if isinstance(holder, types.FrameType):
        return variables_of(holder)
    if isinstance(holder, dict | list | tuple):
        pairs = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
        return dict(_first((key, value) for key, value in pairs if isinstance(key, str | int)))
    fields = fields_of(holder)
    if isinstance(holder, Module):
        fields = {name: value for name, value in fields.items() if name not in vars(_PLAIN_MODULE)}
        return fields | torch_private.own_tensors(holder)[2]
    return {} if isinstance(holder, Optimizer) and "state" in fields and not is_users(holder) else fields


_PLAIN_MODULE = Module()


def _first(pairs: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    return (pair for _, pair in zip(range(_MAX_CHILDREN), pairs, strict=False))


def _without_repeats(found: list[Found]) -> list[Found]:
    """A model stands for its submodules, but a wrapper such as DDP does not stand for its model."""
    models = [entry.holder for entry in found if isinstance(entry.holder, Module)]
    real = [model for model in models if unwrapped(model) is model]
    inner = {id(child) for model in real for child in torch_private.own_tensors(model)[2].values()}
    inner |= {id(unwrapped(model)) for model in models if id(model) in inner}
    kept = {id(model) for model in real} - inner

    def counts(entry: Found) -> bool:
        if isinstance(entry.holder, Module):
            return id(entry.holder) in kept
        return not (entry.in_library and isinstance(entry.holder, dict | list | types.FrameType))

    return [entry for entry in found if counts(entry)]
