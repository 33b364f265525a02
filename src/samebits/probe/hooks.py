"""Connects the step detector and the tracer to torch."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import torch_private
from ..intercept import tasks
from ..model.plan import Plan
from .ending import at_any_exit
from .modules import Modules
from .state import is_dry_run
from .steps import StepDetector
from .tracing.tracer import Tracer
from .writer import Writer

_SELF_TEST = "torch.autograd.gradcheck"
_DUMMY_STEP = "torch.distributed.checkpoint.state_dict"  # it steps with zero gradients, to make an optimizer's state
_NEAR_FRAMES = 6

detector: StepDetector | None = None


def attach(plan: Plan, writer: Writer) -> StepDetector:
    """Start observing this process. Call it once, right after torch is imported."""
    global detector
    modules = Modules()
    modules.install()
    tracer = Tracer(plan.window, writer) if plan.window else None
    steps = detector = StepDetector(plan, writer, modules, tracer)
    warnings.filterwarnings("default", "samebits ")  # even if the user has made warnings errors
    torch_private.silence_global_hook_warning()
    torch_private.wrap_backward(functools.partial(_observed_backward, steps))

    def before_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and not _is_called_from(_DUMMY_STEP):
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            steps.before_update(optimizer, has_closure, sys._getframe(1))
            if tracer is not None and not has_closure:
                tracer.before_update()

    def after_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and not _is_called_from(_DUMMY_STEP):
            if tracer is not None:
                tracer.after_update(optimizer)
            steps.after_update(optimizer, sys._getframe(1))

    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def note_optimizer(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        if not torch.compiler.is_compiling():
            steps.owned.update(map(id, self.param_groups[-1]["params"]))

    Optimizer.add_param_group = note_optimizer  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(before_update)
    register_optimizer_step_post_hook(after_update)
    for hook in (before_update, after_update, StepDetector.module_call_hook):
        torch_private.never_compile(hook)
    tasks.install()
    tasks.on_end.append(steps.at_end_of_task)
    os.register_at_fork(after_in_child=steps.reset)
    at_any_exit(steps.at_exit, lambda: steps.steps_done)
    if plan.signs:
        from .signing import signature

        signature.install(steps)
    if plan.notes_sharing:
        from .replicas import watch as replicas

        replicas.install(steps)
    if plan.notes_work:
        from . import work

        work.install(steps)
    if plan.resume is not None:
        from .resume import watch as resume

        resume.install(steps)
    if tracer is not None:
        tracer.follow(0)
    return steps


def _observed_backward(steps: StepDetector, run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def observed_backward(outputs: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        if torch_private.in_backward() or torch.compiler.is_compiling():
            return run_backward(outputs, *args, **kwargs)
        inputs = args[3] if len(args) > 3 else ()
        is_training = _may_train(inputs, steps.owned) and not _is_called_from(_SELF_TEST) and not is_dry_run(outputs)
        if is_training:
            steps.before_backward(outputs, kwargs.get("accumulate_grad", True))
        if steps.tracer is not None:
            steps.tracer.prepare_backward(outputs)
        gradients = run_backward(outputs, *args, **kwargs)
        if is_training:
            steps.after_backward(inputs, gradients)
        return gradients

    return observed_backward


def _may_train(inputs: tuple[Any, ...], owned: set[int]) -> bool:
    """Beside an optimizer, a pass for the gradients of mere inputs is a penalty, an attack or a diagnostic."""
    return not (inputs and owned) or any(id(leaf) in owned or isinstance(leaf, torch.nn.Parameter) for leaf in inputs)


def _is_called_from(module: str) -> bool:
    """Allowing for a few wrappers in between, ours and torch's."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(2)), _NEAR_FRAMES)
    return any(frame.f_globals.get("__name__") == module for frame, _ in callers)
