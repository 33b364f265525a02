"""Stand-ins for torch's kernels of `index_put_` and `put_`. They lie below autograd, so backward passes reach them."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...intercept.imports import when_imported
from ...torch_private import hold_deterministic_algorithms, indexing, unobserved
from .native import write_in_order
from .openmp import Runtime, find_runtime
from .portable import is_in_range, is_valid_put, put_in_order

LARGE = 1 << 15  # elements; for fewer, torch's serial loop is done before the C kernel could be called


def install() -> None:
    if (runtime := find_runtime()) is None:  # nothing else would make torch's own kernels serial
        hold_deterministic_algorithms(strict=False, fill=False)
    else:
        kernels = _CpuKernels(runtime)
        indexing.replace_kernel(indexing.INDEX_PUT, "CPU", kernels.index_put)
        indexing.replace_kernel("put_", "CPU", kernels.put)
    if torch.backends.cuda.is_built():
        indexing.replace_kernel("put_", "CUDA", _put_on_gpu)
    when_imported(indexing.INDUCTOR_LOWERING, functools.partial(indexing.keep_from_inductor, "ordered-accumulation"))


class _CpuKernels:
    """Each is given torch's own kernel, and the dispatch keys to call it with."""

    def __init__(self, runtime: Runtime) -> None:
        self._set_threads, self._pool = runtime.set_threads, runtime.pool
        os.register_at_fork(after_in_child=self._leave_pool)

    def _leave_pool(self) -> None:
        self._pool = None  # OpenMP hangs in a forked child

    def index_put(
        self,
        original: Any,
        keys: Any,
        target: Tensor,
        indices: Sequence[Tensor | None],
        values: Tensor,
        accumulate: bool = False,
        unsafe: bool = False,
    ) -> Any:
        size, may_repeat = values.numel(), False
        if size > 1 or accumulate:  # else all write the same
            for index in indices:
                if index is not None and index.dtype is not torch.bool:
                    size, may_repeat = max(size, index.numel()), True
        if not may_repeat:
            return original(keys, target, indices, values, accumulate, unsafe)
        if size >= LARGE:
            with unobserved():
                if write_in_order(target, indices, values, accumulate, self._pool):
                    return target
        return self._serially(original, keys, target, indices, values, accumulate, unsafe)

    def put(
        self, original: Any, keys: Any, target: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
    ) -> Any:
        is_flat = index.is_contiguous() and source.is_contiguous()
        # Without accumulation, the last writer must be the same one whether or not deterministic mode is on.
        avoids_torch = not accumulate and (not is_flat or torch.are_deterministic_algorithms_enabled())
        if avoids_torch or index.numel() >= LARGE:
            with unobserved():
                if is_valid_put(target, index, source):
                    if target.is_contiguous() and (is_flat or avoids_torch):
                        flat = target.view(-1), [index.reshape(-1)], source.reshape(-1)
                        if write_in_order(*flat, accumulate, self._pool):
                            return target
                    if avoids_torch and is_in_range(target, index):
                        put_in_order(target, index, source, accumulate)
                        return target
        return self._serially(original, keys, target, index, source, accumulate)

    def _serially(self, original: Any, *arguments: Any) -> Any:
        threads = torch.get_num_threads()
        try:
            self._set_threads(1)
            return original(*arguments)
        finally:
            self._set_threads(threads)


def _put_on_gpu(
    original: Any, keys: Any, target: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Any:
    with unobserved():
        if is_valid_put(target, index, source):
            put_in_order(target, index, source, accumulate)
            return target
    return original(keys, target, index, source, accumulate)
