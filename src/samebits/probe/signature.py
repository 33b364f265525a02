"""Takes the platform's signature."""

from __future__ import annotations

from .steps import StepDetector


def install(detector: StepDetector) -> None:
    raise NotImplementedError
