"""What samplers and streams remember from one epoch to the next: counters, and indices shuffled in place."""

from __future__ import annotations

import contextlib
import sys
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from ....torch_private import unobserved

_MAX_LENGTH, _MAX_DEPTH = 1 << 21, 4
_STOCK_MODULES = ("torch.utils.data.", "torchdata.stateful_dataloader.sampler")


class Memory:
    """Only what has changed since the loader was first seen is saved, so a resumed job keeps its own settings."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._owners = dict(pair for name, root in roots.items() for pair in _owners(name, root, _MAX_DEPTH))
        self._first = self.read(with_indices=True)
        self._first_keys = {f"{path}.{name}" for path, owner in self._owners.items() for name in vars(owner)}

    def read(self, with_indices: bool) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for path, owner in self._owners.items():
            is_dataset = path.startswith("dataset")  # its other numbers may describe caches and open files
            has_indices = not is_stock(owner) and (not is_dataset or isinstance(owner, IterableDataset))
            for name, value in vars(owner).items():
                if value is None or type(value) in (int, float):  # not flags, which may say that a cache is filled
                    if "epoch" in name or not is_dataset:
                        values[f"{path}.{name}"] = value
                elif with_indices and has_indices:
                    with contextlib.suppress(TypeError, OverflowError):
                        values[f"{path}.{name}"] = _packed(value)
        return values

    def changes(self, with_indices: bool) -> dict[str, Any]:
        return differences(self.read(with_indices), self._first)

    def recall(self, changes: Mapping[str, Any]) -> None:
        now = self.read(with_indices=True)
        self.write(differences({**self._first, **changes}, now))
        for key in now.keys() - self._first_keys - changes.keys():
            path, _, name = key.rpartition(".")
            if hasattr(type(self._owners[path]), name):  # back to the class's default
                del vars(self._owners[path])[name]

    def write(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            path, _, name = key.rpartition(".")
            if path in self._owners:
                vars(self._owners[path])[name] = _unpacked(value)

    def epoch(self) -> int | None:
        """That set_epoch gave."""
        epochs = (getattr(owner, "epoch", None) for owner in self._owners.values() if hasattr(owner, "set_epoch"))
        return next((epoch for epoch in epochs if type(epoch) is int), None)


def differences(values: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if others.get(key) != value}


def indices_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if isinstance(value, tuple)}


def samplers_in(sampler: object) -> list[object]:
    return [sampler, *(owner for _, owner in _owners("", sampler, _MAX_DEPTH))]


def is_stock(value: object) -> bool:
    return type(value).__module__.startswith(_STOCK_MODULES)


def _owners(path: str, owner: object, depth: int) -> Iterator[tuple[str, object]]:
    if depth and hasattr(owner, "__dict__"):
        yield path, owner
        for name, part in vars(owner).items():
            if isinstance(part, Dataset if isinstance(owner, Dataset) else Sampler) or name.endswith("sampler"):
                yield from _owners(f"{path}.{name}", part, depth - 1)


def _packed(value: Any) -> tuple[Any, ...]:
    """Raises TypeError for anything but integers in arrays, lists and dicts."""
    if type(value) is list and len(value) <= _MAX_LENGTH:
        if value and not isinstance(value[0], int) and hasattr(value[0], "__len__"):
            return "lists", [_packed(part) for part in value]
        return "list", array("q", value).tobytes()
    if type(value) is dict and len(value) <= _MAX_LENGTH and all(type(key) in (int, str) for key in value):
        return "dict", [(key, _packed(part)) for key, part in value.items()]
    if type(value) is torch.Tensor and value.dtype == torch.int64 and value.is_cpu and value.dim() == 1:
        with unobserved():
            return "tensor", _packed(value.tolist() if len(value) <= _MAX_LENGTH else None)
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    if is_array and value.dtype.kind in "iu" and value.ndim == 1 and value.size <= _MAX_LENGTH:
        return "array", value.dtype.str, value.tobytes()
    raise TypeError


def _unpacked(value: Any) -> Any:
    match value:
        case ("list", data):
            return array("q", data).tolist()
        case ("lists", parts):
            return [_unpacked(part) for part in parts]
        case ("dict", items):
            return {key: _unpacked(part) for key, part in items}
        case ("tensor", data):
            return torch.tensor(_unpacked(data), dtype=torch.int64, device="cpu")
        case ("array", dtype, data):
            return sys.modules["numpy"].frombuffer(data, dtype).copy()
    return value
