"""The keyed sum on a GPU: one launch for a whole list of tensors, and nothing waits for it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .definition import BLOCK_BYTES

_TILE_BLOCKS = 16
_COLUMNS = 5  # first tile, address, size, position, slot


@triton.jit
def _mix(x: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    x = (x * 0x9E3779B1 + 1) & ((1 << bits) - 1)
    x = x ^ (x >> (bits // 2))
    x = (x * 0x85EBCA6B + 1) & ((1 << bits) - 1)
    x = x ^ (x >> (bits // 2))
    x = (x * 0xC2B2AE35 + 1) & ((1 << bits) - 1)
    return x ^ (x >> (bits // 2))


@triton.jit(do_not_specialize=["span_count"])
def sum_tiles(
    spans: tl.tensor,
    span_count: tl.tensor,
    sums: tl.tensor,
    whole_words: tl.constexpr,
    tile_blocks: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Each program adds one tile of blocks to the slot of the span that the tile belongs to."""
    tile = tl.program_id(0)
    low = tile * 0
    high = low + span_count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(spans + middle * columns) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    span = spans + low.to(tl.int64) * columns
    address, size, position = tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)

    block = position // 1024 + (tile - tl.load(span)) * tile_blocks + tl.arange(0, tile_blocks)
    word = tl.arange(0, 256)
    offset = block[:, None] * 1024 + word[None, :] * 4 - position
    if whole_words:
        inside = (offset >= 0) & (offset < size)
        words = tl.load(address.to(tl.pointer_type(tl.uint32)) + (offset >> 2), mask=inside, other=0).to(tl.uint64)
    else:
        words = tl.zeros((tile_blocks, 256), tl.uint64)
        for byte in tl.static_range(4):
            inside = (offset + byte >= 0) & (offset + byte < size)
            value = tl.load(address.to(tl.pointer_type(tl.uint8)) + offset + byte, mask=inside, other=0)
            words += value.to(tl.uint64) << (8 * byte)

    place, number = word.to(tl.uint32), block.to(tl.uint64)
    word_keys = ((_mix(place, 22) << 10) | (_mix(place, 8) << 1) | 1).to(tl.uint64)
    block_keys = (_mix(number, 31) << 33) | (_mix(number + (number >> 23) * 0x9E3779B1, 23) << 10) | 1
    total = tl.sum(tl.sum(words * word_keys[None, :], axis=1) * block_keys, axis=0)
    tl.atomic_add(sums + tl.load(span + 4), total.to(tl.int64), sem="relaxed")


def keyed_sums(pieces: Sequence[tuple[torch.Tensor, Sequence[int]]]) -> torch.Tensor:
    """The sums of contiguous, non-empty tensors of one device, each with the positions of its runs."""
    device = pieces[0][0].device
    sums = torch.zeros(len(pieces), dtype=torch.int64, device=device)
    tables: dict[bool, list[int]] = {True: [], False: []}
    tiles = {True: 0, False: 0}
    for slot, (tensor, positions) in enumerate(pieces):
        address, size = tensor.data_ptr(), tensor.nbytes // len(positions)
        for position in positions:
            whole_words = (address | size | position) % 4 == 0
            tables[whole_words] += tiles[whole_words], address, size, position, slot
            tiles[whole_words] += triton.cdiv(position % BLOCK_BYTES + size, _TILE_BLOCKS * BLOCK_BYTES)
            address += size
    for whole_words, table in tables.items():
        if table:
            # From pinned memory the upload is queued on the stream instead of blocking the host.
            spans = torch.tensor(table, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
            spans = spans.to(device, non_blocking=True)
            with torch.cuda.device(device if device.type == "cuda" else -1):
                grid = (tiles[whole_words],)
                sum_tiles[grid](spans, len(table) // _COLUMNS, sums, whole_words, _TILE_BLOCKS, _COLUMNS)
    return sums
