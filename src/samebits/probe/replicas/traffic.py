"""Notes the collectives that the program calls itself: what it all-reduces, and whether it passes activations."""

from __future__ import annotations

import functools
import inspect
from types import CodeType
from typing import Any

import torch

from ... import torch_private
from ...fingerprints.tensors import is_plain
from ...intercept.callers import module_of, stack, users_lines
from ...model.sharing import Exchange, Lines
from ...torch_private.collectives import ALL_REDUCING, GATHERING, PASSING, POINT_TO_POINT, SCATTERING
from ...torch_private.groups import ranks_of
from ..notes import Notes
from ..observing import after_method
from ..state import tensors_in
from ..writer import Writer

_OWN_TRAFFIC = ("torch.distributed.fsdp", "torch.nn.parallel", "torch.distributed.algorithms")

Reduced = tuple[tuple[int, ...], Lines]


class Traffic:
    def __init__(self, writer: Writer) -> None:
        self._reduced: Notes[list[Reduced]] = Notes()  # by storage, which `.data` and views have in common
        self._exchanges: set[Exchange] = set()
        if torch.distributed.is_available():
            for name in (*ALL_REDUCING, *GATHERING, *SCATTERING, *PASSING):
                after_method(writer, torch.distributed.ProcessGroup, name, functools.partial(self._note, name))

    def _note(self, method: str, group: Any, *args: Any) -> None:
        ranks = ranks_of(group)
        tensors = [tensor for _, tensor in tensors_in(args[:2]) if is_plain(tensor) and tensor.is_floating_point()]
        if any(tensor.numel() > 1 for tensor in tensors) and (method in PASSING or _is_in_forward(tensors)):
            self._exchanges.add(Exchange(ranks, method in POINT_TO_POINT))
        if method in ALL_REDUCING:
            for storage in (tensor.untyped_storage() for tensor in tensors):
                earlier = [entry for entry in self._reduced.get(storage) or () if entry[0] != ranks]
                self._reduced[storage] = [*earlier, (ranks, users_lines())]

    def reductions_of(self, value: object) -> list[Reduced]:
        if self._reduced and isinstance(value, torch.Tensor) and is_plain(value):
            return self._reduced.get(value.untyped_storage()) or []
        return []

    def forget_reductions(self) -> None:
        self._reduced = Notes()

    def take_exchanges(self) -> tuple[Exchange, ...]:
        exchanges, self._exchanges = self._exchanges, set()
        return tuple(sorted(exchanges))


def _is_in_forward(tensors: list[torch.Tensor]) -> bool:
    if torch_private.in_backward():  # gradients are reduced from hooks too
        return False
    for frame in stack():
        if frame.f_code is torch_private.MODULE_CALL_CODE or _is_forward_of_a_function(frame.f_code):
            return True
        if module_of(frame).startswith(_OWN_TRAFFIC):
            return False
    return any(tensor.grad_fn is not None for tensor in tensors)


@functools.lru_cache(maxsize=4096)
def _is_forward_of_a_function(code: CodeType) -> bool:
    """`Function.apply` has no frame to look for: in torch 2.16 it is written in C++."""
    kinds: list[Any] = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(getattr(inspect.unwrap(kind.forward), "__code__", None) is code for kind in kinds)
