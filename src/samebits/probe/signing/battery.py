"""A short battery of ops, whose fingerprints show how a platform rounds. Raise `BATTERY` with any change."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn import functional

from ... import torch_private
from ...fingerprints.values import fingerprint

_Make = Callable[..., Tensor]


def _random_numbers(make: _Make) -> list[Tensor]:
    like = make(1024)
    generator = torch.Generator(like.device).manual_seed(0)
    return [like.clone().normal_(generator=generator), like.clone().uniform_(generator=generator)]


_OPS: dict[str, Callable[[_Make], Tensor | list[Tensor]]] = {
    "matmul": lambda make: [make(24, 160) @ make(160, 40), make(4, 16, 48) @ make(4, 48, 16)],
    "convolution": lambda make: functional.conv2d(make(2, 24, 10, 10), make(16, 24, 3, 3)),
    "reductions": lambda make: [make(4099).sum(), make(7, 300).var(1), functional.layer_norm(make(4, 300), (300,))],
    "softmax": lambda make: make(8, 300).softmax(1),
    "attention": lambda make: functional.scaled_dot_product_attention(*make(3, 1, 2, 40, 32)),
    "activations": lambda make: [op(make(1000)) for op in (functional.gelu, torch.tanh, torch.sigmoid, torch.exp)],
    "random numbers": _random_numbers,
}


def signature_of(device: torch.device, left_out: Collection[str] = ()) -> dict[str, str]:
    """Call it unobserved. An op that the device lacks is left out."""
    if device.type != "cpu":  # a new thread would get handles and workspaces of its own, in the device's memory
        with torch.autocast(device.type, enabled=False):
            return _run(device, left_out)
    # Autocast, modes, the profiler and OpenMP's pool all belong to a thread. A pool that we started on the
    # program's thread would hang its forks. `threading` would show the thread to the program, and to the pins.
    results: dict[str, str] = {}
    running = _thread.allocate_lock()

    def run() -> None:
        try:
            with contextlib.suppress(Exception):
                _work_alone()
            results.update(_run(device, left_out))
        finally:
            running.release()

    running.acquire()
    _thread.start_new_thread(run, ())
    with running:
        return results


def _work_alone() -> None:
    """Keep the thread count out of the results. Unlike torch.set_num_threads, this is for the calling thread only."""
    torch.get_num_threads()  # which makes torch set up this thread now, and not afterwards
    libraries = ctypes.CDLL(torch_private.EXTENSION_PATH)
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if hasattr(libraries, name):
            getattr(libraries, name)(1)


def _run(device: torch.device, left_out: Collection[str]) -> dict[str, str]:
    def make(*shape: int) -> Tensor:
        """Values between -2 and 2, made with exact arithmetic so that they are the same everywhere."""
        index = torch.arange(len(shape), len(shape) + math.prod(shape), dtype=torch.int64, device="cpu")
        whole = (index * index * 40503 + index * 2654435761) % 16777213 - 2**23
        return (whole.to(torch.float32) * 2.0**-22).reshape(shape).to(device)

    results = {}
    for name, op in _OPS.items():
        if name not in left_out:
            with contextlib.suppress(Exception):
                results[name] = str(fingerprint(_on_cpu(op(make))))
    return results


def _on_cpu(result: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensor.cpu() for tensor in (result if isinstance(result, list) else [result])]
