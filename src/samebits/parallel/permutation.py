"""A shuffle of which any one place can be looked up without making the rest."""

from __future__ import annotations

import struct

from .keys import key_bytes

_ROUNDS = struct.Struct("<6Q")
_FEWEST_BITS = 8  # a smaller network reaches too few orders
_MASK = 2**64 - 1


class Permutation:
    """A Feistel network on the next power of two, applied again until the result is in range."""

    def __init__(self, size: int, *key: int | str) -> None:
        self._size, self._bits = size, max((size - 1).bit_length(), _FEWEST_BITS)
        self._keys = _ROUNDS.unpack(key_bytes(_ROUNDS.size, *key))

    def __getitem__(self, place: int) -> int:
        while (place := self._scramble(place)) >= self._size:
            pass
        return place

    def _scramble(self, value: int) -> int:
        low_bits = self._bits // 2
        high_bits = self._bits - low_bits
        for key in self._keys:
            high, low = divmod(value, 1 << low_bits)
            mixed = (low ^ key) * 0x9E3779B97F4A7C15 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
            value = low << high_bits | high ^ mixed >> (64 - high_bits)
        return value
