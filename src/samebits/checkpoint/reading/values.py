"""Turns a parsed pickle or JSON document into named values."""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...model.errors import FormatError
from .pickles import DICT, SET, Call, Name
from .rebuilding import rebuild
from .tensors import NoData, StoredTensor

MAX_DEPTH = 100
_SPARE_VALUES, _VALUES_PER_BYTE = 100_000, 2
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, Name, pathlib.PurePosixPath})

Leaves = dict[str, Any]  # by dotted name: tensors, scalars, tuples of scalars, and NO_KEYS


@dataclass(frozen=True)
class _NoKeys:
    def __repr__(self) -> str:
        return "{}"


NO_KEYS = _NoKeys()


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def gather(named: Iterable[tuple[str, Any]]) -> Leaves:
    """No value is lost where two have one name, as in {"a.b": 1, "a": {"b": 2}}."""
    leaves: Leaves = {}
    repeats: dict[str, int] = {}
    for name, value in named:
        unique = name
        while unique in leaves:
            repeats[name] = repeats.get(name, 1) + 1
            unique = f"{name}#{repeats[name]}"
        leaves[unique] = value
    return leaves


def leaves_of(value: Any, stored_bytes: int) -> Leaves:
    return gather(_Walk(_SPARE_VALUES + _VALUES_PER_BYTE * stored_bytes).leaves(value, ""))


class _Walk:
    def __init__(self, budget: int) -> None:
        self._budget = budget  # a few bytes can refer to the same list over and over
        self._inside: set[int] = set()
        self._rebuild = functools.cache(rebuild)

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, Call) and value.name not in (DICT, SET):
            return self._rebuild(value)
        return bytes(value) if isinstance(value, bytearray) else value

    def leaves(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        self._spend(1 + len(name) // 256)
        if id(value) in self._inside:
            raise FormatError(f"{name[:100]!a} contains itself")
        if len(self._inside) > MAX_DEPTH:
            raise FormatError(f"it is nested more than {MAX_DEPTH} levels deep")
        self._inside.add(id(value))
        yield from self._contents(self._rebuilt(value), name)
        self._inside.remove(id(value))

    def _contents(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if type(value) in _SCALARS or isinstance(value, StoredTensor | NoData):
            yield name, value
        elif isinstance(value, list | tuple):
            self._spend(len(value))
            items = tuple(map(self._rebuilt, value))
            if _SCALARS.issuperset(map(type, items)):
                yield name, items
            else:
                for number, item in enumerate(value):
                    yield from self.leaves(item, joined(name, str(number)))
        elif value.name == SET:
            yield name, tuple(sorted(self._text(item, repr) for item in value.items))
        elif not value.entries:
            yield name, NO_KEYS
        else:
            keys = [self._text(key, str) for key in value.entries[::2]]
            if len(set(keys)) < len(keys):  # such as 1 and "1"
                keys = [self._text(key, repr) for key in value.entries[::2]]
            for key, item in zip(keys, value.entries[1::2], strict=True):
                yield from self.leaves(item, joined(name, key))

    def _text(self, key: Any, write: Callable[[Any], str]) -> str:
        if isinstance(key, str):
            return write(key)
        parts = list(self.leaves(key, ""))
        if any(isinstance(part, StoredTensor | NoData) for _, part in parts):
            raise FormatError("it has tensors as keys or in a set, which gives them no name to be compared by")
        text = str(write(parts[0][1]) if len(parts) == 1 and not parts[0][0] else parts)
        self._spend(len(text) // 256)
        return text

    def _spend(self, values: int) -> None:
        self._budget -= values
        if self._budget < 0:
            raise FormatError("it repeats its parts so often that it would expand to far more than its size")
