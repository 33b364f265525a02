"""The global generators of torch, NumPy and Python."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import torch

from .values import bits


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def states() -> dict[str, object]:
    """By the cause that a draw from each would be."""
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    found: dict[str, object] = {"rng-torch": bits([torch.get_rng_state(), on_gpu]), "rng-python": random.getstate()}
    if "numpy" in sys.modules:
        found["rng-numpy"] = bits(sys.modules["numpy"].random.get_state())
    return found


@contextlib.contextmanager
def put_back() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
