"""What the reference says about one case, asked no more often than a comparison needs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import torch

from ...model.kernels import FORWARD
from .accuracy import Distance, Samples, default_factor, float_distance, real64, rms
from .cases import Case
from .float64 import in_float64, widened
from .integers import exact_distance
from .serial import serially
from .subjects import Around, CallError, Subject
from .tracing import character_of
from .values import Results, Tensor, described, is_float, is_plain, kept

_FEW_ELEMENTS, _NUDGES_FOR_FEW = 256, 4
_JOLTS = 4
_SMOOTH = 1e-3
_MOST_MAGNIFIED = 2.0**19  # about 3% in float32
_FAR = 0.1  # of the result's size: then float64 computes something else, or the result is only rounding


class Oracle:
    def __init__(self, reference: Subject, case: Case, direction: str, factor: float | None = None) -> None:
        self.case, self.direction, self.reference, self._factor = case, direction, reference, factor
        self.results = reference.run(case, direction)
        self._samples: dict[tuple[bool, float, int], Results] = {}

    @functools.cached_property
    def truth(self) -> Results:
        """Those results that float64 gives. For the others, the reference's own must do."""
        wide = self._sample(True, 0.0, 0)
        with serially(wide.values()):
            return {name: wide[name] for name in self.results if name in wide and self._is_near(name, wide[name])}

    def _is_near(self, name: str, wide: Tensor) -> bool:
        own = self.results[name]
        if not is_float(own) or not own.numel():
            return True
        ours, theirs = real64(own), real64(wide)
        is_finite = ours.isfinite()
        return rms((ours - theirs)[is_finite].nan_to_num(math.inf)) < _FAR * rms(ours[is_finite])

    def distances(self, got: Results, is_narrowed: bool = False) -> Iterator[Distance]:
        """For the results that both have, which must agree in form."""
        for name in (name for name, result in self.results.items() if name in got and result.numel()):
            distance = self._distance(name, got[name], is_narrowed, again=False)
            if distance.mismatch and self._is_nearer(name, got[name]):
                distance = Distance(name, 1.0, distance.factor, is_blunt=True)
            yield self._distance(name, got[name], is_narrowed, again=True) if distance.mismatch else distance

    def _is_nearer(self, name: str, got: Tensor) -> bool:
        """Far from its float64 result, the reference may be the one that errs. That neither accuses nor acquits."""
        wide = self._sample(True, 0.0, 0).get(name)
        if wide is None or name in self.truth or not is_float(wide):
            return False
        ours, theirs = (rms(real64(result.to(wide.device)) - real64(wide)) for result in (got, self.results[name]))
        return ours <= theirs

    def completed(self, got: Results) -> Results:
        """With the arguments that only the reference has changed, as they were."""
        given = self.case.tensors
        return got | kept({name: given[name] for name in self.results if name in given and name not in got})

    def accepts(self, got: Results) -> bool:
        got, expected = self.completed(got), self.results
        names = expected if self.direction == FORWARD else [name for name in expected if name in got]
        if any(described(got.get(name)) != described(expected[name]) for name in names):
            return False
        return not any(distance.mismatch for distance in self.distances(got))

    def _distance(self, name: str, got: Tensor, is_narrowed: bool, again: bool) -> Distance:
        """A first look is cheap. Before a kernel is accused, a second one takes more samples."""
        own, is_wide = self.results[name], name in self.truth
        rounding = torch.finfo(self.case.precision).eps / 2
        if is_float(own) and is_wide:
            rounding = min(rounding, max(torch.finfo(own.dtype).eps, torch.finfo(torch.float32).eps) / 2)
        if not is_wide or self.case.precision is torch.float64:
            rounding *= 2  # less would be rounded away
        dtype = own.dtype if is_float(own) else self.case.precision
        factor = self._factor or default_factor(dtype, 0 if is_narrowed else self._terms(own))

        def samples(size: float, seeds: range) -> list[Tensor]:
            return [found[name] for seed in seeds if name in (found := self._sample(is_wide, size, seed))]

        sizes = (factor * rounding, -factor * rounding) if again else ()
        jolted = [result for size in sizes for result in samples(size, range(_JOLTS))]
        if not is_float(own):
            selects = again and character_of(self.reference, self.case, self.direction).selects
            answers = [own, self.truth.get(name, own), *(jolted if self.case.measured else ())]
            return exact_distance(name, got, answers, self.case.tensors.values() if selects else None)
        nudged = samples(rounding, range(_NUDGES_FOR_FEW if again or own.numel() < _FEW_ELEMENTS else 1))
        if not self.case.measured:  # whole values may be pixels, which can be moved, or indices, which cannot
            near = _SMOOTH * rms(real64(own))
            nudged, jolted = [other for other in nudged if rms(real64(other) - real64(own)) < near], []
        factor = max(factor, min(factor * self._magnification(dtype), _MOST_MAGNIFIED))
        truth, by_parts = self.truth.get(name, own), is_wide and self.case.input.scale <= 1
        with serially([own]):
            return float_distance(name, got, own, truth, Samples(nudged, jolted), factor, by_parts)

    def _magnification(self, dtype: torch.dtype) -> float:
        """The rounding of an exponent grows with it, as in the exp(x - logsumexp(x)) of every fused attention."""
        if torch.finfo(dtype).bits <= 16:
            return 1
        return float(max(self.case.input.scale, 1) ** min(len(self.case.scalable), 2))

    def _terms(self, result: Tensor) -> int:
        """The longest sum that the shapes suggest."""
        if character_of(self.reference, self.case, self.direction).is_elementwise:
            return 0
        tensors = [tensor for tensor in self.case.tensors.values() if not tensor.is_nested]
        return max((max(tensor.numel() // result.numel(), *tensor.shape, 0) for tensor in tensors), default=0)

    def _sample(self, is_wide: bool, size: float, seed: int) -> Results:
        """With each measured value moved by up to `size` of itself. Empty if the reference refuses."""
        key = is_wide, size, seed
        if key not in self._samples:
            generator = torch.Generator().manual_seed(seed)

            def nudge(tensor: Tensor) -> Tensor:
                if not size:
                    return tensor
                noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
                shift = noise.to(tensor.device, torch.float64).mul_(2 * size).sub_(size)
                return torch.where(tensor.isfinite(), widened(tensor) + tensor * shift, tensor).to(tensor.dtype)

            def change(name: str, tensor: Tensor) -> Tensor:
                tensor = widened(tensor) if is_wide else tensor
                is_moved = name in self.case.measured or (
                    not self.case.measured and is_plain(tensor) and is_float(tensor)
                )
                return nudge(tensor) if is_moved and tensor.element_size() > 1 else tensor

            self._samples[key] = self._evaluate(self.case.derived(change), is_wide, nudge)
        return self._samples[key]

    def _evaluate(self, case: Case, is_wide: bool, nudge: Callable[[Tensor], Tensor]) -> Results:
        precision = self.case.precision
        around: Around = functools.partial(in_float64, precision) if is_wide else contextlib.nullcontext
        try:
            found = self.reference.run(case, self.direction, around, nudge=nudge, precision=precision)
        except CallError:
            return {}
        own = self.results
        return {name: result for name, result in found.items() if name in own and result.shape == own[name].shape}
