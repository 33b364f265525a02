"""Evaluates a reference in float64, with its weights, its constants and its own casts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...torch_private.compiler import is_dynamo_loaded
from .values import Tensor, is_float, mapped

_CASTS = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(_wide(tensor.dtype)) if is_float(tensor) else tensor


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


class _Widening(TorchFunctionMode):
    """A cast to less than the inputs' `precision` stays, since the rounding is then what the reference is for."""

    def __init__(self, precision: torch.dtype) -> None:
        super().__init__()
        self._precision = precision
        self._copies: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}  # with the original, which keeps its id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward):
            return func(*args, **kwargs or {})
        if func in _CASTS and self._is_lifted(_CASTS[func]):
            func = Tensor.double
        args, kwargs = mapped(self._widen, (args, kwargs or {}), "")
        return func(*args, **kwargs)

    def _is_lifted(self, dtype: torch.dtype) -> bool:
        is_inexact = dtype.is_floating_point or dtype.is_complex
        return is_inexact and (dtype.itemsize >= 4 or dtype is self._precision)

    def _widen(self, _name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype) and self._is_lifted(value):
            return _wide(value)
        if not isinstance(value, Tensor) or not is_float(value) or value.dtype is _wide(value.dtype):
            return value
        key = id(value), torch.is_grad_enabled()
        if key not in self._copies:
            self._copies[key] = value, widened(value)
        return self._copies[key][1]


@contextlib.contextmanager
def in_float64(precision: torch.dtype) -> Iterator[None]:
    default = torch.get_default_dtype()
    eager = torch.compiler.set_stance("force_eager") if is_dynamo_loaded() else contextlib.nullcontext()
    torch.set_default_dtype(torch.float64)
    try:
        with eager, _Widening(precision):
            yield
    finally:
        torch.set_default_dtype(default)
