"""Connects the step detector and the tracer to torch."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import torch_private
from ..model.plan import Plan
from .modules import Modules
from .steps import StepDetector
from .tracer import Tracer
from .writer import Writer

detector: StepDetector | None = None


def attach(plan: Plan, writer: Writer) -> StepDetector:
    """Start observing this process. Call it once, right after torch is imported."""
    global detector
    modules = Modules()
    modules.install()
    tracer = Tracer(plan.window, writer) if plan.window else None
    steps = detector = StepDetector(plan, writer, modules, tracer)
    torch_private.silence_global_hook_warning()
    torch_private.wrap_backward(functools.partial(_observed_backward, steps))

    def before_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            steps.before_update(optimizer, has_closure, sys._getframe(1))
            if tracer is not None and not has_closure:
                tracer.before_update()

    def after_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            if tracer is not None:
                tracer.after_update(optimizer)
            steps.after_update(optimizer, sys._getframe(1))

    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def note_optimizer(self: Optimizer, param_group: dict[str, Any]) -> None:
        steps.optimizer_exists = True
        add_param_group(self, param_group)

    Optimizer.add_param_group = note_optimizer  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(before_update)
    register_optimizer_step_post_hook(after_update)
    for hook in (before_update, after_update, StepDetector.module_call_hook):
        torch_private.never_compile(hook)
    os.register_at_fork(after_in_child=steps.reset)
    _at_any_exit(steps.at_exit)
    if tracer is not None:
        tracer.follow(0)
    return steps


def _observed_backward(steps: StepDetector, run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def observed_backward(outputs: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        if torch_private.in_backward() or torch.compiler.is_compiling():
            return run_backward(outputs, *args, **kwargs)
        steps.before_backward(outputs, kwargs.get("accumulate_grad", True))
        if steps.tracer is not None:
            steps.tracer.prepare_backward(outputs)
        gradients = run_backward(outputs, *args, **kwargs)
        steps.after_backward(args[3] if len(args) > 3 else (), gradients)
        return gradients

    return observed_backward


def _at_any_exit(callback: Callable[[], None]) -> None:
    """multiprocessing's forked children leave through os._exit, which skips atexit."""
    atexit.register(callback)
    leave = os._exit

    def call_back_and_leave(status: int) -> None:
        if threading.current_thread() is threading.main_thread():
            callback()
        leave(status)

    os._exit = call_back_and_leave  # type: ignore[assignment]
