"""Keyed sums of plain strided tensors, by the fastest implementation that their device has."""

from __future__ import annotations

import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..model.errors import SamebitsWarning
from . import native, portable
from .definition import MASK

WHOLE = (0,)

# A tensor, and the byte positions at which its equal runs lie in the whole of which it is a part.
Piece = tuple[torch.Tensor, Sequence[int]]
DeviceKernel = Callable[[Sequence[Piece]], torch.Tensor]


class Pending(NamedTuple):
    """A sum that is still on its device."""

    sums: torch.Tensor
    slot: int


def start_sums(pieces: Sequence[Piece]) -> list[int | Pending]:
    """Read host tensors now, and queue the work for device tensors on the current stream."""
    kernel = native.KERNEL
    results: list[int | Pending] = [0] * len(pieces)
    spans: list[int] = []
    owners: list[int] = []
    copies: list[torch.Tensor] = []  # the spans point into these
    elsewhere: dict[torch.device, list[int]] = defaultdict(list)
    for index, (tensor, positions) in enumerate(pieces):
        size = tensor.nbytes
        if size == 0:
            continue
        if kernel is None or not tensor.is_cpu:
            elsewhere[tensor.device].append(index)
        elif positions is not WHOLE:
            copies.append(tensor.contiguous())
            address, run = copies[-1].data_ptr(), size // len(positions)
            for number, position in enumerate(positions):
                spans += address + number * run, run, position
            owners += [index] * len(positions)
        elif tensor.is_contiguous():
            spans += tensor.data_ptr(), size, 0
            owners.append(index)
        else:
            item = tensor.element_size()
            strides = [stride * item for stride in tensor.stride()]
            results[index] = kernel.sum_strided(tensor.data_ptr(), native.strided_layout(item, tensor.shape, strides))
    if kernel is not None and spans:
        totals = [0] * len(pieces)
        for index, value in zip(owners, kernel.sum_spans(spans, torch.get_num_threads()), strict=True):
            results[index] = totals[index] = (totals[index] + value) & MASK
    for device, indices in elsewhere.items():
        sums = _kernel_for(device)([(pieces[i][0].contiguous(), pieces[i][1]) for i in indices])
        for slot, index in enumerate(indices):
            results[index] = Pending(sums, slot)
    return results


def finish_sums(started: Sequence[int | Pending]) -> list[int]:
    """Fetch what is pending, with one wait and one small copy for each device."""
    by_device: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for item in started:
        if isinstance(item, Pending):
            by_device[item.sums.device][id(item.sums)] = item.sums
    fetched: list[int] = []
    first_slot: dict[int, int] = {}
    for device, buffers in by_device.items():
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the sums may have been queued on any stream
        offset = len(fetched)
        fetched += torch.cat(list(buffers.values())).tolist()
        for key, buffer in buffers.items():
            first_slot[key], offset = offset, offset + len(buffer)
    return [
        fetched[first_slot[id(item.sums)] + item.slot] & MASK if isinstance(item, Pending) else item for item in started
    ]


def _portable_sums(pieces: Sequence[Piece]) -> torch.Tensor:
    return torch.stack([portable.keyed_sum(tensor, positions) for tensor, positions in pieces])


@functools.cache
def _kernel_for(device: torch.device) -> DeviceKernel:
    if device.type == "cuda":
        return checked_triton_kernel(device)
    reason = "its C kernel is not built or is switched off" if device.type == "cpu" else "it has no kernel for them"
    return _fall_back(device, reason)


def checked_triton_kernel(device: torch.device) -> DeviceKernel:
    """The Triton kernel if it agrees with the portable path on this device, else the portable path."""
    try:
        from .triton_kernel import keyed_sums

        data = (torch.arange(40_004, device=device) * 2_654_435_761 >> 9).to(torch.uint8)
        pieces: list[Piece] = [(data, WHOLE), (data[1:], (2**35 + 3,)), (data[4:], (1020, 2**20))]
        if torch.equal(keyed_sums(pieces), _portable_sums(pieces)):
            return keyed_sums
        return _fall_back(device, "its Triton kernel gave a wrong result in a self-check")
    except Exception as error:  # Triton is missing, or cannot compile for this device
        return _fall_back(device, f"its Triton kernel could not run ({type(error).__name__}: {error})")


def _fall_back(device: torch.device, reason: str) -> DeviceKernel:
    message = f"samebits fingerprints {device.type} tensors on its slower portable path, because {reason}."
    message += " The results are the same."
    try:
        warnings.warn_explicit(message, SamebitsWarning, "samebits", 0)  # no line of anybody's is at fault
    except SamebitsWarning:  # the job has made warnings errors, which must not cost it its record
        print(message, file=sys.stderr)
    return _portable_sums
