"""A buffer laid out as a data file of DCP, so that it goes to storage as it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...fingerprints.definition import dtype_name
from ..buffers import Buffer
from .archives import ALIGNMENT, frame

Form = tuple[torch.dtype, tuple[int, ...], int]  # a tensor's dtype, shape and size in bytes


@dataclass(frozen=True)
class Image:
    forms: Sequence[Form]
    starts: list[int]  # of each tensor's elements
    archives: list[tuple[int, int]]  # the start and size of each, with its frame


def lay_out(buffer: Buffer, forms: Sequence[Form]) -> Image:
    """Only the elements are left to be filled in. From one save to the next, there is usually nothing to do."""
    if isinstance(buffer.content, Image) and buffer.content.forms == forms:
        return buffer.content
    frames = [frame(dtype_name(dtype), tuple(shape), size) for dtype, shape, size in forms]
    image, end = Image(forms, [], []), 0
    for (before, after), (*_, size) in zip(frames, forms, strict=True):
        image.starts.append(end + len(before))
        image.archives.append((end, len(before) + size + len(after)))
        end += image.archives[-1][1] + -image.archives[-1][1] % ALIGNMENT
    buffer.content = None
    buffer.reserve(end)
    for (before, after), (*_, size), start in zip(frames, forms, image.starts, strict=True):
        padded = after + bytes(-(size + len(after)) % ALIGNMENT)
        buffer.view[start - len(before) : start] = before
        buffer.view[start + size : start + size + len(padded)] = padded
    buffer.content = image
    return image
