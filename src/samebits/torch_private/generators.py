"""The identity and the whole state of torch's generators."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch

TWISTER_WORDS = 624
# The seed, draws left, whether it is seeded, the next word, and the words. Checkpoints hold this, so it is stable.
_TWISTER = struct.Struct(f"<QiiQ{TWISTER_WORDS}Q")
_STATE_BYTES = 5056


def set_twister(seed: int, words: Sequence[int]) -> None:
    """The whole state of the CPU's global generator."""
    state = bytearray(_TWISTER.pack(seed, 1, 1, 0, *words).ljust(_STATE_BYTES, b"\0"))
    torch.default_generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


def generator_among(args: Any, kwargs: Any) -> torch.Generator | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def generator_address(generator: Any) -> int:
    """A mode is given a new Python object for the same generator."""
    address: int = generator._cdata
    return address
