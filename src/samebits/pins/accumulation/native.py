"""Hands indexed writes to ordered.c, where that gives what torch's serial loop would."""

from __future__ import annotations

import ctypes
import math
import os
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ADDED = (torch.float32, torch.float64)
_STORED = (*_ADDED, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)


def _load() -> Any:
    if os.environ.get("SAMEBITS_PORTABLE") == "1":
        return None
    try:
        write = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libordered.so")).samebits_write_in_order
    except OSError:
        return None
    write.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return write


WRITE = _load()


def write_in_order(
    target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, pool: int | None
) -> bool:
    """Do `index_put_`, or else write nothing and return False. Whatever is wrong is left for torch to say."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    is_one_block = bool(dims) and dims[-1] - dims[0] + 1 == len(dims) and len(indices) <= target.dim()
    if WRITE is None or not is_one_block or not _are_plain(target, given, values, accumulate):
        return False
    before, sizes, after = target.shape[: dims[0]], target.shape[dims[0] : dims[-1] + 1], target.shape[dims[-1] + 1 :]
    try:
        given = list(torch.broadcast_tensors(*given))
        values = values.expand(*before, *given[0].shape, *after)
    except RuntimeError:
        return False
    # Torch walks several dimensions of indices in the order in which the values lie in memory.
    is_in_order = given[0].numel() in given[0].shape or values.is_contiguous() or not any(values.stride())
    if not is_in_order or not values.numel():
        return False
    given = [index.long().contiguous() for index in given]
    values = values.reshape(math.prod(before), -1, math.prod(after))
    outer, count, width = values.shape
    addresses, bounds = array("Q", [index.data_ptr() for index in given]), array("Q", sizes)
    pointers = target.data_ptr(), values.data_ptr(), addresses.buffer_info()[0], bounds.buffer_info()[0]
    writes = array("Q", [*pointers, len(dims), count, outer, width, *values.stride(), target.itemsize, accumulate])
    return bool(WRITE(writes.buffer_info()[0], torch.get_num_threads(), pool))


def _are_plain(target: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> bool:
    return (
        target.dtype == values.dtype
        and target.dtype in (_ADDED if accumulate else _STORED)
        and target.is_contiguous()
        and target.numel() > 0
        and all(index.dtype in (torch.int64, torch.int32) for index in indices)
        and all(tensor.is_cpu and not share_memory(target, tensor) for tensor in (values, *indices))
    )


def share_memory(first: Tensor, second: Tensor) -> bool:
    ours, theirs = first.untyped_storage(), second.untyped_storage()
    return -theirs.nbytes() < theirs.data_ptr() - ours.data_ptr() < ours.nbytes()
