"""The distinct tensors of a snapshot, in columns. The training thread waits for this, so most take no Python loop."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch

from ...fingerprints.quick import ordinary_columns
from ...fingerprints.tensors import has_data, is_ordinary
from ...model.errors import CheckpointError
from ..reading.tensors import ITEM_SIZES
from ..shards import Local, local_of
from .image import Form

_DTYPES = frozenset(getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name))
_AT_ONCE = 256  # an unusual tensor slows only so many others


class Sources:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.numbers: dict[str, int] = {}  # tied weights have one
        self.keys: list[str] = []
        self.live: list[torch.Tensor] = []
        self.addresses: list[int] = []
        self.forms: list[Form] = []
        self.unusual: dict[int, tuple[Local, bool]] = {}  # those taken singly, and whether each `is_ordinary`
        self._storages: list[torch.UntypedStorage] = []  # `tensor.data = other` must not free what is still to be read
        self._seen: dict[object, int] = {}
        keys, values = list(tensors), list(tensors.values())
        for start in range(0, len(keys), _AT_ONCE):
            some = keys[start : start + _AT_ONCE], values[start : start + _AT_ONCE]
            if not self._add_all(*some):
                for key, tensor in zip(*some, strict=True):
                    self._add(key, tensor)

    def _add_all(self, keys: Sequence[str], tensors: Sequence[torch.Tensor]) -> bool:
        if (columns := ordinary_columns(tensors)) is None:
            return False
        first = len(self.keys)
        views = dict(zip(zip(columns.addresses, columns.dtypes, columns.shapes, strict=True), itertools.count(first)))
        if len(views) < len(keys) or not self._seen.keys().isdisjoint(views):
            return False
        self._seen.update(views.items())
        self.numbers.update(zip(keys, itertools.count(first)))
        self.keys += keys
        self.live += tensors
        self.addresses += columns.addresses
        self.forms += zip(columns.dtypes, columns.shapes, columns.sizes, strict=True)
        self._storages += columns.storages
        return True

    def _add(self, key: str, tensor: torch.Tensor) -> None:
        source = local_of(tensor)
        local = source.tensor
        if not ((is_simple := is_ordinary(local)) or has_data(local)) or local.dtype not in _DTYPES:
            raise CheckpointError(f"cannot save {key}: it is a {local.dtype} tensor without data on {local.device}")
        address = local.data_ptr()
        view: tuple[object, ...] = address, local.dtype, local.shape
        if not is_simple or source.placements:
            view += is_simple or (local.stride(), local.is_conj(), local.is_neg()), source[1:]
        number = self.numbers[key] = self._seen.setdefault(view, len(self.keys))
        if number == len(self.keys):
            self.unusual[number] = source, is_simple
            self.keys.append(key)
            self.live.append(tensor)
            self.addresses.append(address)
            self.forms.append((local.dtype, local.shape, local.nbytes))
