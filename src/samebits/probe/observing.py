"""Runs our own code beside the program's calls, without disturbing them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import torch_private
from ..intercept.patching import wrap_method
from .state import is_capturing_graph
from .steps import StepDetector
from .writer import Writer


def guarded(writer: Writer, note: Callable[..., object]) -> Callable[..., None]:
    """Our work stays invisible to torch, and an error in it ends the observing, not the training."""

    def guarded_note(*args: Any, **kwargs: Any) -> None:
        if not writer.failed:
            try:
                with torch_private.unobserved():
                    note(*args, **kwargs)
            except Exception as error:
                writer.fail(error)

    torch_private.never_compile(guarded_note)
    return guarded_note


def after_method(writer: Writer, owner: type, name: str, note: Callable[..., None]) -> None:
    """Call `note` with the instance and the positional arguments whenever the method has returned."""
    note = guarded(writer, note)

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        note(*args)
        return result

    wrap_method(owner, name, around)


def follow(detector: StepDetector, event: str, note: Callable[..., None]) -> None:
    """After the detector, which may find at a backward pass that a step has ended."""
    detect, note = getattr(detector, event), guarded(detector.writer, note)

    def detect_and_note(*args: Any) -> None:
        detect(*args)
        if not (detector.finished or torch_private.in_backward() or is_capturing_graph()):
            with detector.lock:
                note(*args)

    torch_private.never_compile(detect_and_note)
    setattr(detector, event, detect_and_note)
