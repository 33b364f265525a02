"""The keyed sum in ordinary torch operations: any device, no compiler, several times slower."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from .definition import BLOCK_BYTES, BLOCK_WORDS, WORD_KEYS, block_key

_CHUNK_BYTES = 512 * BLOCK_BYTES  # the int64 copy of one chunk stays in the cache


def keyed_sum(tensor: torch.Tensor, positions: Sequence[int] = (0,)) -> torch.Tensor:
    """The sum of a contiguous, non-empty tensor, as an int64 scalar on its device.

    The tensor is cut into equal runs, which start at the byte `positions` of the whole.
    """
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    if len(positions) == 1:
        for start in range(0, len(data), _CHUNK_BYTES):
            total += _sum_run(data[start : start + _CHUNK_BYTES], positions[0] + start)
        return total
    run = len(data) // len(positions)
    starts = torch.tensor(positions, dtype=torch.int64, device=data.device)
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        index = torch.arange(start, start + len(chunk), device=data.device)
        total += _sum_bytes(chunk, starts[index // run] + index % run)
    return total


def _sum_run(data: torch.Tensor, position: int) -> torch.Tensor:
    first_block, lead = divmod(position, BLOCK_BYTES)
    trail = -(lead + len(data)) % BLOCK_BYTES
    if lead or trail or data.storage_offset() % 4:
        data = torch.cat([data.new_zeros(lead), data, data.new_zeros(trail)])
    words = data.view(torch.int32).view(-1, BLOCK_WORDS).long().bitwise_and_(0xFFFFFFFF)
    block_sums = words.mul_(_word_keys(data.device)).sum(1)
    return block_sums.mul_(_block_keys(first_block, len(block_sums), data.device)).sum()


def _sum_bytes(data: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    keys = _word_keys(data.device)[positions // 4 % BLOCK_WORDS] * block_key(positions // BLOCK_BYTES)
    products: torch.Tensor = (data.long() << positions % 4 * 8) * keys
    return products.sum()


@functools.cache
def _word_keys(device: torch.device) -> torch.Tensor:
    return torch.tensor(WORD_KEYS, dtype=torch.int64, device=device)


@functools.lru_cache(maxsize=1024)
def _block_keys(first: int, count: int, device: torch.device) -> torch.Tensor:
    keys: torch.Tensor = block_key(torch.arange(first, first + count, device=device))
    return keys
