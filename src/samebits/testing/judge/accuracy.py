"""How far a result is from the truth, in multiples of the reference's own error (docs/kernels.md#right)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ...model.kernels import Mismatch
from .values import Tensor, as_real, mismatch_at

_FACTOR, _NARROW_FACTOR, _LONG_SUM_FACTOR = 32.0, 8.0, 512.0
_SAMPLED = 1 << 14
_OUTLIER = 8  # times the error that 98% of the elements stay under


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
    name: str, got: Tensor, reference: Tensor, truth: Tensor, nudged: list[Tensor], jolted: list[Tensor], factor: float
) -> Distance:
    """`nudged` are results for inputs that were moved by a rounding error, and `jolted` by `factor` times that."""
    info = torch.finfo(reference.dtype)
    ours, theirs, truth = real64(got.to(truth.device)), real64(reference), real64(truth)
    is_finite = theirs.isfinite() & truth.isfinite()
    is_lost = theirs.isinf() & (theirs == truth) & (ours != truth)
    if not is_finite.any():
        lost = mismatch_at(name, ours, truth, is_lost.int(), is_lost) if is_lost.any() else None
        return Distance(name, math.inf if lost else 0.0, factor, lost, is_blunt=not theirs.isinf().any())

    def gap(values: Tensor) -> Tensor:
        return torch.where(is_finite, (real64(values) - truth).abs().nan_to_num(math.inf, math.inf), 0)

    size = torch.where(is_finite, truth.abs(), 0)
    own = torch.maximum(gap(theirs), size * (info.eps / 8))
    if nudged:  # the reference may have been lucky, above all with a single number
        own = torch.maximum(own, torch.stack([gap(other) for other in nudged]).nan_to_num(posinf=0).mean(0))
    smallest = info.tiny * (info.eps if info.tiny > 1e-30 else 1)  # float32 may be flushed to zero
    level = max(min(float(own.max()), _OUTLIER * _usual(own)), float(size.max()) * info.eps / 2, smallest)
    # Where a rounding error tips a comparison, as in the gradient of a ReLU, either side is right.
    for other in jolted:
        jump = 2 * gap(other).nan_to_num(posinf=0) / factor
        own = torch.where(jump > 4 * level, torch.maximum(own, jump), own)
    is_usual = is_finite & (own <= level)
    allowed, usual = own.clamp(min=level), max(rms(own[is_usual]), smallest)

    def multiple(errors: Tensor) -> float:
        return max(float((errors / allowed).max()), rms(errors[is_usual]) / usual)

    errors = torch.where(is_lost, math.inf, gap(ours))
    error = multiple(errors)
    if error <= factor:
        return Distance(name, error, factor, is_blunt=multiple(size) <= factor)
    off = errors > factor * torch.where(is_usual, usual, allowed)
    return Distance(
        name, error, factor, mismatch_at(name, as_real(got), truth.to(reference.dtype.to_real()), errors / allowed, off)
    )


def _usual(errors: Tensor) -> float:
    sample = errors[errors > 0]
    sample = sample[:: len(sample) // _SAMPLED | 1]
    return float(sample.kthvalue(math.ceil(0.98 * len(sample))).values) if len(sample) else 0.0


def exact_distance(name: str, got: Tensor, answers: list[Tensor]) -> Distance:
    """For integers. Where rounding decides, as between two maxima, each of `answers` will do."""
    got = got.to(answers[0].device)
    off = torch.stack([got != answer for answer in answers]).all(0)
    if not off.any():
        return Distance(name, 0.0, 1.0)
    return Distance(name, math.inf, 1.0, mismatch_at(name, got, answers[0], off.int(), off))
