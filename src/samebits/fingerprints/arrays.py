"""NumPy arrays. They need no torch, and match the tensors of the same dtype and shape."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from ..model.errors import SamebitsWarning, UnsupportedValueError
from . import native
from .definition import MASK, header, keyed_sum


def fingerprint_array(array: Any) -> int:
    """The fingerprint of an array that holds no Python objects."""
    dtype = array.dtype
    if dtype.char in "gG":
        raise UnsupportedValueError(f"cannot fingerprint an array of {dtype}: its padding bytes are arbitrary")
    if dtype.byteorder == ">":
        array = array.byteswap().view(dtype.newbyteorder("<"))
    return (header(dtype.name, array.shape) + _keyed_sum(array)) & MASK


def _keyed_sum(array: Any) -> int:
    if array.nbytes == 0:
        return 0
    kernel = native.KERNEL
    if kernel is None:
        return _portable_sum(array)
    if not array.flags.c_contiguous and array.itemsize <= 16:
        return kernel.sum_strided(array.ctypes.data, native.strided_layout(array.itemsize, array.shape, array.strides))
    array = array if array.flags.c_contiguous else array.copy()
    return kernel.long_sum(array.ctypes.data, array.nbytes, min(os.cpu_count() or 1, 8))


def _portable_sum(array: Any) -> int:
    torch = sys.modules.get("torch")
    if torch is not None:
        from .sums import WHOLE, finish_sums, start_sums

        return finish_sums(start_sums([(torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8), WHOLE)]))[0]
    message = "samebits fingerprints arrays in slower plain Python: its C kernel is not built."
    warnings.warn(message, SamebitsWarning, stacklevel=2)
    return keyed_sum(array.tobytes())
