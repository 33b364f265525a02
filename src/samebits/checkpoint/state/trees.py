"""Nested state as DCP's flat keys, and back. The structure keeps what those keys lose, such as a key's type."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import torch_private
from ...fingerprints.tensors import is_plain
from ...fingerprints.values import MAX_DEPTH
from ...model.errors import CheckpointError
from .values import dump

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


@dataclass(frozen=True)
class Dumped:
    """A value that could change, and so has been serialised at once."""

    data: bytes


@dataclass
class Leaves:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, key: str, value: Any) -> None:
        if type(value) in _ORDINARY and value.layout is torch.strided and not (value.is_quantized or value.is_nested):
            self.tensors[key] = value  # what `is_dense` would say, without its calls
        elif type(value) in _IMMUTABLE:
            self.values[key] = value
        elif isinstance(value, torch.Tensor) and is_dense(value):
            self.tensors[key] = value
        elif type(value) in (list, tuple) and _IMMUTABLE.issuperset(map(type, value)):
            self.values[key] = value[:]
        else:
            self.values[key] = Dumped(dump(key, value))


def is_dense(tensor: torch.Tensor) -> bool:
    return is_plain(torch_private.local_part(tensor) if type(tensor) not in _ORDINARY else tensor)


def flatten(roots: Mapping[str, Any]) -> tuple[Leaves, dict[str, Any]]:
    """Also the structure: the same containers, with None for each leaf."""
    leaves = Leaves()
    return leaves, _Walk(leaves.add).roots(roots)


def rebuild(structure: Mapping[str, Any], leaf: Callable[[str], Any], only: Container[str]) -> dict[str, Any]:
    """The trees of those roots, with what `leaf` gives for each key."""
    keys = _Walk(lambda key, _: key, is_structure=True).roots(structure)
    return {name: map_leaves(tree, leaf) for name, tree in keys.items() if name in only}


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Of a tree that `rebuild` has made, in place."""
    if not isinstance(tree, dict | list):
        return change(tree)
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        tree[key] = map_leaves(value, change)
    return tree


def leaves_by_path(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    if not isinstance(tree, Mapping | list):
        return {path: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {inner: leaf for key, value in items for inner, leaf in leaves_by_path(value, (*path, key)).items()}


def paths_of(structure: Mapping[str, Any]) -> dict[str, tuple[str | int, ...]]:
    """For each key, the way to it as DCP gives it: only the index of a list stays a number."""
    paths: dict[str, tuple[str | int, ...]] = {}

    def follow(tree: Any, path: tuple[str | int, ...]) -> None:
        if isinstance(tree, str):
            paths[tree] = path
        else:
            for step, inner in (
                zip(map(str, tree), tree.values(), strict=True) if isinstance(tree, dict) else enumerate(tree)
            ):
                follow(inner, (*path, step))

    follow(rebuild(structure, str, only=structure), ())
    return paths


class _Walk:
    def __init__(self, visit: Callable[[str, Any], Any], is_structure: bool = False) -> None:
        self._visit, self._is_structure = visit, is_structure
        self._taken: set[str] = set()

    def roots(self, roots: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._walk(name, tree, 0) for name, tree in roots.items()}

    def _walk(self, key: str, value: Any, depth: int) -> Any:
        if type(value) not in _ORDINARY:
            if depth > MAX_DEPTH:
                raise CheckpointError(f"{key[:100]} contains itself, or is nested more than {MAX_DEPTH} deep")
            if type(value) is dict or isinstance(value, Mapping):
                alike = {} if type(value) is dict else _empty_like(value)
                for name, item in value.items():
                    alike[name] = self._walk(f"{key}.{name!s}", item, depth + 1)
                return alike
            if isinstance(value, list) and (self._is_structure or _has_parts(value, depth)):
                return [self._walk(f"{key}.{number}", item, depth + 1) for number, item in enumerate(value)]
        while key in self._taken:  # as in {"a.b": 1, "a": {"b": 2}}
            key += "'"
        self._taken.add(key)
        return self._visit(key, value)


def _has_parts(items: list[Any], depth: int) -> bool:
    """DCP stores a list as one value unless it holds a tensor or a mapping."""
    if _IMMUTABLE.issuperset(map(type, items)):
        return False
    return depth > MAX_DEPTH or any(
        isinstance(item, torch.Tensor | Mapping) or (isinstance(item, list) and _has_parts(item, depth + 1))
        for item in items
    )


def _empty_like(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    kind: Any = type(mapping)
    if isinstance(mapping, collections.defaultdict):
        return collections.defaultdict(mapping.default_factory)
    return kind() if kind in (collections.OrderedDict, collections.Counter) else {}
