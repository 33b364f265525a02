"""The OpenMP runtime that torch runs on. Its thread count belongs to the calling thread, so changing it is safe."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...torch_private import EXTENSION_PATH


@dataclass(frozen=True)
class Runtime:
    set_threads: Callable[[int], object]
    pool: int | None  # the address of GOMP_parallel


def find_runtime() -> Runtime | None:
    """A preloaded runtime displaces the one that torch links to, so try which of them torch obeys."""
    threads = torch.get_num_threads()
    for library in (ctypes.PyDLL(None), ctypes.PyDLL(EXTENSION_PATH)):
        if hasattr(library, "omp_set_num_threads"):
            before = library.omp_get_max_threads()
            library.omp_set_num_threads(threads + 1)
            is_obeyed = torch.get_num_threads() == threads + 1
            library.omp_set_num_threads(before)
            if is_obeyed:
                pool = ctypes.cast(getattr(library, "GOMP_parallel", None) or 0, ctypes.c_void_p)
                return Runtime(library.omp_set_num_threads, pool.value)
    return None
