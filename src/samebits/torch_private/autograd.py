"""The backward pass and its nodes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

ENGINE_FUNCTION = "_engine_run_backward"
current_backward_node: Callable[[], Any] = torch._C._current_autograd_node
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put a wrapper at the one place that Tensor.backward, autograd.backward and autograd.grad all pass."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = wrap(autograd._engine_run_backward)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def sequence_number(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def call_when_gradients_are_computed(outputs: tuple[Any, ...], callback: Callable[[], None]) -> None:
    """In the backward pass that is about to begin, before the callbacks that are queued during it."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    node = getattr(outputs[0], "grad_fn", None) if outputs else None
    if node is not None and not getattr(compiled, "compiled_autograd_enabled", False):
        node.register_prehook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))
