"""Connects an observer to torch for the length of a block. The probe's own hooks stay for good, so they will not do."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import torch_private
from ...probe import marker
from ...probe.state import is_capturing_graph
from .observer import Observer

__tracebackhide__ = True


@contextlib.contextmanager
def hooked(observer: Observer) -> Iterator[None]:
    is_active = True
    original: Any = None

    def may_observe() -> bool:
        return not torch.compiler.is_compiling() and is_active and not is_capturing_graph()

    def before_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if may_observe():
            observer.before_update(optimizer, any(map(callable, (*args[1:], *kwargs.values()))), sys._getframe(1))

    def after_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if may_observe():
            observer.after_update(optimizer, sys._getframe(1))

    def backward(outputs: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        if not may_observe() or torch_private.in_backward() or any(map(_is_transformed, outputs)):
            return original(outputs, *args, **kwargs)
        accumulates = kwargs.get("accumulate_grad", True)
        observer.before_backward(outputs, accumulates)
        gradients = original(outputs, *args, **kwargs)
        observer.after_backward([] if accumulates else list(zip(args[3], gradients, strict=False)))
        return gradients

    def wrap(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        nonlocal original
        original = run_backward
        return functools.wraps(run_backward)(backward)

    for hook in (before_update, after_update, Observer.before_backward, Observer.after_backward, Observer.mark):
        torch_private.never_compile(hook)
    with register_optimizer_step_pre_hook(before_update), register_optimizer_step_post_hook(after_update):
        torch_private.wrap_backward(wrap)
        marker.listeners.append(observer.mark)
        try:
            yield
        finally:
            is_active = False  # for when another wrapper has been put around ours, and must stay
            marker.listeners.remove(observer.mark)
            torch_private.wrap_backward(lambda current: original if current is backward else current)


def _is_transformed(output: object) -> bool:
    return isinstance(output, torch.Tensor) and torch_private.is_transform_wrapper(output)
