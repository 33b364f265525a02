"""Runs our own code beside the program's calls, without disturbing them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import torch_private
from ...intercept.patching import wrap_method
from ..writer import Writer


def guarded(writer: Writer, note: Callable[..., None]) -> Callable[..., None]:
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
