"""Judging kernels, and asserting in tests that bits repeat. pytest imports this as it starts, so it loads nothing."""

from __future__ import annotations

TYPE_CHECKING = False

if TYPE_CHECKING:
    from .assertions import assert_deterministic

__all__ = ["assert_deterministic"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import assertions

    return getattr(assertions, name)
