"""What each kind of object holds of the state of training, and how to put each piece back."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import random
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ... import torch_private
from ...intercept.callers import USER, kinds
from ...model.resume import Part
from ...torch_private import local_part
from ...torch_private.dtensors import like_distributed
from .values import is_plain_value, is_weight

# Libraries' objects are left alone, but for those that are known to keep the state of training in attributes.
_SCHEDULER = re.compile("Scheduler|ReduceLROnPlateau")
_STATEFUL = re.compile(r"Sampler|EMA|Ema|Averag")
_OF_EVERY_MODULE = frozenset(vars(Module())) - {"training"}


class Piece(NamedTuple):
    part: Part
    key: str
    value: Any
    put: Callable[[Any], object]
    apart: str = ""  # pieces of a part that are put back independently have different names here
    owner: object = None  # the submodule that has it
    weight: Any = None  # that it belongs to


class GlobalGenerator(NamedTuple):
    name: str  # as in a record's slots
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def global_generators() -> dict[str, GlobalGenerator]:
    found = [
        GlobalGenerator("torch", torch.get_rng_state, torch.default_generator.set_state),
        GlobalGenerator("python", random.getstate, random.setstate),
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        found.append(GlobalGenerator("numpy", numpy_random.get_state, numpy_random.set_state))
    if torch.cuda.is_initialized():
        found.append(GlobalGenerator("torch.cuda", torch.cuda.get_rng_state, torch.cuda.set_rng_state))
    return {generator.name: generator for generator in found}


def is_users(value: object) -> bool:
    """Whether the user's own code defines this module, or the class of this object."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(type(value).__module__)
    file = vars(module).get("__file__") if module is not None else None
    return isinstance(file, str) and kinds[file] == USER


def variables_of(frame: types.FrameType) -> dict[str, Any]:
    return {name: value for name, value in frame.f_locals.items() if not name.startswith(("__", "."))}


def fields_of(holder: object) -> dict[str, Any]:
    """Its attributes, also those in slots, without running any of its code."""
    fields: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        fields |= object.__getattribute__(holder, "__dict__")
    for kind in (kind for kind in type(holder).__mro__ if "__slots__" in vars(kind)):
        for name, slot in vars(kind).items():
            with contextlib.suppress(AttributeError):
                fields |= {name: slot.__get__(holder)} if isinstance(slot, types.MemberDescriptorType) else {}
    return fields


def owned_tensors(holder: object) -> Iterator[torch.Tensor]:
    """Those that a variable can only be another name for."""
    if isinstance(holder, Module | Optimizer):
        yield from (piece.value for piece in _own_pieces(holder) if isinstance(piece.value, torch.Tensor))


def pieces_of(holder: Any, owned: Collection[int]) -> Iterator[Piece]:
    yield from _own_pieces(holder)
    names = " ".join(kind.__name__ for kind in type(holder).__mro__)
    if isinstance(holder, Module):
        for prefix, module in _modules(holder):
            for piece in _attributes(module, Part.MODULE_ATTRIBUTE, owned, _OF_EVERY_MODULE):
                if not piece.key.startswith("_") or is_users(module):
                    yield piece._replace(key=prefix + piece.key, owner=module)
    elif isinstance(holder, types.FrameType):
        yield from _named(variables_of(holder), Part.VARIABLE, owned, functools.partial(_set_variable, holder))
    elif isinstance(holder, dict | list):
        entries = holder if isinstance(holder, dict) else dict(enumerate(holder))
        yield from _named(entries, Part.ATTRIBUTE, owned, holder.__setitem__)
    elif isinstance(holder, random.Random | tuple) or holder is None:
        return
    elif _SCHEDULER.search(names):
        yield from (piece._replace(apart="") for piece in _attributes(holder, Part.SCHEDULER, owned))
    elif is_users(holder) or _STATEFUL.search(names) or isinstance(holder, types.SimpleNamespace | argparse.Namespace):
        skipped = ("state", "param_groups", "defaults") if isinstance(holder, Optimizer) else ()
        yield from _attributes(holder, Part.SAMPLER if "Sampler" in names else Part.ATTRIBUTE, owned, skipped)


