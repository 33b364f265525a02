"""Tells from two fingerprints alone whether the tensors differ in a single bit, and in which.

A flip adds a power of two, times the odd keys of its place, to the keyed sum. So the difference gives both away.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from ...fingerprints.definition import BLOCK_WORDS, MASK, WORD_KEYS, block_key

_MOST_WORDS = 1 << 28  # the search takes a few seconds there


@dataclass(frozen=True)
class Flip:
    element: int  # in row-major order
    bit: int  # 0 is the least significant


def single_flip(first: int, second: int, dtype: str, shape: tuple[int, ...]) -> Flip | None:
    width = re.search(r"\d+", dtype)
    element_bits = int(width[0]) if width else 8
    words = -(-math.prod(shape) * element_bits // 32)
    difference = (first - second) & MASK
    bit = (difference & -difference).bit_length() - 1
    if not 0 <= bit < 32 or words > _MOST_WORDS:
        return None
    modulus = 1 << (64 - bit)
    places = {sign * key % modulus: word for word, key in enumerate(WORD_KEYS) for sign in (1, -1)}
    for block in range(-(-words // BLOCK_WORDS)):
        word = places.get((difference >> bit) * pow(block_key(block), -1, modulus) % modulus)
        if word is not None and block * BLOCK_WORDS + word < words:
            return Flip(*divmod((block * BLOCK_WORDS + word) * 32 + bit, element_bits))
    return None
