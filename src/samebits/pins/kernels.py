"""Torch's own switches, held so that the program cannot turn them off, and kernels in place of its own."""

from __future__ import annotations

import functools

from ..intercept.imports import when_imported


@functools.cache
def algorithms(*, strict: bool = False, fill: bool = False) -> None:
    def hold(_torch: object) -> None:
        from .. import torch_private

        torch_private.hold_deterministic_algorithms(strict, fill)

    when_imported("torch", hold)


@functools.cache
def ordered_accumulation() -> None:
    def replace(_torch: object) -> None:
        from .accumulation.kernels import install

        install()

    when_imported("torch", replace)


@functools.cache
def cudnn() -> None:
    def hold(_torch: object) -> None:
        from .. import torch_private

        torch_private.hold_cudnn()

    when_imported("torch", hold)
