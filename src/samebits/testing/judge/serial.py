"""Keeps the judge's own arithmetic on small tensors to one thread. On a busy machine, parallel ops queue."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Iterator

import torch

from ... import torch_private

_FEW_ELEMENTS = 1 << 21
# torch.set_num_threads would also rebuild a pool of threads and empty oneDNN's cache.
_set_threads = getattr(ctypes.CDLL(torch_private.EXTENSION_PATH), "omp_set_num_threads", None)


@contextlib.contextmanager
def serially(values: Iterable[object]) -> Iterator[None]:
    if _set_threads is None or any(isinstance(v, torch.Tensor) and v.numel() > _FEW_ELEMENTS for v in values):
        yield
        return
    before = torch.get_num_threads()
    _set_threads(1)
    try:
        yield
    finally:
        _set_threads(before)
