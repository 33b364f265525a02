"""Fingerprint the parts of a tensor where they lie, and combine them into the value of the whole."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..model.errors import ShardError
from .definition import MASK, dtype_name, header
from .values import Fingerprint

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Shard:
    """What one box of a tensor adds to the fingerprint of the whole. Small, and fit to send to another rank."""

    dtype: str
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    keyed_sum: int


def fingerprint_shard(tensor: torch.Tensor, offsets: Sequence[int], whole_shape: Sequence[int]) -> Shard:
    """Fingerprint `tensor` as the box that starts at the indices `offsets` of a tensor of `whole_shape`."""
    import torch

    from .tensors import TensorQueue, is_plain

    if not (isinstance(tensor, torch.Tensor) and is_plain(tensor)):
        raise ShardError("a shard must be a dense tensor")
    shape, offsets, whole = tuple(tensor.shape), _indices(offsets, "offsets"), _indices(whole_shape, "whole_shape")
    if not len(shape) == len(offsets) == len(whole) or any(
        offset < 0 or offset + size > limit for size, offset, limit in zip(shape, offsets, whole, strict=True)
    ):
        raise ShardError(f"a shard of shape {list(shape)} at {list(offsets)} does not fit in {list(whole)}")
    queue = TensorQueue()
    queue.add_shard(tensor, offsets, whole)
    return Shard(dtype_name(tensor.dtype), whole, offsets, shape, queue.finish()[0])


def combine_shards(shards: Iterable[Shard]) -> Fingerprint:
    """The fingerprint of the whole tensor, from shards that cover it exactly once, in any order."""
    shards = list(shards)
    if not shards or not all(isinstance(shard, Shard) for shard in shards):
        raise ShardError("combine_shards takes what fingerprint_shard has returned for each shard")
    wholes = {(shard.dtype, shard.whole_shape) for shard in shards}
    if len(wholes) != 1:
        raise ShardError(f"the shards must be of one tensor, but are of {len(wholes)} dtypes or shapes")
    dtype, whole = wholes.pop()
    filled = [shard for shard in shards if math.prod(shard.shape)]
    if any(_overlap(first, second) for first, second in itertools.combinations(filled, 2)):
        raise ShardError("two shards overlap; pass each replicated shard once")
    if missing := math.prod(whole) - sum(math.prod(shard.shape) for shard in filled):
        raise ShardError(f"the shards leave out {missing} of the tensor's {math.prod(whole)} elements")
    return Fingerprint((header(dtype, whole) + sum(shard.keyed_sum for shard in shards)) & MASK)


def _indices(values: Sequence[int], what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ShardError(f"{what} must have a whole number for each dimension, not {values!r:.50}") from None


def _overlap(first: Shard, second: Shard) -> bool:
    dims = zip(first.offsets, first.shape, second.offsets, second.shape, strict=True)
    return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in dims)
