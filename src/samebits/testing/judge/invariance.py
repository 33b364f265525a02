"""Does the kernel give the same bits for other thread counts and layouts, and for a row alone as in a batch?"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ...model.findings import Finding
from ...model.kernels import BACKWARD, Input, Mismatch
from ..provoking import threads
from .accuracy import real64, rms
from .bench import Bench
from .cases import Case, in_order_of, laid_out
from .determinism import Repeater
from .subjects import CallError, Subject
from .values import Results, Tensor, argument_leaves, bits, described, first_difference, is_float, is_plain

_REPEATS = 4
_NEAR = 0.03  # of a result's size: rounding moves it less, in any type that is trained in


@dataclass(frozen=True)
class Variation:
    aspect: str
    passed: bool | None
    text: str
    input: Input | None = None
    mismatch: Mismatch | None = None
    is_wrong: bool = False  # it differs by more than rounding
    race: Finding | None = None


@dataclass
class Varier:
    bench: Bench
    direction: str

    def __post_init__(self) -> None:
        self._case, self._candidate = self.bench.cases[0], self.bench.candidate
        self._usual = self._candidate.run(self._case, self.direction)

    def variations(self) -> Iterator[Variation]:
        for vary in (self._threads, self._layouts, self._batches):
            if (variation := vary()) is not None:
                yield variation

    def _threads(self) -> Variation | None:
        if any(result.device.type != "cpu" for result in self._usual.values()):
            return None
        usual = torch.get_num_threads()
        counts = [number for number in (1, 2, 3, 4) if number != usual]
        differing = None
        for number in counts:
            with threads(number):
                repeater = Repeater(self._candidate, self._case, self.direction)
                got = repeater.run()
                for _ in range(_REPEATS if number > usual else 1):
                    if bits(again := repeater.run()) != bits(got):
                        race = repeater.varied([got, again], f", on {number} threads")
                        return Variation("threads", False, f"it races on {number} threads", race=race)
            text = f"other bits on {number} thread{'s' * (number > 1)} than on {usual}"
            differing = differing or _differing("threads", text, self._case, got, self._usual)
        return differing or Variation("threads", True, "1 to 4 threads")

    def _layouts(self) -> Variation | None:
        if not any(is_plain(tensor) and tensor.numel() > 1 for tensor in self._case.tensors.values()):
            return None
        for name, change in (("strides", _strided), ("alignment", _shifted)):
            case = self._case.derived(change, change=f"with other {name}")
            try:
                got = self._candidate.run(case, self.direction)
            except CallError:
                return Variation("layout", None, f"it raises for other {name}")
            if found := _differing("layout", f"other bits for other {name}", case, got, self._usual):
                return found
        return Variation("layout", True, "other layouts")

    def _batches(self) -> Variation | None:
        tensors = {name: t for name, t in self._case.tensors.items() if is_plain(t) and t.dim()}
        outputs = [result for result in self._candidate.run(self._case).values() if result.dim()]
        size = len(outputs[0]) if outputs else 0
        names = [name for name, tensor in tensors.items() if len(tensor) == size]
        is_told = any(type(leaf) is int and leaf == size for leaf in argument_leaves(self._case.arguments).values())
        if size < 2 or not names or is_told or "shapes" in self.bench.request.skip:
            return None
        parts = (slice(0, 1), slice(size - 1, size), slice(0, size // 2 + 1))
        for batched in (names, names[:1]):
            with contextlib.suppress(CallError):
                tried = (self._rows(self.bench.reference or self._candidate, batched, rows) for rows in parts)
                if all(alone and _is_only_rounded(alone, among) for _, alone, among in tried):
                    break  # so the rows do not depend on each other
        else:
            return None
        for rows in parts:
            try:
                case, alone, among = self._rows(self._candidate, batched, rows)
            except CallError:
                return Variation("batch", None, "it raises for a smaller batch")
            what = "a row alone" if rows.stop - rows.start == 1 else f"a batch of {rows.stop}"
            if found := _differing("batch", f"other bits for {what} than in a batch of {size}", case, alone, among):
                return found
        return Variation("batch", True, "a row alone")

    def _rows(self, subject: Subject, batched: list[str], rows: slice) -> tuple[Case, Results, Results]:
        """The results for these rows alone, and the same rows of those for the whole batch."""
        size, weights = len(self._case.tensors[batched[0]]), []

        def note(weight: Tensor) -> Tensor:
            weights.append(weight[rows] if weight.dim() and len(weight) == size else weight)
            return weight

        whole = subject.run(self._case, self.direction, nudge=note)
        case = self._case.derived(
            lambda name, tensor: in_order_of(tensor, tensor[rows]) if name in batched else tensor,
            change=f"rows {rows.start}:{rows.stop} of {' and '.join(batched)}",
        )
        alone = subject.run(case, self.direction, nudge=lambda _: weights.pop(0))
        names = [name for name, result in whole.items() if result.dim() and len(result) == size and name in alone]
        if self.direction == BACKWARD:
            names = [name for name in names if name.endswith(tuple(batched))]
        return case, {name: alone[name] for name in names}, {name: whole[name][rows] for name in names}


def _differing(aspect: str, text: str, case: Case, got: Results, usual: Results) -> Variation | None:
    if bits(got) == bits(usual):
        return None
    is_wrong = _is_far(got, usual)
    text = text.replace("other bits", "another result") if is_wrong else text
    return Variation(aspect, False, text, case.input, first_difference(got, usual), is_wrong)


def _is_far(got: Results, usual: Results) -> bool:
    def is_far(ours: Tensor | None, theirs: Tensor) -> bool:
        if ours is None or described(ours) != described(theirs):
            return True
        if not is_float(theirs):
            return bool((ours != theirs).sum() > _NEAR * theirs.numel())
        values, expected = (real64(tensor).nan_to_num(0, 0, 0) for tensor in (ours, theirs))
        return rms(values - expected) > _NEAR * rms(expected)

    return any(is_far(got.get(name), result) for name, result in usual.items())


def _is_only_rounded(got: Results, usual: Results) -> bool:
    """In every element: rows that meet only here and there, as in a scatter, are not independent."""
    if _is_far(got, usual):
        return False
    for name, result in usual.items():
        values, expected = (real64(tensor).nan_to_num(0, 0, 0) for tensor in (got[name], result))
        share = torch.finfo(result.dtype).eps ** 0.5 if is_float(result) else 0
        if result.numel() and (values - expected).abs().max() > share * expected.abs().max():
            return False
    return True


def _only_plain(change: Callable[[Tensor], Tensor]) -> Callable[[str, Tensor], Tensor]:
    return lambda _, tensor: change(tensor) if is_plain(tensor) and tensor.numel() > 1 else tensor


@_only_plain
def _strided(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        return tensor.contiguous()
    if sum(size > 1 for size in tensor.shape) > 1:
        return laid_out(tensor, reversed(range(tensor.dim())))
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


@_only_plain
def _shifted(tensor: Tensor) -> Tensor:
    dense = in_order_of(tensor, tensor)
    return dense.new_zeros(dense.numel() + 1).as_strided(dense.shape, dense.stride(), 1).copy_(dense)
