"""Hands a thread's own generator to each of its random torch ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import torch_private


@contextlib.contextmanager
def own_generator(generator: Callable[[], torch.Generator | None]) -> Iterator[None]:
    mode = _OwnGenerator(generator)
    torch_private.resume(mode)  # entering it would set flags that other threads read
    try:
        yield
    finally:
        torch_private.suspend(mode)


class _OwnGenerator(torch_private.TransparentMode):
    def __init__(self, generator: Callable[[], torch.Generator | None]) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        form = _with_generator(func)
        is_global = form is not None and torch_private.generator_among(args, kwargs) is None
        if is_global and _is_on_cpu(args, kwargs) and (generator := self._generator()) is not None:
            return form(*args, **{**kwargs, "generator": generator})
        return func(*args, **kwargs)


torch_private.never_compile(_OwnGenerator.__torch_dispatch__)


@functools.cache
def _with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments and a generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return None
    packet = operator.overloadpacket
    wanted = sorted({*_arguments(operator), ("generator", "Optional[Generator]")})
    return next((form for name in packet.overloads() if _arguments(form := getattr(packet, name)) == wanted), None)


def _arguments(operator: Any) -> list[tuple[str, str]]:
    return sorted((argument.name, str(argument.type)) for argument in torch_private.schema_of(operator).arguments)


def _is_on_cpu(args: Any, kwargs: Any) -> bool:
    device = kwargs.get("device") or next((value.device for value in args if isinstance(value, torch.Tensor)), "cpu")
    return torch.device(device).type == "cpu"
