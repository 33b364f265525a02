"""Conditions under which a hidden dependence shows: other garbage in fresh memory, busy cores, other thread counts."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import torch_private
from ..model.platforms import usable_cores
from ..probe.tracing.operators import ALLOCATING

ALLOCATING_OPS = frozenset(f"aten.{name}" for name in ALLOCATING)
_M_PERTURB = -6
_MOST_RIVALS = 4
_given = os.environ.get("MALLOC_PERTURB_", "")
_perturbations = [int(_given) if _given.isdecimal() else 0]  # glibc cannot be asked for it


def op_name(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator))


@contextlib.contextmanager
def host_garbage(byte: int) -> Iterator[None]:
    """What glibc hands out is full of `byte`. Unlike a dispatch mode, this changes no formula."""
    _perturbations.append(0x100 | byte ^ 0xFF)  # it fills with the complement, and takes 0 to mean never
    _perturb()
    try:
        yield
    finally:
        _perturbations.pop()
        _perturb()


def _perturb() -> None:
    with contextlib.suppress(AttributeError):  # not glibc
        ctypes.CDLL(None).mallopt(_M_PERTURB, _perturbations[-1])


class _Filling(torch_private.TransparentMode):
    def __init__(self, byte: int) -> None:
        super().__init__()
        self._byte = byte

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_fresh = op_name(func) in ALLOCATING_OPS and type(result) is torch.Tensor
        if is_fresh and result.layout is torch.strided and not result.is_meta:
            result.untyped_storage().fill_(self._byte)
        return result


torch_private.never_compile(_Filling.__torch_dispatch__)


@contextlib.contextmanager
def garbage(byte: int) -> Iterator[None]:
    """Also fills torch.empty and its like, on any device. Compare such results only with each other."""
    with host_garbage(byte), _Filling(byte):
        yield


@contextlib.contextmanager
def threads(number: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(number)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def deterministic_mode(mode: int) -> Iterator[None]:
    """0 for off, 2 for strict. Unlike use_deterministic_algorithms, this does not import the compiler."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextlib.contextmanager
def contention(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Other threads compete for the cores, and another stream for each CUDA device."""
    done = threading.Event()
    cores = usable_cores()
    rivals = [threading.Thread(target=_occupy_core, args=(done,)) for _ in range(min(cores // 2 or 1, _MOST_RIVALS))]
    rivals += [threading.Thread(target=_occupy_gpu, args=(done, gpu)) for gpu in set(devices) if gpu.type == "cuda"]
    for rival in rivals:
        rival.start()
    try:
        yield
    finally:
        done.set()
        for rival in rivals:
            rival.join()


def _occupy_core(done: threading.Event) -> None:
    data = bytes(1 << 20)
    while not done.wait(0.0002):  # a thread that has slept displaces one that has not
        hashlib.sha256(data)  # without the interpreter's lock


def _occupy_gpu(done: threading.Event, device: torch.device) -> None:
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        values = torch.ones(1 << 22, device=device)
        while not done.is_set():
            for _ in range(8):
                values.cos_()
            stream.synchronize()