def _own_pieces(holder: Any) -> Iterator[Piece]:
    """The state that torch, NumPy and Python define."""
    numpy_random: Any = sys.modules.get("numpy.random")
    if isinstance(holder, Module):
        for prefix, module in _modules(holder):
            weights, buffers, _ = torch_private.own_tensors(module)
            for name, weight in weights.items():
                yield from (piece._replace(owner=module) for piece in _weight(prefix + name, weight))
            for name, buffer in buffers.items():
                put = functools.partial(_put_tensor, buffers, name)
                yield Piece(Part.BUFFERS, prefix + name, buffer, put, owner=module)
    elif isinstance(holder, Optimizer) and "state" in vars(holder):  # else it wraps another
        yield from _optimizer(holder)
    elif isinstance(holder, torch.amp.GradScaler):
        for key, value in holder.state_dict().items():
            yield Piece(Part.SCALER, key, value, functools.partial(_put_in_state_dict, holder, key))
    elif isinstance(holder, GlobalGenerator | torch.Generator) or (
        numpy_random and isinstance(holder, numpy_random.RandomState)
    ):
        yield Piece(Part.GENERATOR, "", holder.get_state(), holder.set_state)
    elif isinstance(holder, random.Random) and not isinstance(holder, random.SystemRandom):
        yield Piece(Part.GENERATOR, "", holder.getstate(), holder.setstate)
    elif numpy_random is not None and isinstance(holder, numpy_random.Generator):
        yield Piece(
            Part.GENERATOR, "", holder.bit_generator.state, functools.partial(setattr, holder.bit_generator, "state")
        )


def _modules(root: Module) -> Iterator[tuple[str, Module]]:
    return ((f"{name}." if name else "", module) for name, module in Module.named_modules(root))


def _weight(key: str, weight: Any) -> Iterator[Piece]:
    if weight is None or torch.nn.parameter.is_lazy(weight):
        return

    def put_gradient(value: Any) -> None:
        weight.grad = _laid_out_like(weight, value)

    yield Piece(Part.WEIGHTS, key, weight, local_part(weight).data.copy_)
    if weight.is_leaf:
        yield Piece(Part.GRADIENTS, key, weight.grad, put_gradient)
        put_flag = functools.partial(setattr, weight, "requires_grad")
        yield Piece(Part.MODULE_ATTRIBUTE, f"{key}.requires_grad", weight.requires_grad, put_flag, "requires_grad")


def _optimizer(optimizer: Optimizer) -> Iterator[Piece]:
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if key != "params" and is_plain_value(value, ()):
                put = functools.partial(group.__setitem__, key)
                yield Piece(Part.SETTINGS, f"param_groups[{number}][{key!r}]", value, put)
        for index, weight in enumerate(group["params"]):
            state = optimizer.state.get(weight) or {}
            put = functools.partial(_put_optimizer_state, optimizer, weight)
            yield Piece(Part.OPTIMIZER, f"weight {index} of group {number}", state, put, weight=weight)


def _put_optimizer_state(optimizer: Optimizer, weight: torch.Tensor, state: dict[str, Any]) -> None:
    optimizer.state[weight] = {key: _laid_out_like(weight, value) for key, value in state.items()}


def _laid_out_like(weight: Any, value: Any) -> Any:
    is_shard = torch_private.is_dtensor(weight) and getattr(value, "shape", None) == local_part(weight).shape
    return like_distributed(value, weight) if is_shard else value


def _put_tensor(tensors: dict[str, Any], name: str, value: Any) -> None:
    present = local_part(tensors[name])
    if present is not None and value is not None and (present.shape, present.dtype) == (value.shape, value.dtype):
        present.data.copy_(value)
    else:
        tensors[name] = value


def _put_in_state_dict(holder: Any, key: str, value: object) -> None:
    holder.load_state_dict({**holder.state_dict(), key: value})


def _attributes(holder: object, part: Part, owned: Collection[int], skipped: Collection[str] = ()) -> Iterator[Piece]:
    wanted = {name: value for name, value in fields_of(holder).items() if name not in skipped and name[:2] != "__"}
    if part is Part.SAMPLER and not is_users(holder):  # its list of indices is the user's, and has a name there
        wanted = {name: value for name, value in wanted.items() if isinstance(value, int)}
    return _named(wanted, part, owned, functools.partial(_set_attribute, holder))


def _set_attribute(holder: object, name: str, value: object) -> None:
    if name in getattr(holder, "__dict__", ()):
        vars(holder)[name] = value
    else:
        object.__setattr__(holder, name, value)


def _named(values: dict[Any, Any], part: Part, owned: Collection[int], assign: Callable[..., None]) -> Iterator[Piece]:
    """Text is left out: it is a path or a mode, and putting it back would resume nothing."""
    for name, value in values.items():
        if is_weight(value):
            yield from _weight(str(name), value) if id(value) not in owned else ()
        elif type(value) not in (str, bytes) and is_plain_value(value, owned):
            yield Piece(part, str(name), value, functools.partial(_replace, value, assign, name), str(name))


def _replace(present: Any, assign: Callable[..., None], name: object, value: Any) -> None:
    """A container is refilled, since it may have other names."""
    if isinstance(present, dict | set) and isinstance(value, dict | set):
        present.clear()
        present.update(value)
    elif isinstance(present, list | deque) and isinstance(value, list | deque):
        present.clear()
        present.extend(value)
    else:
        assign(name, value)


def _set_variable(frame: types.FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # until then, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
