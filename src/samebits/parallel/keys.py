"""Sets the global generators from a key alone, so that what they give does not depend on what they gave before."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
import struct
import sys
from typing import Any

import torch

from ..torch_private.generators import TWISTER_WORDS, set_twister

_SEEDS = struct.Struct("<Q16s4I")  # for devices, Python and NumPy
_WORDS = struct.Struct(f"<{TWISTER_WORDS}I")

have_been_keyed = False  # then a checkpoint's generators no longer decide what training draws


def key_bytes(size: int, *key: int | str) -> bytes:
    return hashlib.shake_256("/".join(map(str, ("samebits", *key))).encode()).digest(size)


def key_generators(*key: int | str) -> None:
    global have_been_keyed
    have_been_keyed = True
    material = key_bytes(_SEEDS.size + _WORDS.size, *key)
    for_torch, for_python, *for_numpy = _SEEDS.unpack_from(material)
    # On a CPU, manual_seed() keeps 32 bits, so two of 100,000 microbatches would probably draw the same numbers.
    set_twister(for_torch >> 1, _WORDS.unpack_from(material, _SEEDS.size))
    if (devices := _devices()) is not None:
        (getattr(devices, "manual_seed_all", None) or devices.manual_seed)(for_torch >> 1)
    random.seed(int.from_bytes(for_python, "little"))
    if (numpy_random := _numpy_random()) is not None:
        numpy_random.seed(for_numpy)


@functools.cache
def _devices() -> Any:
    kind = torch.accelerator.current_accelerator()
    return None if kind is None else torch.get_device_module(kind)


@functools.cache
def _numpy_random() -> Any:
    """Imported now, since the program's own import would seed it from entropy in mid-step."""
    with contextlib.suppress(ImportError):
        import numpy.random  # noqa: F401
    return sys.modules.get("numpy.random")
