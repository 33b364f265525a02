"""The C kernel, through ctypes."""

from __future__ import annotations

import ctypes
import os
from array import array
from collections.abc import Callable, Sequence

_MAX_DIMS = 64


class Kernel:
    """The loaded library. Addresses are plain integers; the caller keeps their memory alive."""

    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        pointer, size = ctypes.c_void_p, ctypes.c_uint64
        library.samebits_isa.restype = ctypes.c_char_p
        library.samebits_sum_spans.argtypes = (pointer, size, pointer, size, pointer)
        library.samebits_sum_spans.restype = None
        library.samebits_copy_spans.argtypes = (pointer, size, pointer, pointer, pointer, size, pointer)
        library.samebits_copy_spans.restype = None
        library.samebits_sum_threaded.argtypes = (pointer, size, size, pointer)
        library.samebits_sum_threaded.restype = size
        library.samebits_sum_strided.argtypes = (pointer, pointer)
        library.samebits_sum_strided.restype = size
        # For small tensors. It keeps the interpreter lock, whose release would cost more than the sum.
        short_sum = ctypes.PyDLL(path).samebits_sum
        short_sum.argtypes, short_sum.restype = (pointer, pointer), size
        self.short_sum: Callable[[int, int], int] = short_sum
        self._pool: int | None = None
        self._forked = False
        os.register_at_fork(after_in_child=self._leave_pool)

    def borrow_pool(self, library_path: str) -> None:
        """Run on the OpenMP threads of a loaded library, if it has them.

        Those threads spin between its operations, so threads of our own would have to share their cores.
        """
        if self._pool is None and not self._forked:
            parallel = getattr(ctypes.CDLL(library_path), "GOMP_parallel", None)
            self._pool = ctypes.cast(parallel, ctypes.c_void_p).value if parallel else 0

    def _leave_pool(self) -> None:
        """OpenMP hangs in a forked child."""
        self._pool, self._forked = None, True

    def long_sum(self, address: int, size: int, threads: int) -> int:
        return int(self._library.samebits_sum_threaded(address, size, threads, self._pool))

    @property
    def isa(self) -> str:
        return str(self._library.samebits_isa().decode())

    def select_isa(self, name: str) -> bool:
        """Use another instruction set, if the processor has it."""
        return bool(self._library.samebits_select_isa(name.encode()))

    def sum_spans(self, spans: Sequence[int], threads: int, addends: array[int] | None = None) -> list[int]:
        """The keyed sum of each span, plus its addend. `spans` is flat: address, size in bytes, position, and so on."""
        table = array("Q", spans)
        sums = array("Q", addends or bytes(8 * (len(table) // 3)))
        self._library.samebits_sum_spans(table.buffer_info()[0], len(sums), sums.buffer_info()[0], threads, self._pool)
        return sums.tolist()

    def copy_spans(
        self, spans: array[int], targets: array[int], sums: array[int], progress: array[int], threads: int
    ) -> None:
        """Copy each span to its target, and add its keyed sum to `sums`.

        `progress` begins as two zeros. Calls that are given the same one share the work, and each waits for all of it.
        """
        table, results, *rest = (part.buffer_info()[0] for part in (spans, sums, targets, progress))
        self._library.samebits_copy_spans(table, len(sums), results, *rest, threads, self._pool)

    def sum_strided(self, address: int, layout: array[int]) -> int:
        """The keyed sum of a non-empty strided array, in logical order."""
        return int(self._library.samebits_sum_strided(address, layout.buffer_info()[0]))


def strided_layout(item_size: int, shape: Sequence[int], byte_strides: Sequence[int]) -> array[int]:
    """An array's layout as `sum_strided` takes it, with neighbouring dimensions merged where they can be."""
    dims = [1, item_size]
    for size, stride in zip(shape, byte_strides, strict=True):
        if size == 1:
            continue
        if dims[-1] == size * stride or dims[-2] == 1:
            dims[-2:] = dims[-2] * size, stride
        else:
            dims += size, stride
    assert len(dims) <= 2 * _MAX_DIMS  # that many sizes above 1 would overflow the element count
    return array("q", [item_size, len(dims) // 2, *dims])


def _load() -> Kernel | None:
    if os.environ.get("SAMEBITS_PORTABLE") == "1":
        return None
    try:
        return Kernel(os.path.join(os.path.dirname(__file__), "libkernel.so"))
    except OSError:
        return None


KERNEL = _load()
