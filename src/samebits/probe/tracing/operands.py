"""Describes a tensor for the trace in four words: storage, address, layout and bits."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ... import torch_private
from ...fingerprints import native
from ...fingerprints.definition import dtype_name
from ...fingerprints.sums import WHOLE, Pending, start_sums
from ...fingerprints.tensors import extent, has_data, is_plain
from ...fingerprints.values import Batch
from ...model.errors import UnsupportedValueError
from ...model.traces import UNREAD, Layout
from ..state import is_capturing_graph

Words = list[int | Pending]

_Known = tuple[int, int, Any]  # a layout's number, its extent, and the kernel's form of it unless it is dense

_SHORT_BYTES = 256 << 10
_SERIAL = "_samebits_serial"


class Operands:
    def __init__(self) -> None:
        self.has_pending = False
        self._serials = itertools.count(1)
        self._known: dict[tuple[Any, ...], _Known] = {}
        self._layouts: list[Layout] = []
        self._written = 0
        self.describe = self._describer()

    def _describer(self) -> Callable[[Any, Words, bool], None]:
        """The tracer's hottest code, as a closure because that saves it the attribute lookups."""
        known, serials = self._known, self._serials
        kernel = native.KERNEL

        def describe(tensor: Any, words: Words, read: bool) -> None:
            try:
                storage = tensor.untyped_storage()
                address = tensor.data_ptr()
                key = tensor.dtype, tensor.shape, tensor.stride()
            except RuntimeError:  # sparse, nested or opaque
                self._describe_unusual(tensor, words, read)
                return
            fields = storage.__dict__
            serial = fields.get(_SERIAL) or fields.setdefault(_SERIAL, next(serials))
            number, size, strided = known.get(key) or self._add_layout(key)
            if not read:
                bits: int | Pending = UNREAD
            elif kernel is None or not (tensor.is_cpu and address and size <= storage.nbytes()):
                bits = self._sum(tensor)
            elif strided is not None:
                bits = kernel.sum_strided(address, strided)
            elif size < _SHORT_BYTES:
                bits = kernel.short_sum(address, size)
            else:
                bits = kernel.long_sum(address, size, torch.get_num_threads())
            words += serial, address, number, bits

        return describe

    def describe_any(self, tensor: Any, words: Words, read: bool) -> None:
        """For a tensor that may be a subclass."""
        while torch_private.overrides_dispatch(tensor):
            inner = torch_private.inner_tensors(tensor)
            if not inner:
                self._describe_unusual(tensor, words, False)
                return
            tensor = inner[0]
        with torch_private.unobserved():
            self.describe(tensor, words, read)

    def _describe_unusual(self, tensor: Any, words: Words, read: bool) -> None:
        key = str(tensor.dtype), (), ()
        bits = UNREAD
        if read:
            try:
                batch = Batch(observing=True)
                batch.add(tensor)
                bits = batch.finish()[0]
            except UnsupportedValueError:
                pass
        serial = vars(tensor).setdefault(_SERIAL, next(self._serials))
        words += serial, 0, (self._known.get(key) or self._add_layout(key))[0], bits

    def _sum(self, tensor: torch.Tensor) -> int | Pending:
        if not (is_plain(tensor) and has_data(tensor)) or is_capturing_graph():
            return UNREAD
        with torch_private.unobserved():
            dims = _in_memory_order(tensor.shape, tensor.stride())
            in_order = tensor.as_strided([size for size, _ in dims], [stride for _, stride in dims])
            total = start_sums([(in_order, WHOLE)])[0]
        self.has_pending |= isinstance(total, Pending)
        return total

    def _add_layout(self, key: tuple[Any, Any, Any]) -> _Known:
        dtype, shape, strides = key
        item_size = getattr(dtype, "itemsize", 1)
        size = 0 if 0 in shape else extent(shape, strides) * item_size
        dims = _in_memory_order(shape, strides)
        expected, dense = 1, True
        for length, stride in reversed(dims):
            dense, expected = dense and stride == expected, expected * length
        self._layouts.append(Layout(dtype_name(dtype), tuple(shape), tuple(strides), size, dense))
        byte_strides = [stride * item_size for _, stride in dims]
        strided = None if dense or not size else native.strided_layout(item_size, [n for n, _ in dims], byte_strides)
        entry = self._known[key] = len(self._layouts) - 1, size, strided
        return entry

    def take_new_layouts(self) -> list[Layout]:
        new = self._layouts[self._written :]
        self._written += len(new)
        return new


def _in_memory_order(shape: Any, strides: Any) -> list[tuple[int, int]]:
    """Sizes and strides, outermost first, without the dimensions that only repeat."""
    dims = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size == 0 or (size > 1 and stride)]
    return sorted(dims, key=lambda dim: -dim[1])
