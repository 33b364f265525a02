"""How far a result is from the truth, in multiples of the reference's own error (docs/reference/kernels.md#right)."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch

from ...model.kernels import Mismatch
from .values import Tensor, as_real, mismatch_at

_FACTOR, _NARROW_FACTOR, _LONG_SUM_FACTOR = 32.0, 8.0, 512.0
_SAMPLED = 1 << 14
_OUTLIER = 8  # times the error that 98% of the elements stay under
_MASK_OCTAVE, _GAP_OCTAVES = 10, 6
_FEWEST_IN_GROUP = 16
_ZEROS_WEIGHT = 4  # where the result is zero whatever the rounding, less is allowed
_GROSS, _NEGLIGIBLE = 0.05, 1e-3


@dataclass(frozen=True)
class Samples:
    """Further results of the reference."""

    nudged: list[Tensor]  # for inputs that were moved by a rounding error
    jolted: list[Tensor]  # by the allowed multiple of that


@dataclass(frozen=True)
class Distance:
    name: str
    error: float
    factor: float
    mismatch: Mismatch | None = None  # if the error is too large
    is_blunt: bool = False  # zeros would have passed too

    @property
    def excess(self) -> float:
        return self.error / self.factor


def default_factor(dtype: torch.dtype, terms: int) -> float:
    """A plain loop over n terms errs about √n times as much as torch's sums. Narrow types accumulate in wide ones."""
    if torch.finfo(dtype).bits <= 16:
        return _NARROW_FACTOR
    return float(round(min(max(_FACTOR, 2 * math.sqrt(terms)), _LONG_SUM_FACTOR)))


def real64(tensor: Tensor) -> Tensor:
    return as_real(tensor).double()


