"""Plain values, which can be kept in a file and given to another process, and the folder that keeps them."""

from __future__ import annotations

import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any

import torch

from ... import torch_private
from ...fingerprints.tensors import has_data, is_plain
from ...fingerprints.values import Batch

SEQUENCES = (list, tuple, deque)
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_ITEMS = 200_000
_MAX_BYTES = 256 << 20  # a larger variable is taken for a dataset
_MAX_DEPTH = 8


def is_plain_value(value: object, owned: Collection[int]) -> bool:
    """Numbers, arrays, and tensors that share no memory with the `owned`, alone or in containers."""
    numpy = sys.modules.get("numpy")
    waiting, items, size = [(value, 0)], 0, 0
    while waiting:
        item, depth = waiting.pop()
        if type(item) in weakref.ProxyTypes:
            return False
        if isinstance(item, torch.Tensor):
            if not is_plain(item) or not has_data(item) or address_of(item) in owned or is_weight(item):
                return False
            size += item.nbytes
        elif isinstance(item, (*SEQUENCES, set, frozenset, dict)):
            items += len(item)
            if items > _MAX_ITEMS or depth > _MAX_DEPTH:
                return False
            waiting += ((part, depth + 1) for part in ([*item, *item.values()] if isinstance(item, dict) else item))
        elif numpy is not None and (type(item) is numpy.ndarray or isinstance(item, numpy.generic)):
            array: Any = item
            size += _MAX_BYTES + 1 if array.dtype.hasobject else array.nbytes
        elif not isinstance(item, _SCALARS):
            return False
    return size <= _MAX_BYTES


def is_weight(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.requires_grad and value.is_leaf


def address_of(tensor: torch.Tensor) -> int:
    """Of its memory, or else of itself."""
    local = torch_private.local_part(tensor)
    return local.untyped_storage().data_ptr() if is_plain(local) and has_data(local) and local.numel() else id(tensor)


def fingerprint_of(value: object) -> int:
    batch = Batch(observing=True)
    batch.add(_mapped(value, lambda tensor: tensor, list))
    return batch.finish()[0]


def _mapped(value: Any, convert: Any, for_deque: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {key: _mapped(item, convert, for_deque) for key, item in value.items()}
    if not isinstance(value, SEQUENCES):
        return value
    items = [_mapped(item, convert, for_deque) for item in value]
    if isinstance(value, deque):
        return deque(items, value.maxlen) if for_deque is deque else items
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items) if isinstance(value, tuple) else items


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """Else a view would bring its whole base along."""
    copy: torch.Tensor = torch_private.local_part(tensor).detach().clone()
    return copy


class Shelf:
    """Only the probe writes here, so what it unpickles is its own."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def keep(self, name: object, value: object) -> None:
        os.makedirs(self._folder, exist_ok=True)
        try:
            data = pickle.dumps(value)
        except Exception:  # a class of the user's that cannot be pickled; then it cannot be put back
            return
        with open(self._path(name), "wb") as file:
            file.write(data)

    def keep_value(self, value: object) -> int:
        """Under its fingerprint, which is returned."""
        fingerprint = fingerprint_of(value)
        if not self.has(fingerprint):
            self.keep(fingerprint, _mapped(value, _detached, deque))
        return fingerprint

    def has(self, name: object) -> bool:
        return os.path.exists(self._path(name))

    def take(self, name: object) -> Any:
        with open(self._path(name), "rb") as file:
            return pickle.load(file)

    def _path(self, name: object) -> str:
        return os.path.join(self._folder, str(name).encode().hex())
