"""Keeps notes on the program's objects without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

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
