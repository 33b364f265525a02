"""Dispatch modes, and the operators that they are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from .hiding import unobserved


class TransparentMode(TorchDispatchMode):
    """A mode under which compiled code stays compiled."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else torch.compile would fall back to eager, and give other bits

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # never_compile does that, without a wrapper around every op


def enter_at_bottom(mode: TorchDispatchMode) -> None:
    """Make `mode` active on this thread for good, beneath any modes that the user will exit later."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    if mode in stack:
        return
    with unobserved():
        mode.__enter__()


def suspend(mode: TorchDispatchMode) -> bool:
    """Take `mode` off the stack if it is on top."""
    on_top = _python_dispatch._get_current_dispatch_mode() is mode
    if on_top:
        _python_dispatch._pop_mode()
    return on_top


def resume(mode: TorchDispatchMode) -> None:
    _python_dispatch._push_mode(mode)


def schema_of(operator: Any) -> Any:
    """An operator's schema; None for a higher-order operator."""
    return getattr(operator, "_schema", None) if isinstance(operator, torch._ops.OpOverload) else None


def may_decompose(operator: Any) -> bool:
    """Whether the operator is a composite, whose schema may promise a view that it does not always give."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def direct_call(operator: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper, which only forwards the call."""
    call: Callable[..., Any] = operator._op if type(operator) is torch._ops.OpOverload else operator
    return call
