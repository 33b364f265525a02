"""The inputs on which a kernel is tried: the problem's own, and those made from them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...model.kernels import Input
from .values import (
    Arguments,
    Results,
    Tensor,
    argument_leaves,
    as_real,
    contents_of,
    described,
    is_float,
    is_plain,
    tensors_in,
    with_tensors,
)

_MOST_SIZES = 4
_SHOWN_ARGUMENTS = 16
_SAMPLED = 4096


@dataclass(frozen=True)
class Case:
    arguments: Arguments  # only copies of them are handed out
    input: Input

    @functools.cached_property
    def tensors(self) -> Results:
        return tensors_in(self.arguments)

    @functools.cached_property
    def contents(self) -> int:
        return contents_of(self.arguments)

    @functools.cached_property
    def measured(self) -> tuple[str, ...]:
        """The tensors that hold measurements, and not masks, labels or counts."""
        floats = {name: t for name, t in self.tensors.items() if is_plain(t) and is_float(t) and t.element_size() > 1}
        return tuple(name for name, tensor in floats.items() if not _is_whole(tensor))

    @functools.cached_property
    def scalable(self) -> tuple[str, ...]:
        """A kernel may rely on rows that sum to one, or have unit length."""
        return tuple(name for name in self.measured if not _is_normalized(self.tensors[name]))

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The narrowest."""
        dtypes = [tensor.dtype for tensor in self.tensors.values() if is_float(tensor) and tensor.element_size() > 1]
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32).to_real()

    def derived(self, change: Callable[[str, Tensor], Tensor], /, **how: Any) -> Case:
        return case_of(with_tensors(change, self.arguments), dataclasses.replace(self.input, **how))

    def scaled(self, scale: float, only: str | None = None) -> Case:
        """One factor for a whole tensor keeps it symmetric, triangular, sorted or positive."""
        names = self.scalable if only is None else (only,)
        made = self.derived(
            lambda name, tensor: tensor * scale if name in names else tensor,
            scale=self.input.scale * scale,
            change=f"in {only} only" if only else self.input.change,
        )
        vars(made).update(measured=self.measured, scalable=self.scalable)
        return made


def case_of(arguments: Arguments, given: Input) -> Case:
    shown = list(argument_leaves(arguments).values())[:_SHOWN_ARGUMENTS]
    return Case(arguments, dataclasses.replace(given, arguments=tuple(map(described, shown))))


def _is_whole(tensor: Tensor) -> bool:
    values = as_real(tensor.detach().resolve_conj()).flatten()
    return all(torch.equal(part, part.round()) for part in (values[:_SAMPLED], values))


def _is_normalized(tensor: Tensor) -> bool:
    rows, tolerance = tensor.detach(), 16 * torch.finfo(tensor.dtype).eps
    if tensor.is_complex() or not tensor.dim():
        return tensor.is_complex() and bool(((rows.abs() - 1).abs() < tolerance).all())  # rotations
    dims = {dim for dim in (min(1, rows.dim() - 1), rows.dim() - 1) if rows.shape[dim] > 1}
    totals = (total for dim in dims for total in (rows.sum(dim), rows.norm(dim=dim), rows.logsumexp(dim).exp()))
    return any(bool(((total - 1).abs() < tolerance).all()) for total in totals)


def rearranged(case: Case, places: int) -> Case:
    """Its rows rotated, unless that could break a symmetry or an order on which a kernel may rely."""
    for tensor in case.tensors.values():
        if not is_plain(tensor) or len(set(tensor.shape)) < tensor.dim():
            return case
        if tensor.dim() and not tensor.is_complex() and len(tensor) > 1 and (tensor.double().diff(dim=0) >= 0).all():
            return case
    return case.derived(
        lambda _, tensor: in_order_of(tensor, tensor.roll(places, 0)) if tensor.dim() else tensor,
        change=f"rows rotated by {places}",
    )


def with_both_signs(case: Case) -> Case | None:
    """Where the problem gives no negative value."""
    positive = [name for name in case.scalable if not case.tensors[name].is_complex() and case.tensors[name].min() >= 0]
    if not positive or len(positive) < len(case.scalable):
        return None
    return case.derived(
        lambda name, tensor: tensor - tensor.mean() if name in positive else tensor, change="less its mean"
    )


def awkward_shapes(case: Case) -> Iterator[Case]:
    """Each size in turn is made odd, in all the dimensions that have it. The reference may still refuse that."""
    if not all(map(is_plain, case.tensors.values())):
        return
    numbers = {leaf for leaf in argument_leaves(case.arguments).values() if type(leaf) is int}
    whole = [tensor for tensor in case.tensors.values() if not is_float(tensor) and tensor.dtype is not torch.bool]
    largest = [int(tensor.long().max()) for tensor in whole if tensor.numel()]
    sizes = sorted({size for tensor in case.tensors.values() for size in tensor.shape if size > 4}, reverse=True)
    for size in sizes[:_MOST_SIZES]:
        holders = {name: tensor for name, tensor in case.tensors.items() if size in tensor.shape}
        is_told = {size, *(tensor.numel() for tensor in holders.values())} & numbers or size in largest
        is_normalized = any(
            name in case.measured and name not in case.scalable and (tensor.dim() == 1 or size in tensor.shape[1:])
            for name, tensor in holders.items()
        )
        smaller = size - 2 if size % 2 else size - 3 if size > 8 else size - 1
        if is_told or is_normalized:
            continue
        if not any(smaller <= index < size for index in largest):
            yield _resized(case, size, smaller)
        elif not any(size in tensor.shape for tensor in whole):  # indices into it stay valid if it grows
            yield _resized(case, size, 2 * size - smaller)


def _resized(case: Case, old: int, new: int) -> Case:
    def resize(_name: str, tensor: Tensor) -> Tensor:
        result = tensor
        for dim in (dim for dim, size in enumerate(tensor.shape) if size == old):
            result = torch.cat([result, result], dim).narrow(dim, 0, new) if new > old else result.narrow(dim, 0, new)
        return result if result is tensor else in_order_of(tensor, result)

    return case.derived(resize, resized=(old, new))


def in_order_of(model: Tensor, values: Tensor) -> Tensor:
    """A copy of `values` whose dimensions lie in memory as those of `model` do."""
    strides = model.stride()
    order = sorted(range(model.dim()), key=lambda dim: -strides[dim] or -torch.inf)
    return laid_out(values, range(model.dim()) if model.is_contiguous() else order)


def laid_out(values: Tensor, order: Any) -> Tensor:
    return torch.empty_permuted(values.shape, list(order), dtype=values.dtype, device=values.device).copy_(values)
