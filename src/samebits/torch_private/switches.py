"""Torch's settings for the whole process, and its compiled extension."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

EXTENSION_PATH: str = torch._C.__file__


def hold_deterministic_algorithms(strict: bool, fill: bool) -> None:
    """The public function imports the compiler, which takes a second. The program may still ask for more."""
    switch = torch._C._set_deterministic_algorithms

    def held(mode: bool, *, warn_only: bool = False) -> None:
        switch(True, warn_only=not strict and (warn_only or not mode))

    torch._C._set_deterministic_algorithms = held
    held(torch.are_deterministic_algorithms_enabled(), warn_only=torch.is_deterministic_algorithms_warn_only_enabled())
    torch._C._set_deterministic_fill_uninitialized_memory(fill)


def hold_cudnn() -> None:
    for name, value in (("deterministic", True), ("benchmark", False)):
        switch = getattr(torch._C, f"_set_cudnn_{name}")
        switch(value)
        vars(type(torch.backends.cudnn))[name].setter = lambda _wanted: None
        setattr(torch._C, f"_set_cudnn_{name}", lambda _wanted: None)


def register_for_script(function: Callable[..., Any], operator: str) -> None:
    """TorchScript knows torch's functions by their identity."""
    torch.jit._builtins._register_builtin(function, operator)


def sleep_on_gpu(cycles: int) -> None:
    """Occupy the current stream."""
    torch.cuda._sleep(cycles)
