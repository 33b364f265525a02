"""One direction of an op, as a call that can be repeated on the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...model.survey import FORWARD
from .entries import Op

Call = Callable[[], list[Tensor]]

_OP_SEED, _GRADIENT_SEED, _FIRST_INPUT_SEED = range(3)


@dataclass(frozen=True)
class Subject:
    op: Op
    direction: str
    inputs: Sequence[Tensor]

    @property
    def has_rows(self) -> bool:
        """Whether a part of the result belongs to each row of a batch. A weight's gradient belongs to all."""
        pairs = zip(self.op.inputs, self.inputs, strict=True)
        return any(given.is_batch and (self.direction == FORWARD or x.is_floating_point()) for given, x in pairs)

    @property
    def batch_size(self) -> int:
        return next(len(x) for given, x in zip(self.op.inputs, self.inputs, strict=True) if given.is_batch)

    def prepare(self, rows: slice | None = None) -> Call:
        """With `rows`, the call takes only those of the batch, and gives only what belongs to rows.

        For the backward direction the forward pass is made here, once, so its own variation stays out of the repeats.
        """
        inputs = [
            x[rows].clone() if rows and given.is_batch else x.detach()
            for given, x in zip(self.op.inputs, self.inputs, strict=True)
        ]
        if self.direction == FORWARD:
            return lambda: self._forward(inputs)
        leaves = [x.requires_grad_(x.is_floating_point()) for x in inputs]
        outputs = [output for output in self._forward(leaves) if output.requires_grad]
        gradients = [self._gradient(output, rows) for output in outputs]
        wanted = [(x, given) for x, given in zip(leaves, self.op.inputs, strict=True) if x.requires_grad]

        def backward() -> list[Tensor]:
            found = torch.autograd.grad(outputs, [x for x, _ in wanted], gradients, True, allow_unused=True)
            pairs = zip(found, wanted, strict=True)
            return [x for x, (_, given) in pairs if x is not None and (given.is_batch or not rows)]

        return backward

    def _forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        torch.default_generator.manual_seed(_OP_SEED)
        if inputs[0].is_cuda:
            torch.cuda.manual_seed_all(_OP_SEED)
        result = self.op.function(*inputs)
        return [result] if isinstance(result, Tensor) else list(result)

    def _gradient(self, output: Tensor, rows: slice | None) -> Tensor:
        """A row gets the same one alone as in the batch."""
        shape = (self.batch_size, *output.shape[1:]) if rows else output.shape
        drawn = torch.randn(shape, dtype=output.dtype, generator=torch.Generator().manual_seed(_GRADIENT_SEED))
        return (drawn[rows].clone() if rows else drawn).to(output.device)


def make_inputs(op: Op, device: torch.device, seed: int) -> list[Tensor]:
    torch.default_generator.manual_seed(_FIRST_INPUT_SEED + seed)
    return [given.make().to(device) for given in op.inputs]
