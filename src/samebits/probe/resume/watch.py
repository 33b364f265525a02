"""Connects the watching of checkpoints, and the putting back of state, to torch."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ... import torch_private
from ...intercept.patching import wrap_method
from ...model.resume import Act
from ..state import is_dry_run
from ..steps import StepDetector
from .approach import Follower
from .loaders import Loaders
from .log import Log
from .saves import Saves


def install(detector: StepDetector) -> None:
    plan = detector.plan.resume
    assert plan is not None
    log = Log(detector)
    loaders = Loaders(log)
    follower = Follower(log, loaders)
    mender = None
    if plan.mending is not None:
        from .mending import Mender

        mender = Mender(plan.mending, log, loaders, follower)
    is_resumed = detector.plan.after is not None
    approaches = () if is_resumed else plan.approaches if plan.mending is None else (plan.mending.passes,)
    has_loaded, steps_at_fork = False, 0

    def on_checkpoint(act: Act) -> None:
        nonlocal has_loaded
        if act in (Act.LOAD, Act.READ):
            if is_resumed and not has_loaded:  # perhaps after a pass for warming up
                follower.begin()
            has_loaded = True
        elif approaches is None and log.passes and log.forked_at is None:
            follower.begin()

    def build_optimizer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if is_resumed and not log.passes and log.is_training_thread:  # a rank may get its state from another
            follower.begin()

    def counting(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_backward)
        def counted_backward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch_private.in_backward() or log.is_muted or is_dry_run(args[0]):
                return run_backward(*args, **kwargs)
            with log.guarded():
                log.thread, log.forked_at = threading.current_thread(), None
                follower.end()
                loaders.before_backward()
                if mender is not None:
                    mender.before_backward()
            gradients = run_backward(*args, **kwargs)
            log.passes += 1
            if log.passes in (approaches or ()) or (mender is not None and mender.is_holding):
                follower.begin()
            return gradients

        return counted_backward

    def before_fork() -> None:
        nonlocal steps_at_fork
        steps_at_fork = detector.steps_done

    def in_child() -> None:
        follower.abandon()
        log.thread, log.forked_at = threading.current_thread(), steps_at_fork if log.passes else None

    Saves(log, on_checkpoint).install()
    loaders.install()
    wrap_method(torch.optim.Optimizer, "__init__", build_optimizer)
    torch_private.wrap_backward(counting)
    detector.on_step.append(lambda *_: log.happened(Act.STEP))
    os.register_at_fork(before=before_fork, after_in_child=in_child)
