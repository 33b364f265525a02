"""The words in which the catalogue describes an op and its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Input:
    make: Callable[[], Tensor]
    is_batch: bool = False  # row i of the output depends on its row i, and on no other

    def then(self, change: Callable[[Tensor], Tensor]) -> Input:
        return replace(self, make=lambda: change(self.make()))


@dataclass(frozen=True)
class Op:
    name: str  # torch's own, with any variant in brackets
    function: Callable[..., Any]  # returns a tensor or several, of which every element is defined
    inputs: tuple[Input, ...]
    has_backward: bool = True
    group: str = ""


def op(name: str, function: Callable[..., Any], *inputs: Input, backward: bool = True) -> Op:
    return Op(name, function, inputs, backward)


def real(*shape: int) -> Input:
    return Input(lambda: torch.randn(shape))


def weight(*shape: int) -> Input:
    """Scaled so that a layer's output does not saturate what follows, which would hide its rounding."""
    return real(*shape).then(lambda tensor: tensor * (tensor.numel() / len(tensor)) ** -0.5)


def index(bound: int, *shape: int) -> Input:
    return Input(lambda: torch.randint(bound, shape))


def batch(given: Input) -> Input:
    return replace(given, is_batch=True)


def rows(*shape: int) -> Input:
    return batch(real(*shape))
