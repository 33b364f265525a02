"""`put_` out of ops that have an order on any device. Torch's deterministic mode refuses most forms of it."""

from __future__ import annotations

import torch
from torch import Tensor

from .native import share_memory


def is_valid_put(target: Tensor, index: Tensor, source: Tensor) -> bool:
    """On a GPU the range of the indices is left to the device, as torch leaves it."""
    return (
        index.dtype == torch.int64
        and source.dtype == target.dtype
        and target.device == index.device == source.device
        and index.numel() == source.numel() > 0
        and target.numel() > 0
        and all(stride or size == 1 for size, stride in zip(target.shape, target.stride(), strict=True))
        and not share_memory(target, index)
        and not share_memory(target, source)
    )


def is_in_range(target: Tensor, index: Tensor) -> bool:
    least, most = torch.aminmax(index)
    return -target.numel() <= int(least) and int(most) < target.numel()


def put_in_order(target: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> None:
    flat, index, source = target.contiguous().view(-1), index.reshape(-1), source.reshape(-1)
    if not accumulate:  # every writer of a place is given the last one's value, so their order does not matter
        places, order = index.remainder(len(flat)).sort(stable=True)
        index, source = index[order], source[order[torch.searchsorted(places, places, right=True) - 1]]
    flat.index_put_((index,), source, accumulate)  # on a GPU, that sorts the indices and adds without atomics
    if not target.is_contiguous():
        target.copy_(flat.view(target.shape))
