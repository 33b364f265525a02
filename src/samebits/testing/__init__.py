"""Judging kernels, and asserting in tests that bits repeat. pytest imports this as it starts, so it loads nothing."""

from __future__ import annotations

import importlib

TYPE_CHECKING = False

if TYPE_CHECKING:
    from .assertions import assert_deterministic
    from .failing import BitsDifferError

__all__ = ["BitsDifferError", "assert_deterministic"]
_HOMES = {"BitsDifferError": ".failing", "assert_deterministic": ".assertions"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
