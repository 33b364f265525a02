"""The least time that this machine needs to move a problem's bytes and to do its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import perf_counter

import torch

from ...model.kernels import Roofline
from .subjects import wait_for_devices
from .values import Tensor, is_plain

_FEWEST_BYTES, _MOST_BYTES = 1 << 20, 1 << 28  # below, a call costs more than its work; above, no cache helps
_MEASURING_SECONDS, _FEWEST_TRIES = 0.05, 3
_MATRIX_SIZES = {"cpu": (256, 768), "cuda": (1024, 8192)}
_MARGIN = 2  # a measured roof lies under the true one


def bytes_in(tensors: Iterable[Tensor]) -> int:
    """An expanded tensor counts for what it holds."""
    return sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors if is_plain(t))


def roofline(
    size: int, flops: int, device: torch.device, dtype: torch.dtype, seconds: float, reference_seconds: float | None
) -> Roofline:
    bandwidth = _bandwidth(min(max(size, _FEWEST_BYTES), _MOST_BYTES), device)
    peak = max(_peak(device, kind) for kind in {dtype, torch.promote_types(dtype, torch.float32)}) if flops else None
    memory, compute = size / bandwidth, flops / peak if peak else 0.0
    least = max(memory, compute)
    applies = (reference_seconds or seconds) * _MARGIN >= least
    is_suspect = applies and seconds * _MARGIN < least
    bound = "compute" if compute > memory else "memory"
    return Roofline(size, flops, bandwidth, peak, least, bound, least / seconds if applies else None, is_suspect)


def _best_seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_TRIES or sum(times) < _MEASURING_SECONDS:
        wait_for_devices()
        began = perf_counter()
        work()
        wait_for_devices()
        times.append(perf_counter() - began)
    return min(times)


def _bandwidth(size: int, device: torch.device) -> float:
    """On as much memory as the kernel uses, so that the same caches help."""
    halves = torch.ones(2, size // 8, dtype=torch.float32, device=device)
    source, target = halves
    return size / min(_best_seconds(halves.sum), _best_seconds(lambda: torch.neg(source, out=target)))


def _peak(device: torch.device, dtype: torch.dtype) -> float:
    best = 0.0
    for size in _MATRIX_SIZES.get(device.type, _MATRIX_SIZES["cpu"]):
        if best and 2 * size**3 / best > 10 * _MEASURING_SECONDS:  # this type is emulated
            break
        left, right, product = torch.ones(3, size, size, dtype=dtype, device=device)
        best = max(best, 2 * size**3 / _best_seconds(lambda: torch.mm(left, right, out=product)))  # noqa: B023
    return best
