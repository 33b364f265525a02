"""Small tools for noting things about the program's objects without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from ... import torch_private
from ...intercept.patching import wrap_method
from ..writer import Writer

_Note = TypeVar("_Note")


class Notes(Generic[_Note]):
    """A note for each live object, in the order of noting. Tensors cannot be the keys of a weak dictionary."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _Note]] = {}

    def __setitem__(self, subject: object, note: _Note) -> None:
        key, entries = id(subject), self._entries
        entries[key] = weakref.ref(subject, lambda _: entries.pop(key, None)), note

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, subject: object) -> _Note | None:
        entry = self._entries.get(id(subject))
        return None if entry is None else entry[1]

    def items(self) -> Iterator[tuple[Any, _Note]]:
        entries = list(self._entries.values())
        return ((subject, note) for ref, note in entries if (subject := ref()) is not None)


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
