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
    approaches = plan.approaches if plan.mending is None else (plan.mending.passes,)

    def on_checkpoint(act: Act) -> None:
        if approaches is None and act is not Act.LOAD and log.passes:
            follower.begin()
        elif act in (Act.LOAD, Act.READ):
            follow_from_the_start()

    def follow_from_the_start() -> None:
        if not log.passes and 0 in (approaches or ()):
            follower.begin()

    def build_optimizer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if log.is_training_thread:  # a rank may get its state from another, and load nothing
            follow_from_the_start()

    def counting(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_backward)
        def counted_backward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch_private.in_backward() or log.is_muted:
                return run_backward(*args, **kwargs)
            with log.guarded():
                log.thread = threading.current_thread()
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

    def in_child() -> None:
        follower.abandon()
        log.thread = threading.current_thread()

    Saves(log, on_checkpoint).install()
    loaders.install()
    wrap_method(torch.optim.Optimizer, "__init__", build_optimizer)
    torch_private.wrap_backward(counting)
    detector.on_step.append(lambda *_: log.happened(Act.STEP))
    os.register_at_fork(after_in_child=in_child)
