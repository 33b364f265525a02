"""Watches saves and loads."""

from __future__ import annotations

from ..steps import StepDetector


def install(detector: StepDetector) -> None:
    raise NotImplementedError
