"""Tensors: what they are made of, whether they were written to, and many in one call."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .dtensors import is_dtensor, local_tensor

tree_map = _pytree.tree_map
_ORDINARY = {Tensor, torch.nn.Parameter}
_version = operator.attrgetter("_version")


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether this is a subclass whose data may lie elsewhere than in its own storage."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def inner_tensors(tensor: Any) -> list[Any] | None:
    """What a wrapper subclass is made of, or None if it does not say."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def is_transform_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor only exists inside torch.func.grad, vmap and the like."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def version_of(tensor: Tensor) -> int:
    """It grows with each write that autograd knows of. A tensor made in inference mode has none."""
    try:
        return tensor._version + (local_tensor(tensor)._version if is_dtensor(tensor) else 0)
    except RuntimeError:
        return 0


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    if _ORDINARY.issuperset(map(type, tensors)):
        with contextlib.suppress(RuntimeError):
            return list(map(_version, tensors))
    return list(map(version_of, tensors))


# Writes that version counters miss, such as those through `.data`


def watch_for_writes(tensor: Tensor) -> None:
    """Mark its memory as copy-on-write. Nothing is ever copied, since the other owner is gone at once."""
    with contextlib.suppress(RuntimeError):  # then it counts as written
        torch._lazy_clone(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Since `watch_for_writes`. Asking for its address counts as a write."""
    return tensor.layout is torch.strided and bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


# Many tensors in one call


def copy_each(targets: list[Tensor], values: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, values)


def add_each(targets: list[Tensor], values: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, values)


def divide_each(values: list[Tensor], divisor: float) -> Sequence[Tensor]:
    return torch._foreach_div(values, divisor) if values else []
