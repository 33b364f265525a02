"""Triton without a GPU: its interpreter, and what that cannot do."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from ...intercept.imports import when_imported


def use_interpreter_without_gpu() -> None:
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
        when_imported("triton.runtime.autotuner", _take_first_configuration)


def _take_first_configuration(autotuner: Any) -> None:
    """Timing them needs a driver."""
    autotuner.Autotuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]


def is_interpreted() -> bool:
    """Whether the interpreter has run a kernel."""
    interpreter: Any = sys.modules.get("triton.runtime.interpreter")
    return getattr(getattr(interpreter, "interpreter_builder", None), "grid_dim", None) is not None
