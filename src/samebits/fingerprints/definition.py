"""The fingerprint's definition in plain Python; docs/reference/fingerprint.md explains it.

Users keep these values in files. Nothing here may ever change its result.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import struct
from collections.abc import Sequence
from typing import Any

MASK = 2**64 - 1
BLOCK_WORDS = 256
BLOCK_BYTES = 4 * BLOCK_WORDS
MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)


def mix(x: Any, bits: int) -> Any:
    """A permutation of the integers below 2**bits. Takes an int or an int64 tensor."""
    for multiplier in MULTIPLIERS:
        x = (x * multiplier + 1) & ((1 << bits) - 1)
        x = x ^ (x >> (bits // 2))
    return x


def word_key(word: Any) -> Any:
    """The key of a word's place in its block. No two are equal or opposite modulo 2**10."""
    return (mix(word, 22) << 10) | (mix(word, 8) << 1) | 1


def block_key(block: Any) -> Any:
    """The key of a block. All are 1 modulo 2**10, and the first 2**23 are distinct modulo 2**33."""
    return (mix(block, 31) << 33) | (mix(block + (block >> 23) * MULTIPLIERS[0], 23) << 10) | 1


WORD_KEYS: tuple[int, ...] = tuple(word_key(word) for word in range(BLOCK_WORDS))


def keyed_sum(data: bytes, position: int = 0) -> int:
    """What `data` adds to the fingerprint of a tensor in which it starts at byte `position`."""
    first_block, lead = divmod(position, BLOCK_BYTES)
    padded = bytes(lead) + data + bytes(-(lead + len(data)) % BLOCK_BYTES)
    blocks = enumerate(struct.iter_unpack(f"<{BLOCK_WORDS}I", padded), first_block)
    return int(sum(block_key(block) * sum(map(operator.mul, words, WORD_KEYS)) for block, words in blocks) & MASK)


def digest(tag: str, content: bytes = b"") -> int:
    """The fingerprint of anything that is not a tensor's data."""
    return int.from_bytes(hashlib.blake2b(tag.encode() + b"\0" + content, digest_size=8).digest(), "little")


def digest_of_parts(tag: str, parts: Sequence[int]) -> int:
    """The fingerprint of a container, from those of its parts."""
    return digest(tag, struct.pack(f"<{len(parts)}Q", *parts))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=4096)
def header(dtype: object, shape: tuple[int, ...]) -> int:
    """What the dtype and shape add to a tensor's fingerprint."""
    return digest("tensor", f"{dtype_name(dtype)}[{','.join(map(str, shape))}]".encode())
