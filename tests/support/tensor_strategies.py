"""Hypothesis strategies for tensors of any dtype, layout and bits."""

import math
import random

import torch
from hypothesis import strategies as st

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"),
    )
]


def random_tensor(shape, dtype, seed=0):
    data = bytearray(random.Random(seed).randbytes((math.prod(shape) + 1) * dtype.itemsize))
    raw = torch.frombuffer(data, dtype=torch.uint8).clone()
    return (raw & 1 if dtype is torch.bool else raw).view(dtype)[1:].view(shape)


def bytes_of(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return bytes(flat.view(torch.uint8).tolist())


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 6), max_size=3))
    if draw(st.booleans()):
        shape.insert(draw(st.integers(0, len(shape))), draw(st.integers(1, 1500)))
    tensor = random_tensor(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 99)))
    if draw(st.booleans()):
        tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    if draw(st.booleans()):
        tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor
