"""Notes which tensors the ranks are meant to share."""

from __future__ import annotations

from .steps import StepDetector


def install(detector: StepDetector) -> None:
    raise NotImplementedError
