"""A quick running digest of indices and batches, to see whether they repeat themselves."""

from __future__ import annotations

import itertools
import zlib
from array import array
from collections.abc import Mapping
from typing import Any

import torch

from ....torch_private import unobserved

_MAX_PARTS, _MAX_ELEMENTS, _MAX_DEPTH = 8, 32, 3


def digest(value: Any, running: int, depth: int = _MAX_DEPTH) -> int:
    """Of all of a list of indices, and of a sample of anything else."""
    if type(value) is list and value and type(value[0]) is int:
        try:
            return zlib.crc32(array("q", value), running)
        except (TypeError, OverflowError):
            pass
    if isinstance(value, Mapping | list | tuple):
        for part in itertools.islice(value.values() if isinstance(value, Mapping) else value, _MAX_PARTS * bool(depth)):
            running = digest(part, running, depth - 1)
        return running
    return zlib.crc32(repr(_sample(value)).encode(), running)


def _sample(value: Any) -> object:
    if isinstance(value, str | bytes):
        return value[: 8 * _MAX_ELEMENTS]
    if isinstance(value, int | float):
        return value
    if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested:
        with unobserved():
            return value.reshape(-1)[:: value.numel() // _MAX_ELEMENTS | 1].tolist()
    if type(value).__module__ == "numpy" and hasattr(value, "flat") and not value.dtype.hasobject:
        return value.flat[:: value.size // _MAX_ELEMENTS | 1].tolist()
    return None
