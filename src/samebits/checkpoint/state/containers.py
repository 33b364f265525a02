"""The user's dicts and lists.

The program may know something in one by another name too. So what it has only ever changed in place is refilled in
place, and what it has replaced is replaced.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ...fingerprints.definition import dtype_name
from ...fingerprints.values import MAX_DEPTH
from .parts import Origin, Part, Stored, form, key_changes, refuse

_Path = tuple[Any, ...]
_BRANCHES = (dict, list, tuple)


class ContainerPart(Part):
    def __init__(self, name: str, container: dict[Any, Any] | list[Any]) -> None:
        self.weight: torch.Tensor | None = None  # tells the mesh, if there is one
        self._name, self._container = name, container
        mutable = {path: value for path, value in _walk(container) if _is_mutable(value)}
        self._originals = {path: _reference(value) for path, value in mutable.items()}
        self._forms = {path: _form_of(value) for path, value in mutable.items()}
        self._first_keys = list(map(repr, container)) if isinstance(container, dict) else []
        self._kept: dict[_Path, Any] = {}  # what is to be refilled, between `fit` and `load`
        self.saved_history: tuple[list[str], dict[str, str]] = [], {}

    def history(self) -> tuple[list[str], dict[str, str]]:
        """The keys that it began with, and the form that each thing had which has been replaced since."""
        kept = {path: _form_of(value) for path, value in _walk(self._container) if self._original(path) is value}
        return self._first_keys, {repr(path): was for path, was in self._forms.items() if kept.get(path) != was}

    def capture(self) -> Any:
        return self._container

    def fit(self, saved: Any, origin: Origin) -> None:
        first_keys, replaced = self.saved_history
        if isinstance(saved, dict) != isinstance(self._container, dict):
            refuse([f"{self._name} is a {type(saved).__name__} in the checkpoint"])
        changes = []
        if isinstance(self._container, dict):
            removed = set(first_keys).difference(map(repr, saved))
            needed = [key for key in self._container if repr(key) not in removed]
            changes += key_changes(f"{self._name}.", [key for key in needed if key in saved], needed)
        live = dict(_walk(self._container))
        self._kept = {path: self._to_refill(path, value) for path, value in live.items()}
        for path, stored in _walk(saved):
            if not isinstance(stored, Stored):
                continue
            kept, was, now = self._kept.get(path), replaced.get(repr(path)), self._forms.get(path)
            if not isinstance(kept, torch.Tensor) or not kept.numel():
                if was and now and was != now:
                    changes.append(f"{stored.item.key} began as {was} in the checkpoint but as {now} here")
                like = live.get(path)
                stored.allocate(like if isinstance(like, torch.Tensor) else self._on_mesh(stored))
            elif stored.has_form_of(kept):
                stored.go_into(kept)
            else:
                changes.append(stored.change_from(kept))
        refuse(changes)

    def load(self, saved: Any, origin: Origin) -> None:
        self._refilled((), saved)
        self._kept = {}

    def _on_mesh(self, stored: Stored) -> torch.Tensor | None:
        return self.weight if stored.item.placements else None

    def _original(self, path: _Path) -> Any:
        return self._originals[path]() if path in self._originals else None

    def _to_refill(self, path: _Path, live: Any) -> Any:
        if isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf:  # an optimizer may hold it
            return live
        return None if repr(path) in self.saved_history[1] else self._original(path)

    def _refilled(self, path: _Path, saved: Any) -> Any:
        kept: Any = self._kept.get(path)
        if isinstance(saved, dict):
            for key, value in saved.items():
                saved[key] = self._refilled((*path, key), value)
        elif isinstance(saved, list | tuple):
            items = [self._refilled((*path, number), value) for number, value in enumerate(saved)]
            saved = getattr(saved, "_make", type(saved))(items)
        if kept is saved or not _is_mutable(kept) or _form_of(kept) != _form_of(saved):
            return saved
        if isinstance(kept, torch.Tensor):
            kept.copy_(saved)
        elif hasattr(kept, "__array_interface__"):
            kept[...] = saved
        else:
            kept.clear()
            (kept.update if isinstance(kept, dict | set) else kept.extend)(saved)
        return kept


class Histories(Part):
    """Of all containers, which need it before they are fitted."""

    def __init__(self, containers: Mapping[str, ContainerPart]) -> None:
        self._containers = containers

    def capture(self) -> Any:
        return {name: container.history() for name, container in self._containers.items()}

    def fit(self, saved: Any, origin: Origin) -> None:
        for name, container in self._containers.items():
            container.saved_history = saved.get(name, ([], {}))


def _walk(value: Any, path: _Path = (), around: tuple[int, ...] = ()) -> Iterator[tuple[_Path, Any]]:
    yield path, value
    if isinstance(value, _BRANCHES) and id(value) not in around and len(path) < MAX_DEPTH:
        items: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            if not isinstance(item, float | int | str):
                yield from _walk(item, (*path, key), (*around, id(value)))


def _is_mutable(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is not torch.strided or 0 not in value.stride()
    if hasattr(value, "__array_interface__"):
        return bool(getattr(getattr(value, "flags", None), "writeable", False))
    return isinstance(value, dict | list | set | collections.deque)


def _reference(value: Any) -> Callable[[], Any]:
    return (lambda: value) if isinstance(value, dict | list) else weakref.ref(value)


def _form_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return form(dtype_name(value.dtype), value.shape)
    if hasattr(value, "__array_interface__"):
        return f"NumPy's {form(value.dtype, value.shape)}"
    return "a dict" if isinstance(value, dict) else f"a {type(value).__name__}"