def rms(values: Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    return largest * float((values / largest).square().mean().sqrt()) if 0 < largest < math.inf else largest


def float_distance(
    name: str, got: Tensor, reference: Tensor, truth: Tensor, samples: Samples, factor: float, by_parts: bool
) -> Distance:
    """With `by_parts`, large values may not hide that the small ones are quite wrong."""
    info = torch.finfo(reference.dtype)
    ours, theirs, truth = real64(got.to(truth.device)), real64(reference), real64(truth)
    is_finite = theirs.isfinite() & truth.isfinite()
    is_lost = theirs.isinf() & (theirs == truth) & (ours != truth)
    if is_lost.any() or not is_finite.any():
        lost = mismatch_at(name, ours, truth, is_lost.int(), is_lost) if is_lost.any() else None
        return Distance(name, math.inf if lost else 0.0, factor, lost, is_blunt=not theirs.isinf().any())

    def gap(values: Tensor) -> Tensor:
        return torch.where(is_finite, (real64(values) - truth).abs().nan_to_num(math.inf, math.inf), 0)

    size, errors = torch.where(is_finite, truth.abs(), 0), gap(ours)
    own = torch.maximum(gap(theirs), size * (info.eps / 8))
    if samples.nudged:  # the reference may have been lucky, above all with a single number
        own = torch.maximum(own, torch.stack([gap(other) for other in samples.nudged]).nan_to_num(posinf=0).mean(0))
    jumps = torch.zeros_like(own)
    for other in samples.jolted:
        jumps = torch.maximum(jumps, 2 * gap(other).nan_to_num(posinf=0) / factor)
    is_sharp, worst = False, 0.0
    for part in _apart_from_masks(size, is_finite):
        budget, part_errors = _Budget(size, own, jumps, part, info), torch.where(part, errors, 0)
        error, badness = budget.multiple(part_errors), part_errors / budget.allowed
        off = part_errors > factor * torch.where(budget.is_usual, budget.usual, budget.allowed)
        if error <= factor and by_parts and (gross := budget.gross_error(part_errors, factor)):
            error, off = gross
            badness = torch.where(off, part_errors, 0)
        if error > factor:
            expected = truth.to(reference.dtype.to_real())
            return Distance(name, error, factor, mismatch_at(name, as_real(got), expected, badness, off))
        is_sharp, worst = is_sharp or budget.multiple(budget.size) > factor, max(worst, error)
    return Distance(name, worst, factor, is_blunt=not is_sharp)


def _apart_from_masks(size: Tensor, is_finite: Tensor) -> list[Tensor]:
    """Values such as the -1e9 of a mask, which lie far above all others, are judged by themselves."""
    if float(size.max()) < 2**_MASK_OCTAVE:
        return [is_finite]
    octaves = torch.frexp(size[size > 0]).exponent.unique().tolist()
    ends = [low for low, high in itertools.pairwise(octaves) if high > max(_MASK_OCTAVE, low + _GAP_OCTAVES)]
    is_below = is_finite & (size < 2.0 ** ends[0]) if ends else is_finite
    is_apart = ends and int((is_below & (size > 0)).sum()) >= _FEWEST_IN_GROUP
    return [is_below, is_finite & ~is_below] if is_apart else [is_finite]


class _Budget:
    """The reference's own error, for each element and as a whole."""

    def __init__(self, size: Tensor, own: Tensor, jumps: Tensor, part: Tensor, info: torch.finfo) -> None:
        size, own, jumps = (torch.where(part, values, 0) for values in (size, own, jumps))
        self._smallest = info.tiny * (info.eps if info.tiny > 1e-30 else 1)  # float32 may be flushed to zero
        level = max(min(float(own.max()), _OUTLIER * _quantile(own, 0.98)), float(size.max()) * info.eps / 2)
        level = max(level, self._smallest)
        # Where a rounding error tips a comparison, as in the gradient of a ReLU, either side is right.
        self.size, self._own = size, torch.where(jumps > 4 * level, torch.maximum(own, jumps), own)
        self.is_usual = part & (self._own <= level)
        self.allowed, self.usual = self._own.clamp(min=level), max(rms(self._own[self.is_usual]), self._smallest)
        self._generous = torch.maximum(own, jumps)
        self._is_zero = part & (self._generous == 0)

    def multiple(self, errors: Tensor) -> float:
        whole = max(float((errors / self.allowed).max()), rms(errors[self.is_usual]) / self.usual)
        zeros = errors[self._is_zero]
        return max(whole, _ZEROS_WEIGHT * rms(zeros) / self.usual) if len(zeros) >= _FEWEST_IN_GROUP else whole

    def gross_error(self, errors: Tensor, factor: float) -> tuple[float, Tensor] | None:
        """In a row, or in the smallest quarter of the values, by the measure of those alone."""
        is_small = (self.size > 0) & (self.size <= _quantile(self.size, 0.25))
        if int(is_small.sum()) >= _FEWEST_IN_GROUP and rms(self.size[is_small]) > _NEGLIGIBLE * rms(self.size):
            error, own, size = (rms(values[is_small]) for values in (errors, self._generous, self.size))
            if error > max(factor * own, factor * self._smallest, _GROSS * size):
                return error / own, is_small & (errors > factor * self._generous)
        if errors.dim() > 1 and errors.shape[-1] >= _FEWEST_IN_GROUP:
            row, own_row, size_row = (
                values.norm(dim=-1, keepdim=True) for values in (errors, self._generous, self.size)
            )
            own_row = own_row.clamp(min=self._smallest * errors.shape[-1])
            is_off = (row > factor * own_row) & (row > _GROSS * size_row) & (size_row > _NEGLIGIBLE**4 * size_row.max())
            if is_off.any():
                return float((row / own_row)[is_off].max()), is_off & (errors > factor * self._generous)
        return None


def _quantile(values: Tensor, share: float) -> float:
    """Of those that are not zero."""
    sample = values[values > 0]
    sample = sample[:: len(sample) // _SAMPLED | 1]
    return float(sample.kthvalue(math.ceil(share * len(sample))).values) if len(sample) else 0.0
