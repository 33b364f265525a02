"""`samebits.step()`."""

from __future__ import annotations

import sys
from collections.abc import Callable

listeners: list[Callable[[object], None]] = []  # tests that are observing a run in this process


def step(state: object = None) -> None:
    """Mark the end of a step, in a loop that uses neither an optimizer nor `backward`.

    `state` is what the loop trains, if that is not in modules: a tensor, or a list or dict of them.
    Outside samebits this does nothing.
    """
    for listener in listeners:
        listener(state)
    hooks = sys.modules.get("_samebits_probe.probe.hooks")
    if hooks is not None and hooks.detector is not None:
        hooks.detector.on_marker(state)
