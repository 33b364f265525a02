"""The work on elements that needs torch."""

from __future__ import annotations

import math

import torch

from ..reading.tensors import Layout, item_size
from .distance import Distance

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ON_ONE_THREAD = 32_768  # numbers. For more, torch uses threads, which on a busy machine is many times slower
_PACKED = ("bits8", "bits16", "float4_e2m1fn_x2")  # their elements are not one number each


def gather(span: memoryview, dtype: str, shape: tuple[int, ...], layout: Layout) -> bytes:
    """The elements in their order, from memory that begins with the first of them."""
    size = item_size(dtype)
    word = min(size, 8)
    words = size // word
    strides = (*(stride * words for stride in layout.strides), 1)
    gathered = bytearray(math.prod(shape) * size)
    target = torch.frombuffer(gathered, dtype=_INTEGERS[word]).view(*shape, words)
    target.copy_(torch.frombuffer(span, dtype=_INTEGERS[word]).as_strided((*shape, words), strides))
    if layout.conjugated:
        torch.frombuffer(gathered, dtype=getattr(torch, dtype)).imag.neg_()
    if layout.negated:
        torch.frombuffer(gathered, dtype=getattr(torch, dtype)).neg_()
    return bytes(gathered)


def text_of(data: bytes, dtype: str) -> str:
    """One element, with enough digits to tell it from its neighbours."""
    if dtype in _PACKED:
        return data.hex()
    value = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype.removeprefix("q"))).item()
    return repr(float(f"{value:.9g}")) if isinstance(value, float) and dtype != "float64" else repr(value)


def distance_between(first: bytes, second: bytes, dtype: str) -> Distance:
    """Of two blocks of elements."""
    step = _ON_ONE_THREAD * item_size(dtype) // (2 if dtype.startswith("complex") else 1)
    pairs = ((first[start : start + step], second[start : start + step]) for start in range(0, len(first), step))
    return sum((_between_parts(ours, theirs, dtype) for ours, theirs in pairs if ours != theirs), Distance())


def _between_parts(first: bytes, second: bytes, dtype: str) -> Distance:
    parts = 2 if dtype.startswith("complex") else 1
    size = item_size(dtype) // parts
    left, right = (torch.frombuffer(bytearray(data), dtype=_INTEGERS[size]) for data in (first, second))
    differs = left != right
    elements = int(torch.count_nonzero(differs.view(-1, 2).any(1) if parts == 2 else differs))
    if dtype in _PACKED:
        return Distance(elements)
    if elements < len(left) // 8:
        places = differs.nonzero().squeeze(1)
        left, right = left[places], right[places]
    if "float" in dtype or parts == 2:
        return Distance(elements) + _between_floats(left, right, f"float{8 * size}" if parts == 2 else dtype)
    is_unsigned = "uint" in dtype or dtype == "bool"
    steps = _largest_step(*((bits ^ torch.iinfo(bits.dtype).min if is_unsigned else bits) for bits in (left, right)))
    return Distance(elements, steps, float(steps))


def _between_floats(left: torch.Tensor, right: torch.Tensor, dtype: str) -> Distance:
    ours, theirs = (bits.view(getattr(torch, dtype)).double() for bits in (left, right))
    gaps = (ours - theirs).abs_()
    smallest, widest = map(float, gaps.aminmax())
    largest: float | None = widest
    odd = Distance(zeros=0 if smallest > 0 else int(torch.count_nonzero((gaps == 0) & (left != right))))
    if not math.isfinite(widest):
        differs, nans = left != right, ours.isnan().char() + theirs.isnan().char()
        numbers = differs & (nans == 0)
        counts = (nans == 1, differs & (nans == 2), numbers & (ours.isinf() | theirs.isinf()))
        odd += Distance(0, None, None, *(int(torch.count_nonzero(mask)) for mask in counts))
        left, right, finite = left[numbers], right[numbers], gaps[numbers & gaps.isfinite()]
        largest = float(finite.max()) if len(finite) else None
    ulps = _largest_step(_in_order(left, dtype), _in_order(right, dtype)) if len(left) else None
    return odd + Distance(0, ulps, largest)


def _in_order(bits: torch.Tensor, dtype: str) -> torch.Tensor:
    """Integers that count the representable values, with both zeros at 0."""
    limits = torch.iinfo(bits.dtype)
    if dtype == "float8_e8m0fnu":  # it has no sign
        return bits ^ limits.min
    signs = bits >> (limits.bits - 1)
    return ((bits & limits.max) ^ signs) - signs


def _largest_step(left: torch.Tensor, right: torch.Tensor) -> int:
    """The difference of two signed integers needs all bits, unsigned. So it is shifted into the signed range."""
    lowest = torch.iinfo(left.dtype).min
    return int(((torch.maximum(left, right) - torch.minimum(left, right)) ^ lowest).max()) - lowest
