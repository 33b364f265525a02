"""A short cut for the state of training, which is mostly a long list of ordinary tensors in host memory."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from operator import add, attrgetter, le
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from . import native
from .definition import header

_TYPES = {Tensor, torch.nn.Parameter}
# Neither quantized nor complex, so none has a pending conjugation.
_DTYPES = {
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
}
_dtype, _shape, _nbytes, _is_cpu = map(attrgetter, ("dtype", "shape", "nbytes", "is_cpu"))


class Columns(NamedTuple):
    storages: list[UntypedStorage]
    addresses: list[int]
    sizes: list[int]  # in bytes
    dtypes: list[torch.dtype]
    shapes: list[torch.Size]


def ordinary_columns(values: Sequence[Any]) -> Columns | None:
    """None if any value needs more care. No loop runs in Python, and nothing is kept from call to call."""
    if native.KERNEL is None or not values or not _TYPES.issuperset(map(type, values)):
        return None
    try:
        if not all(map(_is_cpu, values)) or not _DTYPES.issuperset(dtypes := list(map(_dtype, values))):
            return None
        storages = list(map(Tensor.untyped_storage, values))
        starts = list(map(UntypedStorage.data_ptr, storages))
        addresses, sizes = list(map(Tensor.data_ptr, values)), list(map(_nbytes, values))
        fit = map(le, map(add, addresses, sizes), map(add, starts, map(UntypedStorage.nbytes, storages)))
        if not (all(starts) and all(fit) and all(map(Tensor.is_contiguous, values))) or any(map(Tensor.is_neg, values)):
            return None
        return Columns(storages, addresses, sizes, dtypes, list(map(_shape, values)))
    except RuntimeError:  # sparse, nested, or without storage
        return None


def ordinary_fingerprints(values: Sequence[Any]) -> list[int] | None:
    if (columns := ordinary_columns(values)) is None or native.KERNEL is None:
        return None
    spans = [0] * (3 * len(values))
    spans[0::3], spans[1::3] = columns.addresses, columns.sizes
    headers = array("Q", map(header, columns.dtypes, columns.shapes))
    return native.KERNEL.sum_spans(spans, torch.get_num_threads(), headers)
